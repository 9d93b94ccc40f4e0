import math

import pytest

import qwenlet
from qwenlet.core.validation import parse_duration

KNOWN = {0: 0, "0": 0, "0s": 0, 90: 90, "1.5": 1.5, "5m0s": 300, "1h30m": 5400, "250ms": 0.25, " 2H ": 7200}
FOREVER = [-1, "-1", "-1m", "never", 10**30]


@pytest.mark.parametrize("given, seconds", [*KNOWN.items(), *((given, math.inf) for given in FOREVER)])
def test_durations(given, seconds):
    assert parse_duration(given, "It") == seconds


@pytest.mark.parametrize("given", ["", "soon", "5 m", "m", "1h30", True, [], "nan", "9" * 999])
def test_what_is_no_duration(given):
    with pytest.raises(qwenlet.Error, match="It must be a number of seconds"):
        parse_duration(given, "It")
