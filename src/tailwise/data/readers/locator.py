"""Finds the files that a label file refers to, by path, by file name or by id."""

# os.path, because pathlib takes seconds for 500,000 paths.
# ruff: noqa: PTH111, PTH118

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property
from pathlib import Path
from urllib.parse import unquote

from tailwise.common.errors import DataError
from tailwise.data.readers.file_tree import (
    ExcludeFilter,
    find_common_prefix,
    get_path_prefix,
    has_image_name,
    scan_directory,
    to_relative_path,
)
from tailwise.data.readers.headings import has_mask_word
from tailwise.data.readers.table import sample_evenly
from tailwise.data.split_names import find_split_name

_SAMPLE_SIZE = 500
_URL_SCHEMES = ("file://", "http://", "https://")
_ABSOLUTE = re.compile(r"/|~/|[a-zA-Z][a-zA-Z0-9]*:/")
# Label Studio serves local files through a query, and prefixes uploads with a random id.
_LABEL_STUDIO_PREFIX = re.compile(r"^/data/(local-files/\?d=|upload/\d+/[0-9a-f]{8}-)")

type Rewrite = Callable[[str], str]


def _fold(name: str) -> str:
    """A key under which names are equal as they are on Windows and macOS."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).casefold()


def _get_keys(name: str) -> set[str]:
    """The references to the file ``name``: itself, its stem, and the stem without zero padding."""
    folded = _fold(name)
    stem = folded.rpartition(".")[0]
    if not stem or not has_image_name(folded):
        return {folded}
    return {folded, stem, (stem.lstrip("0") or "0") if stem.isdigit() else stem}


class ImageLocator:
    """Resolves references against a base directory, then searches under ``search_directory``.

    ``images`` lists the files under ``search_directory``, if the caller has scanned it.
    """

    def __init__(
        self, search_directory: Path, exclude: Sequence[str], images: list[str] | None = None
    ) -> None:
        self.search_directory = search_directory
        self._exclude, self._scanned_images = exclude, images
        self._exclude_filter = ExcludeFilter(exclude, search_directory)
        self._list_names = cache(self._list_names_uncached)
        self._index_directory = cache(self._index_directory_uncached)
        self._resolve_directory = cache(self._resolve_directory_uncached)
        self._index_tails = cache(self._index_tails_uncached)

    def has_matches(self, references: Sequence[str], base_directory: Path) -> bool:
        """Whether any of a sample of ``references`` is an image file."""
        sample = _normalize(sample_evenly(references, _SAMPLE_SIZE))
        return self._select_rewrite(sample, str(base_directory)) is not None

    def locate(
        self,
        references: Sequence[str],
        base_directory: Path,
        origin: str,
        get_hints: Callable[[int], Iterable[str]],
    ) -> list[str]:
        """The path for each of ``references``; for a missing file, the path that was expected.

        If a reference matches several files, ``get_hints(index)`` gives directory names that
        select among them. ``origin`` names the label file in errors.
        """
        base, normalized = str(base_directory), _normalize(references)
        rewritten = list(map(self._select_rewrite(normalized, base) or str, normalized))
        matches = [self._find_direct(reference, base) for reference in rewritten]
        claimed = {found[0] for found in matches if len(found) == 1}
        components: dict[int, dict[str, set[str]]] = {}
        paths = []
        for index, (reference, found) in enumerate(zip(rewritten, matches, strict=True)):
            # Where other paths exist as written, one with a directory is missing and not moved.
            if not found and not (claimed and "/" in reference):
                found = self._search(reference)
            if len(found) > 1:
                if id(found) not in components:
                    components[id(found)] = self._index_components(found)
                found = self._disambiguate(found, components[id(found)], get_hints(index))
            if len(found) > 1:
                raise DataError(
                    f"{origin} lists {references[index]!r}, which matches both {found[0]} and "
                    f"{found[1]}. Name the image directory with --root, or omit one with --exclude."
                )
            # A search must not substitute another row's file for a missing file.
            if found and (matches[index] or found[0] not in claimed):
                paths.append(found[0])
            else:
                paths.append(os.path.normpath(os.path.join(base, os.path.expanduser(reference))))
        return paths

    def _select_rewrite(self, references: list[str], base: str) -> Rewrite | None:
        """The first rewrite under which references match files, or None."""
        sample = [reference for reference in sample_evenly(references, _SAMPLE_SIZE) if reference]
        if any(self._find_direct(reference, base) for reference in sample):
            return str
        absolute = list(filter(_ABSOLUTE.match, references))
        # The directories that all paths start with may be absent or renamed on this machine.
        shared = absolute or list(filter(None, references))
        prefix = find_common_prefix(list(map(_fold, shared)))

        def remove_directories(count: int, transform: Rewrite = str) -> Rewrite:
            def rewrite(reference: str) -> str:
                if absolute and not _ABSOLUTE.match(reference):
                    return reference
                return transform(reference.split("/", count)[-1])

            return rewrite

        counts = range(1, prefix.count("/") + 1)
        rewrites: list[Rewrite] = [str, *map(remove_directories, counts)]
        for rewrite in rewrites[1:]:
            if any(self._find_direct(rewrite(reference), base) for reference in sample):
                return rewrite
        if absolute:
            rewrites += [remove_directories(count, _remove_url_syntax) for count in counts]
            rewrites.append(lambda path: _remove_url_syntax(_LABEL_STUDIO_PREFIX.sub("", path)))
        else:  # "test/1.jpg" must not be found as "train/1.jpg"
            rewrites = [str]
        for rewrite in rewrites:
            if any(self._search(rewrite(reference)) for reference in sample):
                return rewrite
        return None

    def _find_direct(self, reference: str, base: str) -> list[str]:
        directory, separator, name = reference.rpartition("/")
        prefix = self._resolve_directory(base, directory + separator)
        if self._list_names(prefix).get(name):
            return [prefix + name]
        names = self._index_directory(prefix).get(_fold(name))
        if not names:
            return []
        names = [found for found in names if found.rpartition(".")[0] == name] or names
        paths = [prefix + found for found in names if self._list_names(prefix)[found]]
        return [path for path in paths if not self._exclude_filter.matches(path)] or paths[:1]

    def _resolve_directory_uncached(self, base: str, directory: str) -> str:
        path = os.path.join(base, os.path.expanduser(directory))
        if not os.path.isdir(path) and "\0" not in path:  # noqa: PTH112
            path = base
            for part in Path(directory).parts:
                names = self._index_directory(get_path_prefix(path)).get(_fold(part), [])
                path = os.path.join(path, names[0] if len(names) == 1 else part)
        return get_path_prefix(path)

    @staticmethod
    def _list_names_uncached(prefix: str) -> dict[str, bool]:
        """For each entry of a directory, whether it is a file."""
        try:
            with os.scandir(prefix or ".") as entries:
                return {e.name: has_image_name(e.name) or os.path.isfile(e) for e in entries}  # noqa: PTH113
        except OSError, ValueError:
            return {}

    def _index_directory_uncached(self, prefix: str) -> dict[str, list[str]]:
        names = defaultdict(list)
        for name in sorted(self._list_names(prefix)):
            for key in _get_keys(name):
                names[key].append(name)
        return names

    @cached_property
    def _images(self) -> list[str]:
        if self._scanned_images is None:
            return scan_directory(self.search_directory, self._exclude, ignore_errors=True).images
        return self._scanned_images

    def _search(self, reference: str) -> list[str]:
        """The images at any depth whose paths end with ``reference``."""
        if not reference or _ABSOLUTE.match(reference):
            return []
        key = _fold(reference.removeprefix("./"))
        return self._index_tails(key.count("/")).get(key, [])

    def _index_tails_uncached(self, depth: int) -> dict[str, list[str]]:
        paths = defaultdict(list)
        for path in self._images:
            *directories, name = path.rsplit(os.sep, depth + 1)[-depth - 1 :]
            prefix = _fold("/".join(directories)) + "/" if depth else ""
            for key in _get_keys(name):
                paths[prefix + key].append(path)
        return paths

    def _index_components(self, paths: list[str]) -> dict[str, set[str]]:
        """The ``paths`` under each directory name or split, and under "" those that are no mask."""
        prefix = get_path_prefix(self.search_directory)
        components = defaultdict(set)
        for path in paths:
            directories = to_relative_path(path, prefix).split("/")[:-1]
            for key in _get_directory_keys(tuple(directories)):
                components[key].add(path)
        return components

    @staticmethod
    def _disambiguate(
        paths: list[str], components: dict[str, set[str]], hints: Iterable[str]
    ) -> list[str]:
        subsets = [components[key] for hint in hints if hint and (key := _fold(hint)) in components]
        remaining = None
        for subset in [*sorted(subsets, key=len), components.get("", set())]:
            remaining = (subset if remaining is None else remaining & subset) or remaining
        return sorted(remaining) if remaining else paths


@cache
def _get_directory_keys(directories: tuple[str, ...]) -> set[str]:
    keys = {*map(_fold, directories), *filter(None, map(find_split_name, directories))}
    return keys if any(map(has_mask_word, directories)) else keys | {""}


def _normalize(references: Iterable[str]) -> list[str]:
    texts = (text.strip('"').replace("\\", "/") for text in references)
    return [
        _remove_url_syntax(text).removeprefix("file://") if text.startswith(_URL_SCHEMES) else text
        for text in texts
    ]


def _remove_url_syntax(reference: str) -> str:
    return unquote(reference.partition("?")[0])
