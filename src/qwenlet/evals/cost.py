"""What tokens cost on hosted models and on one's own machines."""

import math
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

from qwenlet.core.errors import RequestError
from qwenlet.core.validation import Between, Record
from qwenlet.media.text import read_file

PRICES_VERSION = 1
HOURS_A_MONTH = 730
PRESETS = {"summarization": (10e6, 2e6), "rag": (100e6, 20e6), "extraction": (500e6, 50e6), "chat": (1e9, 200e6)}


Amount = Annotated[float, Between(0, 1e9)]


class Price(Record):
    """Dollars per million tokens."""

    input: Annotated[float, Between(0, 1e6)]
    output: Annotated[float, Between(0, 1e6)]
    verbose: bool = False

    def cost(self, input_tokens: float, output_tokens: float) -> float:
        return (input_tokens * self.input + output_tokens * self.output) / 1e6


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.rpartition("/")[2].lower())


@dataclass(frozen=True)
class Prices:
    date: str
    models: Mapping[str, Price]

    @staticmethod
    def read(path: Path | None = None) -> "Prices":
        """The packaged prices, with those in the file in place of them or added."""
        texts = [(files("qwenlet.evals") / "prices.toml").read_text("utf-8"), *([read_file(path)] if path else [])]
        dates, models = [], dict[str, Price]()
        try:
            for data in map(tomllib.loads, texts):
                if data.get("version", 1) > PRICES_VERSION:
                    raise ValueError("it is for a later qwenlet")
                dates.append(str(data.get("date", path)))
                for name, entry in data["models"].items():
                    known = next((old for old in models if _plain(old) == _plain(name)), name)
                    models[known] = Price.of((models[known].model_dump() if known in models else {}) | entry)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise RequestError(
                f"{path} is not a price file ({error!s:.200}). Write TOML: a [models] line, and then lines such as "
                '"Name" = { input = 0.1, output = 0.4 }'
            ) from error
        return Prices(", and ".join(dict.fromkeys(dates)), models)

    def find(self, name: str) -> Price | None:
        return next((price for known, price in self.models.items() if _plain(known) == _plain(name)), None)


class Machine(Record):
    """What a computer of one's own costs."""

    watts: Amount = 65  # while it works
    electricity: Amount = 0.18  # dollars per kWh
    hardware: Amount = 800  # dollars
    months: Annotated[float, Between(0.01, 1e6)] = 36  # over which the hardware is paid off
    utilization: Annotated[float, Between(0.001, 1)] = 0.8  # the share of the month in which it can work

    @property
    def hours(self) -> float:
        return HOURS_A_MONTH * self.utilization

    @property
    def per_month(self) -> float:
        return self.hardware / self.months

    def energy(self, hours: float) -> float:
        return hours * self.watts / 1000 * self.electricity

    def cost(self, seconds: float) -> float:
        """On a machine that is kept busy."""
        return self.energy(seconds / 3600) + seconds / 3600 / self.hours * self.per_month


def monthly(
    volume: tuple[float, float], prices: Prices, verbosity: float, machine: Machine, speed: tuple[float, float] | None
) -> dict[str, Any]:
    """`volume` is tokens in and out a month, and `speed` tokens read and generated a second."""
    read, written = volume
    local: dict[str, float] | None = None
    if speed:
        hours = (read / speed[0] + written * verbosity / speed[1]) / 3600
        count, energy = max(1, math.ceil(hours / machine.hours)), machine.energy(hours)
        local = {"hours": hours, "machines": count, "energy": energy, "hardware": count * machine.per_month}
        local["cost"] = energy + local["hardware"]
    hosted = []
    for name, price in prices.models.items():
        cost, break_even = price.cost(read, written * (verbosity if price.verbose else 1)), None
        # If one machine has not paid for itself by the time it is full, no number of them will.
        if local and cost > local["energy"]:
            share = machine.per_month / (cost - local["energy"])
            break_even = share * (read + written) if share * local["hours"] <= machine.hours else None
        hosted.append({"model": name, "cost": cost, "break_even_tokens": break_even})
    return {"input_tokens": read, "output_tokens": written, "local": local, "hosted": hosted}


def dollars(amount: float | None) -> str:
    """Two significant digits at least, since a task can cost millionths."""
    if amount is None:
        return "-"
    return f"${amount:,.{max(2, 1 - math.floor(math.log10(amount))) if amount > 0 else 2}f}"
