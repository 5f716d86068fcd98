"""The options of every command that reads DATA."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tailwise.common.errors import ConfigError, DataError
from tailwise.common.options import Help

# As split_column or group_column, this value disables the detection of that column.
NO_COLUMN = "none"
COLUMN_OPTIONS = ("path_column", "label_column", "split_column", "group_column")


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Each field is a keyword argument in Python and a flag on the command line."""

    root: Annotated[
        str | Path | None, Help("The directory that a label file's paths are relative to.", "DIR")
    ] = None
    path_column: Annotated[str | None, Help("The column of images or their paths.", "NAME")] = None
    label_column: Annotated[
        str | None, Help("The column of labels, or one-hot columns as A,B,C.", "NAME")
    ] = None
    split_column: Annotated[str | None, Help("The column of splits, or 'none'.", "NAME")] = None
    group_column: Annotated[str | None, Help("The column of group ids, or 'none'.", "NAME")] = None
    group_pattern: Annotated[
        str | None, Help("Take group ids from file paths with this pattern.", "REGEX")
    ] = None
    exclude: Annotated[Sequence[str], Help("Leave out matching files; repeatable.", "GLOB")] = ()
    labels: Annotated[
        Sequence[str], Help("A manifest of added images and corrected labels; repeatable.", "FILE")
    ] = ()

    def __post_init__(self) -> None:
        for name in ("exclude", "labels"):
            value = getattr(self, name)
            values = [value] if isinstance(value, str | os.PathLike) else value
            values = [] if values is None else list(values)
            if not all(isinstance(item, str | os.PathLike) for item in values):
                raise ConfigError(
                    f"{name}= takes a path or a list of paths, not {type(values[0]).__name__} "
                    "values. Pass images in memory with their labels as data=(images, labels)."
                )
            object.__setattr__(self, name, tuple(map(str, values)))
        if self.group_pattern is None:
            return
        if self.group_column not in (None, NO_COLUMN):
            raise ConfigError(
                f"{format_option('group_column')} and {format_option('group_pattern')} are both "
                "set. Pass one of them."
            )
        try:
            re.compile(self.group_pattern)
        except re.error as error:
            raise ConfigError(
                f"{format_option('group_pattern')} {self.group_pattern!r} is not a regular "
                f"expression: {error}."
            ) from None

    @property
    def root_directory(self) -> Path | None:
        return Path(self.root).expanduser() if self.root else None


class MissingColumnError(DataError):
    """The data lacks the column that the `ReadOptions` field ``option`` names."""

    def __init__(self, message: str, option: str = "") -> None:
        super().__init__(message)
        self.option = option


def format_option(name: str) -> str:
    """A `ReadOptions` field as error messages name it."""
    return f"--{name.replace('_', '-')} ({name}= in Python)"


DEFAULT_READ_OPTIONS = ReadOptions()
