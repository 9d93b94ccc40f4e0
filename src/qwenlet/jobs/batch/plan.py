"""What a batch job is asked to do."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from qwenlet.chat.options import Options
from qwenlet.jobs.prompts.format import RowFormat
from qwenlet.runtime.settings import Settings
from qwenlet.tables.read import TableSource

if TYPE_CHECKING:
    from qwenlet.jobs.answering.endpoint import Endpoint


@dataclass(frozen=True)
class Cluster:
    """Where on Ray a job runs."""

    address: str = "local"  # which starts a cluster on loopback
    num_workers: int | None = None  # by default one for each node


@dataclass(frozen=True)
class Plan:
    """The arguments of `qwenlet batch`. docs/batch.md explains them."""

    source: TableSource
    output: Path
    format: RowFormat
    settings: Settings
    per_page: bool = False
    limit: int | None = None
    restart: bool = False
    endpoint: "Endpoint | None" = None  # to escalate to
    min_confidence: float | None = None
    cluster: Cluster | None = None

    @property
    def options(self) -> Options:
        """The options of every row's reply."""
        return self.format.options
