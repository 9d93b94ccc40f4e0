"""What tokens cost on hosted models and on one's own machines. A month's fields are the keys of `cost --json`."""

import math
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.core.validation import Between, Record
from qwenlet.documents.text import read_file
from qwenlet.evals.results import REPORT_VERSION

PRICES_VERSION = 1
HOURS_A_MONTH = 730

Amount = Annotated[float, Between(0, 1e9)]


class Price(Record):
    """Dollars per million tokens."""

    input: Annotated[float, Between(0, 1e6)]
    output: Annotated[float, Between(0, 1e6)]
    verbose: bool = False  # it is a Qwen3.5, whose output --verbosity multiplies

    def cost(self, input_tokens: float, output_tokens: float) -> float:
        """Returns the dollars for these tokens."""
        return (input_tokens * self.input + output_tokens * self.output) / 1e6


def _plain(name: str) -> str:
    """Returns a model's name without its owner, case and punctuation."""
    return re.sub(r"[\W_]", "", name.rpartition("/")[2].lower())


@dataclass(frozen=True)
class Prices:
    """The hosted models' prices, and when they were noted."""

    date: str
    models: Mapping[str, Price]

    @staticmethod
    def read(path: Path | None = None) -> "Prices":
        """Returns the packaged prices, with those in the file in place of them or added."""
        packaged = tomllib.loads((files("qwenlet.evals") / "prices.toml").read_text("utf-8"))
        prices = Prices(str(packaged["date"]), {})._with(packaged["models"])
        if not path:
            return prices
        text = read_file(path)
        try:
            own = tomllib.loads(text)
            if own.get("version", 1) > PRICES_VERSION:
                raise ValueError("it is for a later qwenlet")
            dates = dict.fromkeys([prices.date, str(own.get("date", path))])
            return Prices(", and ".join(dates), prices.models)._with(own["models"])
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise RequestError(
                f"{path} is not a price file ({error!s:.200}). Write TOML: a [models] line, and then lines such as "
                '"Name" = { input = 0.1, output = 0.4 }'
            ) from error

    def find(self, name: str) -> Price | None:
        """Returns a model's price, however its name is spelled."""
        return self.models.get(self._known_as(name))

    def _known_as(self, name: str) -> str:
        return next((known for known in self.models if _plain(known) == _plain(name)), name)

    def _with(self, entries: Json) -> "Prices":
        models = dict(self.models)
        for name, entry in entries.items():
            earlier = self.find(name)
            models[self._known_as(name)] = Price.of(earlier.model_dump() | entry if earlier else entry)
        return Prices(self.date, models)


class Machine(Record):
    """What a computer of one's own costs."""

    watts: Amount = 65  # while it works
    electricity: Amount = 0.18  # dollars per kWh
    hardware: Amount = 800  # dollars
    months: Annotated[float, Between(0.01, 1e6)] = 36  # over which the hardware is paid off
    utilization: Annotated[float, Between(0.001, 1)] = 0.8  # the share of the month in which it can work

    @property
    def hours(self) -> float:
        """The hours that it can work in a month."""
        return HOURS_A_MONTH * self.utilization

    @property
    def per_month(self) -> float:
        """The dollars of its price that fall on a month."""
        return self.hardware / self.months

    def energy(self, hours: float) -> float:
        """Returns the dollars for the electricity of these hours of work."""
        return hours * self.watts / 1000 * self.electricity

    def cost(self, seconds: float) -> float:
        """Returns the dollars for these seconds on a machine that is kept busy."""
        return self.energy(seconds / 3600) + seconds / 3600 / self.hours * self.per_month


def dollars(amount: float | None) -> str:
    """Returns an amount with at least two significant digits, since it may be a small part of a cent."""
    if amount is None:
        return "-"
    num_decimals = max(2, 1 - math.floor(math.log10(amount))) if amount > 0 else 2
    return f"${amount:,.{num_decimals}f}"


@dataclass(frozen=True)
class Volume:
    """The tokens of a month."""

    input_tokens: float
    output_tokens: float
    measured_hours: float | None = None  # that they take on this machine, if an evaluation has timed them


@dataclass(frozen=True)
class Throughput:
    """Tokens a second, over all streams."""

    prefill: float
    decode: float


@dataclass(frozen=True)
class LocalCost:
    """A month on one's own machines, in dollars."""

    hours: float
    machines: int
    energy: float
    hardware: float
    cost: float


@dataclass(frozen=True)
class HostedCost:
    """A month on a hosted model."""

    model: str
    cost: float
    break_even_tokens: float | None  # a month, from which local is cheaper


@dataclass(frozen=True)
class Month:
    """What a volume costs, locally if the speed is known, and on each hosted model."""

    input_tokens: float
    output_tokens: float
    local: LocalCost | None
    hosted: list[HostedCost]


PRESETS = {
    "summarization": Volume(10e6, 2e6),
    "rag": Volume(100e6, 20e6),
    "extraction": Volume(500e6, 50e6),
    "chat": Volume(1e9, 200e6),
}

Measured = Annotated[float, Field(ge=0, le=1e12)]


class _MeasuredResult(BaseModel):
    model: str
    local: bool
    prompt_tokens_per_task: Measured
    completion_tokens_per_task: Measured
    seconds_per_task: Measured | None


class _MeasuredReport(BaseModel):
    version: Annotated[int, Field(le=REPORT_VERSION)]
    models: list[_MeasuredResult]


def preset_volumes(preset: str | None, input_tokens: float | None, output_tokens: float | None) -> dict[str, Volume]:
    """Returns the volumes by name: every preset, the named one, or one with these counts in place of its own."""
    if preset and preset.lower() not in PRESETS:
        raise RequestError(f"There is no preset {preset!r}. Use one of {', '.join(PRESETS)}.")
    if input_tokens is None and output_tokens is None:
        return {preset.lower(): PRESETS[preset.lower()]} if preset else PRESETS
    base = PRESETS[preset.lower()] if preset else Volume(0.0, 0.0)
    custom = Volume(
        base.input_tokens if input_tokens is None else input_tokens,
        base.output_tokens if output_tokens is None else output_tokens,
    )
    return {"custom": custom}


def measured_volumes(report: Path, num_documents: float) -> dict[str, Volume]:
    """Returns the volume that this many tasks a month make for each model in an evaluation's report."""
    path = report.with_suffix(".json") if report.suffix.lower() == ".html" else report
    try:
        results = _MeasuredReport.model_validate_json(path.read_bytes()).models
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except ValidationError as error:
        raise RequestError(f"{path} is no report of this qwenlet's eval. Give the JSON file that it wrote.") from error
    volumes = {}
    for result in results:
        if not result.prompt_tokens_per_task:
            continue
        hours = None
        if result.local and result.seconds_per_task is not None:
            hours = result.seconds_per_task * num_documents / 3600
        input_tokens = result.prompt_tokens_per_task * num_documents
        volumes[result.model] = Volume(input_tokens, result.completion_tokens_per_task * num_documents, hours)
    if not volumes:
        raise RequestError(f"No model in {path} has counted its tokens. Evaluate one that does.")
    return volumes


def monthly(volume: Volume, prices: Prices, verbosity: float, machine: Machine, speed: Throughput | None) -> Month:
    """Returns a month's costs. `verbosity` multiplies the output of Qwen3.5, hosted or local."""
    hours = volume.measured_hours
    if speed:
        hours = (volume.input_tokens / speed.prefill + volume.output_tokens * verbosity / speed.decode) / 3600
    local = None if hours is None else _local_cost(hours, machine)
    hosted = []
    for name, price in prices.models.items():
        output_tokens = volume.output_tokens * verbosity if price.verbose else volume.output_tokens
        cost = price.cost(volume.input_tokens, output_tokens)
        hosted.append(HostedCost(name, cost, _break_even(volume, cost, local, machine)))
    return Month(volume.input_tokens, volume.output_tokens, local, hosted)


def _local_cost(hours: float, machine: Machine) -> LocalCost:
    num_machines = max(1, math.ceil(hours / machine.hours))
    energy = machine.energy(hours)
    hardware = num_machines * machine.per_month
    return LocalCost(hours, num_machines, energy, hardware, energy + hardware)


def _break_even(volume: Volume, hosted_cost: float, local: LocalCost | None, machine: Machine) -> float | None:
    if not local or hosted_cost <= local.energy:
        return None
    share = machine.per_month / (hosted_cost - local.energy)
    if share * local.hours > machine.hours:  # one machine is full before it has paid for itself, so any number are
        return None
    return share * (volume.input_tokens + volume.output_tokens)
