"""Durations as users write them."""

import math
import re

from tailwise.common.errors import ConfigError

_UNIT_SECONDS = {"h": 3600, "m": 60, "min": 60, "s": 1}
_TERM = re.compile(r"(\d+(?:\.\d+)?) *(h|min|m|s) *")


def parse_time_limit(value: str | float) -> float:
    """The seconds in ``value``. Text needs units, and a number is in seconds.

    >>> [parse_time_limit(value) for value in ("90s", "20m", "1h30m", "1.5 H", 45)]
    [90.0, 1200.0, 5400.0, 5400.0, 45.0]
    """
    seconds = math.nan
    if isinstance(value, int | float):
        seconds = value
    elif isinstance(value, str) and not _TERM.sub("", text := value.strip().lower()):
        seconds = sum(float(count) * _UNIT_SECONDS[unit] for count, unit in _TERM.findall(text))
    if not 0 < seconds < math.inf:
        raise ConfigError(
            f"--time-limit (time_limit= in Python) must be a positive duration with a unit, "
            f"like 90s, 20m or 2h, not {value!r}."
        )
    return float(seconds)
