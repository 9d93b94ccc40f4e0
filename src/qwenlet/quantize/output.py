"""The output folder of a model or an adapter."""

import re
from collections.abc import Collection
from pathlib import Path

from qwenlet.checkpoint.adapter import MTP_HEAD, SETTINGS, TEMPLATE, WEIGHTS
from qwenlet.checkpoint.safetensors_model import INDEX, SIDE_FILES
from qwenlet.core.errors import RequestError
from qwenlet.core.writer import DIGESTS, OTHER_OUTPUT, OutputFiles

CONFIG = "config.json"
FORCE = f"{OTHER_OUTPUT}, or add --force to replace it"
SHARD = re.compile(r"model((\.safetensors)?-\d+-of-\d+)?\.safetensors")


class OutputFolder(OutputFiles):
    """Also minds the files that would be read as parts of the new output, whoever wrote them."""

    def __init__(self, path: Path, main: str, force: bool = False) -> None:
        """`main` is the model's or the adapter's settings. `force` also replaces files that are not qwenlet's."""
        if path.exists() and not path.is_dir():
            raise RequestError(f"{path} is a file, and the output is a folder. Choose another -o.")
        super().__init__(path / main, path / DIGESTS)
        self.path = path
        self._force = force

    def require_free(self, names: Collection[str], fix: str = OTHER_OUTPUT) -> None:
        """Raises if a user's file has one of these names, or would be read as a part of the new output."""
        for name in sorted({*names, *self._parts()}):
            can_force = name in names or name in (INDEX, WEIGHTS, MTP_HEAD) or SHARD.fullmatch(name)
            if not (can_force and self._force):
                super().require_free([name], fix if can_force else OTHER_OUTPUT)

    def stale(self, names: Collection[str]) -> list[Path]:
        """Returns the files of the earlier output that one with these names leaves over."""
        return [*super().stale(names), *(self.path / name for name in self._parts() if name not in names)]

    def _parts(self) -> list[str]:
        """Returns the names that qwenlet or transformers would read along with the new output."""
        if self.main.name == SETTINGS:
            return [SETTINGS, WEIGHTS, MTP_HEAD, TEMPLATE, CONFIG]
        return [*SIDE_FILES, INDEX, SETTINGS, *(path.name for path in self.path.glob("model*.safetensors"))]
