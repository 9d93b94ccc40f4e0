"""What tokens cost on hosted models and on one's own machines."""

import math
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Annotated

from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.core.validation import Between, Record
from qwenlet.documents.text import read_file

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
