"""The --class option of `search` and `explain`."""

from collections.abc import Sequence

from tailwise.common.errors import ConfigError, suggest_name
from tailwise.data.dataset import match_class_names
from tailwise.data.readers.table import format_names


def find_class_index(class_name: str, classes: Sequence[str]) -> int:
    """The index of ``class_name`` in a model's ``classes``. Raises `ConfigError` if absent."""
    if (index := int(match_class_names([class_name], classes)[0])) < 0:
        advice = suggest_name(str(class_name), classes) or f" It has {format_names(classes)}."
        raise ConfigError(
            f"--class (class_name= in Python) is {class_name!r}, which the model lacks.{advice}"
        )
    return index
