"""Makes paths relative to DATA, so that a model directory or a report names no other directory."""

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from tailwise.data.dataset import ImageSet, Problem

_TOKEN_START = r"""(?<![^\s'"(])"""
_OUTSIDE_START = r"(?:[/\\]|\.\.[/\\]|[A-Za-z]:[/\\]|\w+:/)"
# All of a path outside DATA but its last two components. In a sentence, punctuation ends a path.
_OUTSIDE_PATH = re.compile(rf"^(?={_OUTSIDE_START}).*[/\\](?=[^/\\]*[/\\])", re.DOTALL)
_OUTSIDE_PATH_IN_TEXT = re.compile(
    rf"""{_TOKEN_START}(?={_OUTSIDE_START})(?:(?![,;'"] ).)*[/\\](?=[^/\\,;]*[/\\])"""
)


def list_path_prefixes(*directories: str | Path | None) -> tuple[str, ...]:
    """The absolute and relative spellings of ``directories``, each with a trailing separator."""
    paths = [Path(directory) for directory in directories if directory is not None]
    spellings = (
        spelling
        for path in paths
        for spelling in (path.absolute(), path.resolve(), _make_relative(path))
    )
    return tuple(dict.fromkeys(f"{path}{os.sep}" for path in spellings if path.parent != path))


def _make_relative(directory: Path) -> Path:
    is_same_drive = directory.absolute().drive == Path.cwd().drive
    return Path(os.path.relpath(directory)) if is_same_drive else directory


class PathRedactor:
    """Removes the ``prefixes`` from paths. A path outside them keeps its last two components."""

    def __init__(self, prefixes: Iterable[str]) -> None:
        self._pattern = re.compile(f"{_TOKEN_START}(?:{'|'.join(map(re.escape, prefixes))})")

    def redact_path(self, path: str) -> str:
        """
        >>> redactor = PathRedactor(["/data/"])
        >>> [redactor.redact_path(p) for p in ("/data/a/b/1.png", "C:/Users/me/cat/2.png")]
        ['a/b/1.png', 'cat/2.png']
        """
        match = self._pattern.match(path)
        return _OUTSIDE_PATH.sub("", path[match.end() if match else 0 :])

    def redact_text(self, text: str) -> str:
        """
        >>> PathRedactor([]).redact_text("duplicates /home/my files/cat/1.png, in train/val")
        'duplicates cat/1.png, in train/val'
        """
        return _OUTSIDE_PATH_IN_TEXT.sub("", self._pattern.sub("", text))

    def redact_problems(self, problems: Iterable[Problem]) -> list[Problem]:
        return [
            replace(p, path=self.redact_path(p.path), problem=self.redact_text(p.problem))
            for p in problems
        ]

    def redact_images(self, images: ImageSet) -> ImageSet:
        get_name = images.source.name
        source = replace(images.source, name=lambda row: self.redact_path(get_name(row)))
        return replace(images, source=source)
