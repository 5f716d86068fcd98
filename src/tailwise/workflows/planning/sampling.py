"""The subsample of the training split on which the trials run."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tailwise.common.errors import DataError
from tailwise.data.dataset import ImageSet
from tailwise.data.decoded_images import DecodedImages, decode_dataset
from tailwise.data.duplicates import find_duplicate_groups
from tailwise.data.imbalance import split_indices_by_class
from tailwise.data.resize import ResizeConfig
from tailwise.data.splits import assign_folds, compute_group_ids, select_held_out_fold

_MIN_IMAGES_PER_CLASS = 8  # more classes than this allows are left out
_MIN_SCORED_GROUP_COUNT = 3
_MAX_HASHED_PER_CLASS = 5000


@dataclass(frozen=True)
class TrialSample:
    """Readable images of classes that can be cross-validated."""

    images: ImageSet
    group_ids: np.ndarray  # (N,)
    digests: np.ndarray  # (N,), as in `DecodedImages`, but of one size for all trials

    @property
    def is_held_out(self) -> np.ndarray:
        """A mask ``(N,)`` of about a third of the images, for trials that train a network."""
        labels = self.images.labels
        return select_held_out_fold(
            assign_folds(labels, self.group_ids, 3, 0, self.digests), labels
        )

    def decode(self, resize_config: ResizeConfig) -> DecodedImages:
        return decode_dataset(self.images, resize_config, with_signatures=False)[0]


def draw_trial_sample(images: ImageSet, size: int) -> TrialSample | None:
    """About ``size`` images, as balanced as the classes allow; None if too few can be scored.

    They are selected and ordered by a hash of their content. So the order of the data does not
    matter, and a new image replaces at most one of them.
    """
    members = split_indices_by_class(images.labels, len(images.classes))
    members = [rows for rows in members if len(rows) >= _MIN_SCORED_GROUP_COUNT]
    members.sort(key=lambda rows: _hash_text(images.classes[images.labels[rows[0]]]))
    members = members[: size // _MIN_IMAGES_PER_CLASS]
    if len(members) < 2:
        return None
    selected = []
    for rows in members:
        rows = rows[:: 1 + len(rows) // _MAX_HASHED_PER_CLASS]
        ordered = sorted(rows.tolist(), key=lambda index: _hash_content(images, index))
        selected += ordered[: size // len(members)]
    decoded, _ = decode_dataset(images.take(np.array(selected)), ResizeConfig(32), keep=False)
    if not len(sample := decoded.images):
        return None
    duplicate_ids = find_duplicate_groups(decoded.signatures, None, sample.labels)
    group_ids = compute_group_ids(duplicate_ids, sample.groups)
    pairs = np.unique(np.c_[sample.labels, group_ids], axis=0)
    is_kept = np.bincount(pairs[:, 0])[sample.labels] >= _MIN_SCORED_GROUP_COUNT
    if len(np.unique(sample.labels[is_kept])) < 2:
        return None
    kept = sample.take(is_kept).without_empty_classes()
    return TrialSample(kept, group_ids[is_kept], decoded.digests[is_kept])


def _hash_text(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="backslashreplace")).digest()


def _hash_content(images: ImageSet, index: int) -> bytes:
    try:
        raw = images.read(index)
        if isinstance(raw, str | Path):
            with Path(raw).open("rb") as file:
                return hashlib.sha256(file.read(1 << 16)).digest()
        return hashlib.sha256(raw if isinstance(raw, bytes) else np.asarray(raw).tobytes()).digest()
    except DataError, OSError:  # decoding reports it
        return b"\xff" * 33
