"""Finds the tables in a directory, and records each possible label file that is not read."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from tailwise.common.errors import ConfigError, DataError
from tailwise.common.outputs import OutputFile
from tailwise.data.readers.file_tree import FileTree, has_image_name, to_relative_path
from tailwise.data.readers.manifests import rank_path_columns, read_label_table
from tailwise.data.readers.options import ReadOptions
from tailwise.data.readers.parsers.registry import TABLE_SUFFIXES, parse_table, read_head
from tailwise.data.readers.table import Table, concatenate_tables
from tailwise.data.split_names import find_split_name, parse_split_name, split_words

LABEL_FILE_NAME = re.compile(r"labels?|annotations?|metadata|classes|ground.?truth|manifest", re.I)
# More files of one format in one directory are annotations of single images.
_MAX_FILES_PER_DIRECTORY = 100
_HEAD_BYTES = 1 << 20
_PROSE_FILE_NAME = re.compile(r"(readme.*|licen[cs]e)\.txt", re.IGNORECASE)
_UNSUPPORTED_SUFFIX = re.compile(
    r"\.(ya?ml|toml|mat|np[yz]|pkl|pickle|h5|hdf5|db|sqlite3?|feather|arrow|rds|rdata|arff|dta|"
    r"sav|numbers|xlsb|dat|lst|list|zip|7z|bz2|xz|zst)$",
    re.IGNORECASE,
)
_PREDICTION_HEADERS = (["path", "label", "probability"], ["path", "label", "score"])
CANDIDATE_FILE_KIND = "candidate file"
_COMMAND_BY_FILE_KIND = {"prediction file": "predict", CANDIDATE_FILE_KIND: "search"}


def get_stem(path: str) -> str:
    """The name of the file at ``path`` without its extension, which may end in ``.gz``."""
    name = path.rpartition(os.sep)[2]
    return (name[:-3] if name.lower().endswith(".gz") else name).rpartition(".")[0]


def may_hold_predictions(table: Table) -> bool:
    """Whether the name or the header of ``table`` suggests that a model wrote its labels."""
    words = split_words(get_stem(table.origin))
    return (
        list(table.columns)[:3] in _PREDICTION_HEADERS
        or words[-1:] == ["prediction"]
        or not {"predictions", "predicted", "preds", "pred"}.isdisjoint(words)
        or "submission" in "".join(words)
    )


@dataclass
class TableSearch:
    """One pass over the files of ``tree``, which fills the last three fields."""

    tree: FileTree
    options: ReadOptions
    has_class_directories: bool
    notes: list[str] = field(default_factory=list)
    errors: list[DataError] = field(default_factory=list)  # of files that might be label files
    # Each file that has a label file's name and an unsupported format: its error, and whether it
    # contains the names of images.
    unsupported: list[tuple[DataError, bool]] = field(default_factory=list)

    def read_tables(self) -> Iterator[tuple[Table, Path]]:
        """Each table in ``tree``, with the directory that its paths are relative to."""
        paths = [path for path in self.tree.other_files if _is_data_file(path)]
        kinds = {p: (p.rpartition(os.sep)[0], p.rpartition(".")[2].lower()) for p in paths}
        kind_counts = Counter(kinds.values())
        sidecars: dict[str, list[Table]] = {}
        unread_sidecars = []
        for path, (directory, suffix) in kinds.items():
            is_sidecar = self._is_sidecar(path, suffix, kind_counts[directory, suffix])
            if is_sidecar and (self.has_class_directories or suffix not in ("xml", "json")):
                unread_sidecars += [path] if suffix in ("xml", "json", "txt") else []
            elif (table := self._read_table(path)) is None:
                continue
            elif is_sidecar:
                sidecars.setdefault(directory, []).append(table)
            else:
                yield table, self.options.root_directory or Path(directory)
        for directory, tables in sidecars.items():
            table = concatenate_tables(directory or ".", tables, list(map(len, tables)))
            yield table, self.options.root_directory or Path(directory)
        if unread_sidecars:
            self.notes.append(
                f"Not used: the annotation files of single images, such as {unread_sidecars[0]}."
            )

    def defer_error(self, path: str, error: DataError) -> None:
        """Raise ``error`` if ``path`` is evidently a label file, and otherwise record it."""
        has_label_file_name = LABEL_FILE_NAME.search(Path(path).name)
        image_names = _find_image_names(path)
        # Damaged compressed data shows no names.
        if has_label_file_name and (image_names or path.lower().endswith(".gz")):
            raise error
        if has_label_file_name or not self._image_stems.isdisjoint(map(get_stem, image_names)):
            self.notes.append(f"Not used: {error}")
        self.errors.append(error)

    def format_exclude_flag(self, path: str) -> str:
        return f"--exclude '{to_relative_path(path, self.tree.prefix)}'"

    @cached_property
    def _image_stems(self) -> set[str]:
        return set(map(get_stem, self.tree.images)) - {""}

    def _is_sidecar(self, path: str, suffix: str, sibling_count: int) -> bool:
        """Whether ``path``, one of ``sibling_count`` files with ``suffix``, describes one image."""
        stem = get_stem(path)
        if has_image_name(stem) or sibling_count > _MAX_FILES_PER_DIRECTORY:
            return True
        # A single counts.csv beside its chart counts.png is an ordinary table.
        return (
            (sibling_count > 1 or suffix in ("xml", "json", "txt"))
            and stem in self._image_stems
            and not (LABEL_FILE_NAME.search(stem) or parse_split_name(stem))
        )

    def _read_table(self, path: str) -> Table | None:
        if not path.lower().endswith(TABLE_SUFFIXES):
            self._record_unsupported_file(path)
            return None
        manifests = [Path(name).expanduser().resolve() for name in self.options.labels]
        if Path(path).resolve() in manifests or self._is_large_unrelated_table(path):
            return None
        try:
            table = read_label_table(path, self.options)
        except DataError as error:
            self.defer_error(path, error)
            return None
        if may_hold_predictions(table) and (kind := identify_generated_file(path)):
            self.notes.append(f"Not used: {path}, which is {kind}.")
            return None
        return table

    def _record_unsupported_file(self, path: str) -> None:
        has_label_file_name = LABEL_FILE_NAME.search(Path(path).name)
        if path.lower().endswith((".zip", ".7z")) and not has_label_file_name:
            return  # the archive that the images were extracted from
        image_names = _find_image_names(path)
        lists_images = not self._image_stems.isdisjoint(map(get_stem, image_names))
        if has_label_file_name or lists_images or find_split_name(get_stem(path)):
            self.notes.append(f"Not used: {path}, whose format tailwise does not read.")
        if has_label_file_name:
            error = DataError(
                f"{path} may hold the labels, but tailwise does not read its format. Convert it to "
                f"CSV with the columns path and label, or omit it with "
                f"{self.format_exclude_flag(path)}."
            )
            self.unsupported.append((error, lists_images))

    def _is_large_unrelated_table(self, path: str) -> bool:
        """Whether the first lines of a long text file have no column that could list images."""
        is_text = path.lower().removesuffix(".gz").endswith((".csv", ".tsv", ".txt", ".jsonl"))
        if self.options.path_column or not is_text:
            return False
        if len(head := read_head(path, _HEAD_BYTES)) < _HEAD_BYTES:
            return False
        try:
            return not any(rank_path_columns(parse_table(head.rpartition(b"\n")[0], path)))
        except DataError:  # reading the whole file reports the cause
            return False


def _is_data_file(path: str) -> bool:
    return (
        bool(path.lower().endswith(TABLE_SUFFIXES) or _UNSUPPORTED_SUFFIX.search(path))
        and not _PROSE_FILE_NAME.fullmatch(path.rpartition(os.sep)[2])
        and os.path.isfile(path)  # noqa: PTH113  # opening a named pipe would block
    )


def _find_image_names(path: str) -> list[str]:
    """The image file names at the start of the file at ``path``, which may be binary."""
    text = read_head(path, _HEAD_BYTES).decode("ascii", "ignore")
    return list(filter(has_image_name, re.findall(r"[\w.-]+", text)))


def identify_generated_file(path: str) -> str | None:
    """What the file at ``path`` is, if it certainly holds no ground truth."""
    stem = get_stem(path)
    if "submission" in stem.lower() and not LABEL_FILE_NAME.search(stem):
        return "a competition submission"
    for kind, command in _COMMAND_BY_FILE_KIND.items():
        with suppress(ConfigError):
            OutputFile(Path(path), kind).check()
            return f"unedited output of `{command}`"
    return None
