"""Atomic writes, and the encodings of the files that tailwise writes."""

import csv
import hashlib
import io
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any

_COMMITTED_DIRECTORY = ".committed"
_STAGING_DIRECTORY = ".staging"


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces ``path`` once the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_file(path: Path, content: bytes) -> None:
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_safetensors(
    path: Path, arrays: Mapping[str, Any], metadata: dict[str, str] | None = None
) -> None:
    """Write NumPy ``arrays`` by name, with optional ``metadata`` in the header."""
    import numpy as np  # the command line starts without it
    import safetensors.numpy

    contiguous_arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    with atomic_write(path) as temporary_path:
        temporary_path.touch()
        mode = temporary_path.stat().st_mode  # safetensors would restrict the file to its owner
        try:
            safetensors.numpy.save_file(contiguous_arrays, temporary_path, metadata)
        except safetensors.SafetensorError as error:  # how it reports a full disk
            raise OSError(f"Cannot write {path}: {error}") from None
        temporary_path.chmod(mode)


def compute_file_digest(path: str | Path, algorithm: str = "sha256") -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


@contextmanager
def atomic_write_directory(directory: Path) -> Iterator[Path]:
    """Yield a directory whose files replace those of ``directory`` in one step. Others stay.

    One rename commits the new files, which are then moved into ``directory``. If that is
    interrupted, `resolve_committed_path` still finds them.
    """
    _move_committed_files(directory)
    staging = directory / _STAGING_DIRECTORY
    shutil.rmtree(staging, ignore_errors=True)
    try:
        yield staging
        staging.rename(directory / _COMMITTED_DIRECTORY)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    _move_committed_files(directory)


def resolve_committed_path(directory: Path, name: str) -> Path:
    """The path of the newest version of a file from `atomic_write_directory`."""
    committed_path = directory / _COMMITTED_DIRECTORY / name
    return committed_path if committed_path.exists() else directory / name


def _move_committed_files(directory: Path) -> None:
    committed = directory / _COMMITTED_DIRECTORY
    if committed.is_dir():
        for path in list(committed.iterdir()):
            path.replace(directory / path.name)
        committed.rmdir()


def encode_json(content: Any) -> bytes:
    text = json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n"
    return text.encode("utf-8", "backslashreplace")


def write_rows(file: IO[str], rows: Iterable[Sequence[object]]) -> None:
    """Write CSV whose text a spreadsheet never runs as a formula. Numbers stay numbers."""
    csv.writer(file).writerows(map(_escape_formula, row) for row in rows)


def encode_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    write_rows(text, chain([header], rows))
    return text.getvalue().encode("utf-8", "backslashreplace")


def unescape_formula(text: str) -> str:
    """``text`` without the apostrophe that `write_rows` puts before a formula."""
    return text[1:] if text.startswith("'") and _is_formula(text[1:]) else text


def _escape_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _is_formula(cell) else cell


def _is_formula(text: str) -> bool:
    return text.lstrip().startswith(("=", "+", "-", "@"))
