"""Reads and writes the files of a model directory."""

import json
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy

from tailwise.common.errors import ModelError
from tailwise.common.files import (
    atomic_write_directory,
    compute_file_digest,
    encode_json,
    resolve_committed_path,
    write_file,
    write_safetensors,
)
from tailwise.common.outputs import CHECKSUM_DIRECTORY
from tailwise.evaluation.conformal import HeldOutScores
from tailwise.evaluation.novelty import NoveltyDetector
from tailwise.storage.metadata import ModelMetadata
from tailwise.storage.schema import FORMAT_VERSION, decode_metadata, encode_metadata

WEIGHTS_FILE, METADATA_FILE = "model.safetensors", "model.json"
METRICS_FILE, HISTORY_FILE, REPORT_FILE = "metrics.json", "history.csv", "report.html"
HELD_OUT_FILE, SUSPECTED_LABELS_FILE = "held_out.csv", "suspected_labels.html"
TRAINING_SAMPLES_FILE = "training_samples.safetensors"
TRAINING_INDEX_FILE = "training_index.safetensors"
# Prediction needs none of these, and only these refer to individual images.
RECORD_FILES = (
    METRICS_FILE,
    HISTORY_FILE,
    REPORT_FILE,
    HELD_OUT_FILE,
    SUSPECTED_LABELS_FILE,
    TRAINING_INDEX_FILE,
    TRAINING_SAMPLES_FILE,
)
EVALUATIONS_DIRECTORY = "evaluations"


@dataclass(frozen=True)
class SavedModel:
    metadata: ModelMetadata
    network_arrays: Mapping[str, np.ndarray]  # the network's state dict
    held_out: HeldOutScores | None
    records: dict[str, bytes]  # the contents of those `RECORD_FILES` that exist
    novelty_detector: NoveltyDetector | None = None


def join_sections(sections: Mapping[str, Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """The arrays of all ``sections`` under ``section.name``, laid out for safetensors."""
    return {
        f"{section}.{name}": np.asarray(array, order="C")
        for section, arrays in sections.items()
        for name, array in arrays.items()
    }


def select_section(arrays: Mapping[str, np.ndarray], section: str) -> dict[str, np.ndarray]:
    prefix = f"{section}."
    return {k.removeprefix(prefix): array for k, array in arrays.items() if k.startswith(prefix)}


def contains_model(directory: Path) -> bool:
    names = (WEIGHTS_FILE, METADATA_FILE, *RECORD_FILES)
    return any(resolve_committed_path(directory, name).exists() for name in names)


def check_model_destination(directory: Path, overwrite: bool) -> None:
    """Raise `ModelError` if `write_model` would replace a file without ``overwrite``."""
    if directory.exists() and not directory.is_dir():
        raise ModelError(f"{directory} is a file. A model needs a directory; name another.")
    if contains_model(directory) and not overwrite:
        raise ModelError(
            f"{directory} already holds a model, or files with the names of a model's. Choose "
            "another directory, or pass --overwrite (overwrite=True in Python) to replace them."
        )


def write_model(directory: Path, model: SavedModel) -> None:
    """Replace the model's files in one step, and remove what described an earlier model."""
    arrays = join_sections(
        {
            "network": model.network_arrays,
            "held_out": model.held_out.to_arrays() if model.held_out else {},
            "novelty": model.novelty_detector.to_arrays() if model.novelty_detector else {},
        }
    )
    old_path = resolve_committed_path(directory, METADATA_FILE)
    old_document = old_path.read_bytes() if old_path.is_file() else None
    with atomic_write_directory(directory) as staging:
        write_safetensors(staging / WEIGHTS_FILE, arrays)
        checksum = compute_file_digest(staging / WEIGHTS_FILE)
        document = {**encode_metadata(model.metadata), "weights_sha256": checksum}
        for name, content in {METADATA_FILE: encode_json(document), **model.records}.items():
            write_file(staging / name, content)
    for name in set(RECORD_FILES) - model.records.keys():
        (directory / name).unlink(missing_ok=True)
    if old_document is not None and checksum.encode() not in old_document:
        _remove_evaluations(directory / EVALUATIONS_DIRECTORY)


def read_metadata(directory: Path) -> tuple[ModelMetadata, str]:
    """The migrated metadata, and the checksum of the weights that belong to it."""
    path = resolve_committed_path(directory, METADATA_FILE)
    if not path.is_file():
        raise ModelError(
            f"{directory} is not a model directory: it has no {METADATA_FILE}. Pass the directory "
            "that `tailwise train` wrote; if that run was interrupted, finish it with --resume."
        )
    try:
        document = json.loads(path.read_bytes())
        check_format_version(document["format_version"], directory)
        return decode_metadata(document), document["weights_sha256"]
    except KeyError as error:
        raise create_damage_error(path, f"it lacks {error}") from None
    except (ValueError, TypeError) as error:
        raise create_damage_error(path, error) from None


def check_format_version(version: int, model_path: Path) -> None:
    if version > FORMAT_VERSION:
        raise ModelError(
            f"{model_path} has format version {version}, and this tailwise reads up to version "
            f"{FORMAT_VERSION}. Upgrade to a newer tailwise."
        )


def read_model(directory: Path) -> SavedModel:
    """Read every file into memory, so that the result is independent of the directory."""
    metadata, checksum = read_metadata(directory)
    weights_path = resolve_committed_path(directory, WEIGHTS_FILE)
    if not weights_path.is_file():
        raise create_damage_error(weights_path, "it is missing")
    if compute_file_digest(weights_path) != checksum:
        raise create_damage_error(weights_path, f"its checksum differs from {METADATA_FILE}'s")
    arrays = safetensors.numpy.load_file(weights_path, backend="pread")
    record_paths = {name: resolve_committed_path(directory, name) for name in RECORD_FILES}
    held_out, novelty = select_section(arrays, "held_out"), select_section(arrays, "novelty")
    return SavedModel(
        metadata,
        select_section(arrays, "network"),
        HeldOutScores.from_arrays(held_out) if held_out else None,
        {name: path.read_bytes() for name, path in record_paths.items() if path.is_file()},
        NoveltyDetector.from_arrays(novelty) if novelty else None,
    )


def create_damage_error(path: Path | str, reason: object) -> ModelError:
    return ModelError(
        f"{path} is damaged: {str(reason).rstrip('.')}. "
        "Restore the model directory from a copy, or train again."
    )


def _remove_evaluations(directory: Path) -> None:
    """Remove the reports that `tailwise evaluate` wrote, and keep any other file."""
    for report_path in list(directory.glob(f"*/{REPORT_FILE}")):
        report_path.unlink()
        shutil.rmtree(report_path.parent / CHECKSUM_DIRECTORY, ignore_errors=True)
        with suppress(OSError):
            report_path.parent.rmdir()
    with suppress(OSError):
        directory.rmdir()
