"""Lists the files under a directory, without system files and tailwise's own output."""

# os.path, because pathlib takes seconds for 500,000 paths.
# ruff: noqa: PTH100, PTH118

import glob
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

from tailwise.common.errors import DataError
from tailwise.data.decoding import IMAGE_SUFFIXES, read_native_side

_SYSTEM_NAMES = {
    "__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information",
    "lost+found", "Thumbs.db", "desktop.ini",
}  # fmt: skip
_OTHER_SUFFIX = re.compile(
    r"\.(txt|csv|tsv|jsonl?|xml|ya?ml|md|html?|pdf|xlsx?|parquet|np[yz]|mat|pkl|pth?|h5|py|ipynb|"
    r"zip|gz|tar|mp4|mov|avi|wav|xmp|aae|thm|db|log|bak|tmp|part|crdownload|identifier)$",
    re.IGNORECASE,
)
# An image extension that a downloader continued, as in "a.jpg_large" or "b.jpg?w=640".
_CONTINUED_SUFFIX = re.compile(
    rf"({'|'.join(map(re.escape, IMAGE_SUFFIXES))})[_?&:;!@%#-]", re.IGNORECASE
)
# After this many consecutive files with an unknown extension were images, no more are opened.
_MAX_PROBED_FILES = 200
# For each entry that marks an output directory, the entries that tailwise writes beside it.
_OUTPUT_NAMES_BY_MARKER = {
    "model.safetensors": {
        "model.json", "metrics.json", "history.csv", "held_out.csv", "report.html", "recipe.toml",
        "evaluations", "suspected_labels.html",
    },
    ".outputs": {
        "table.md", "table.tex", "table.csv", "table.html", "report.html", "recipe.toml", "runs",
        "shared",
    },
    ".unfinished": set(),
    ".lock": set(),
}  # fmt: skip


def has_image_name(name: str) -> bool:
    """Whether ``name`` has an image extension, possibly followed by a query or a size tag."""
    if name.lower().endswith(IMAGE_SUFFIXES):
        return True
    return bool(_CONTINUED_SUFFIX.search(name)) and not _OTHER_SUFFIX.search(name)


def get_path_prefix(directory: str | Path) -> str:
    """The text with which the listed paths under ``directory`` start."""
    normalized = os.path.normpath(directory)
    return "" if normalized == "." else os.path.join(normalized, "")


def find_common_prefix(texts: Collection[str]) -> str:
    """The longest text with which all of ``texts`` start."""
    pairs = zip(min(texts, default=""), max(texts, default=""), strict=False)
    return "".join(first for first, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def to_relative_path(path: str, prefix: str) -> str:
    """``path`` without ``prefix``, with forward slashes."""
    return path.removeprefix(prefix).replace(os.sep, "/")


class ExcludeFilter:
    """Matches paths against the ``--exclude`` globs.

    A glob matches a file or a directory at any depth under ``directory``, or a whole path.
    """

    def __init__(self, patterns: Sequence[str], directory: str | Path = ".") -> None:
        self._prefix = get_path_prefix(directory)
        self._is_empty = not patterns
        normalized = [to_relative_path(os.path.normpath(pattern), "") for pattern in patterns]
        absolute = [to_relative_path(os.path.abspath(pattern), "") for pattern in patterns]
        self._relative_regex = self._compile([f"**/{pattern}" for pattern in normalized])
        self._whole_regex = self._compile(normalized + absolute)

    @staticmethod
    def _compile(patterns: list[str]) -> re.Pattern[str]:
        # A file name that contains brackets must also match itself.
        variants = dict.fromkeys(
            variant + ending
            for pattern in patterns
            for variant in (pattern, pattern.replace("[", "[[]"))
            for ending in ("", "/**")
        )
        options = {"recursive": True, "include_hidden": True}
        return re.compile("|".join(glob.translate(text, seps="/", **options) for text in variants))

    def matches(self, path: str) -> bool:
        if self._is_empty:
            return False
        if self._relative_regex.match(to_relative_path(path, self._prefix).lstrip("/")):
            return True
        return self._whole_regex.match(to_relative_path(path, "")) is not None and (
            # A glob that matches the directory itself, such as "*s", must not exclude all of it.
            not self._whole_regex.match(to_relative_path(self._prefix, "").rstrip("/"))
        )


@dataclass
class FileTree:
    """The files under ``directory``, in depth-first order by name."""

    directory: Path
    images: list[str] = field(default_factory=list)
    other_files: list[str] = field(default_factory=list)
    empty_directories: list[str] = field(default_factory=list)
    excluded_count: int = 0

    @property
    def prefix(self) -> str:
        return get_path_prefix(self.directory)


def scan_directory(
    directory: Path, exclude: Sequence[str] = (), *, ignore_errors: bool = False
) -> FileTree:
    """List ``directory`` without the paths that match the ``exclude`` globs.

    Symbolic links are followed, except to a directory that contains the link. With
    ``ignore_errors``, a directory that cannot be listed is skipped.
    """
    tree, exclude_filter = FileTree(directory), ExcludeFilter(exclude, directory)
    probed_image_count = 0

    def is_image(entry: os.DirEntry[str]) -> bool:
        nonlocal probed_image_count
        if has_image_name(entry.name):
            return True
        if _OTHER_SUFFIX.search(entry.name) or not os.path.isfile(entry):  # noqa: PTH113
            return False
        if probed_image_count >= _MAX_PROBED_FILES and not re.search(r"\.[a-zA-Z]+$", entry.name):
            return True
        is_readable = read_native_side(entry.path) is not None
        probed_image_count = probed_image_count + 1 if is_readable else 0
        return is_readable

    def visit(prefix: str, ancestors: tuple[str, ...], is_output: bool) -> None:
        real_prefix = os.path.join(os.path.realpath(prefix or "."), "")
        if any(ancestor.startswith(real_prefix) for ancestor in ancestors):
            return
        entries = _list_entries(prefix or ".", ignore_errors)
        markers = _OUTPUT_NAMES_BY_MARKER.keys() & entries.keys()
        output_names = {name for marker in markers for name in _OUTPUT_NAMES_BY_MARKER[marker]}
        visible = sorted(name for name in entries if not _is_hidden(name))
        if not (visible or markers or is_output) and Path(prefix).name != "runs":
            tree.empty_directories.append(prefix)
        for name in visible:
            path = prefix + name
            is_output_entry = is_output or name in output_names or name.endswith(".safetensors")
            if exclude_filter.matches(path):
                tree.excluded_count += 1
            elif _is_directory(entries[name]):
                visit(path + os.sep, (*ancestors, real_prefix), is_output_entry)
            elif not is_output_entry:
                (tree.images if is_image(entries[name]) else tree.other_files).append(path)
            elif has_image_name(name):  # tailwise writes no image into an output directory
                tree.images.append(path)

    visit(tree.prefix, (), is_output=False)
    return tree


def _list_entries(directory: str, ignore_errors: bool) -> dict[str, os.DirEntry[str]]:
    try:
        with os.scandir(directory) as entries:
            return {entry.name: entry for entry in entries}
    except OSError as error:
        if ignore_errors:
            return {}
        raise DataError(
            f"{directory} cannot be listed: {error.strerror}. Fix that, or omit it with --exclude."
        ) from None


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name in _SYSTEM_NAMES


def _is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a symbolic link to itself
        return False
