"""Errors that a user can correct. Any other exception is a bug and keeps its traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class TailwiseError(Exception):
    """Base class. The message names the cause and the correction."""


class DataError(TailwiseError):
    """The images, the labels or a label file cannot be used."""


class ConfigError(TailwiseError):
    """A recipe, flag or argument is invalid."""


class ModelError(TailwiseError):
    """A model directory cannot be read or written."""


class CacheError(TailwiseError):
    """A required file cannot be written to the cache directory."""

    def __str__(self) -> str:
        return (
            f"Cannot write to the cache ({self.args[0]}). "
            "Set TAILWISE_CACHE to a directory with free space."
        )


class TrainingError(TailwiseError):
    """Training cannot continue."""


def suggest_name(name: str, known_names: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the closest name; empty if none is close."""
    matches = get_close_matches(name, list(known_names), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""
