"""What a model keeps of its training images, so that it never scores them as new ones."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, takewhile

import numpy as np
import safetensors.numpy

from tailwise.data.dataset import ImageCollection
from tailwise.data.decoded_images import DecodedImages
from tailwise.data.duplicates import DuplicateIndex
from tailwise.data.readers.options import ReadOptions
from tailwise.data.signatures import unpack_signatures
from tailwise.evaluation.scoring import BatchOutput
from tailwise.storage.group_index import GroupIndex
from tailwise.storage.model_format import (
    TRAINING_INDEX_FILE,
    create_damage_error,
    join_sections,
    select_section,
)


@dataclass(frozen=True, eq=False)
class TrainingIndex:
    """It holds no path. Methods take ``signatures`` as in `DecodedImages`, one row per image."""

    duplicates: DuplicateIndex
    groups: GroupIndex
    out_of_fold: BatchOutput | None = None  # its indices are those of the training images
    # A student's unlabelled images, and those that only its teacher or parent trained on.
    indirect: DuplicateIndex | None = None
    labels: np.ndarray | None = None  # (N,); format 2 lacks them
    indirect_groups: tuple[GroupIndex, ...] = ()  # of a teacher or a parent

    @classmethod
    def build(
        cls, decoded: DecodedImages, features: np.ndarray | None, options: ReadOptions
    ) -> TrainingIndex:
        """Index the training images, with a frozen backbone's ``features`` ``(N, D)``."""
        # Derived from the pixels, so that a run repeats and the salt differs between data sets.
        salt = hashlib.blake2b(np.sort(decoded.digests).tobytes(), digest_size=16).digest()
        return cls(
            DuplicateIndex.build(decoded.signatures, features, decoded.images.labels),
            GroupIndex.build(decoded.images, options, salt),
            labels=decoded.images.labels,
        )

    def with_indirect(self, source: TrainingIndex | None, *blocks: np.ndarray) -> TrainingIndex:
        """A copy that also knows the images of ``source``, and those of signature ``blocks``."""
        indexes = (source.duplicates, source.indirect) if source else ()
        own = self.duplicates.signatures
        signatures = np.concatenate([own[:0], *blocks, *(one.signatures for one in indexes if one)])
        digests, own_digests = (unpack_signatures(rows)["digest"] for rows in (signatures, own))
        signatures = signatures[~np.isin(digests, own_digests)]
        indirect = DuplicateIndex.build(signatures) if len(signatures) else None
        if source is None:
            return replace(self, indirect=indirect)
        read_options = self.groups.read_options or source.groups.read_options
        return replace(
            self,
            groups=replace(self.groups, read_options=read_options),
            indirect=indirect,
            indirect_groups=(source.groups, *source.indirect_groups),
        )

    @property
    def uses_features(self) -> bool:
        return self.duplicates.embeddings is not None

    def find_seen(
        self, images: ImageCollection, signatures: np.ndarray, features: np.ndarray | None = None
    ) -> np.ndarray:
        """A mask ``(M,)`` of the images that duplicate a training image or share its group."""
        is_duplicate = self.duplicates.find_matches(signatures, features) >= 0
        if self.indirect:
            is_duplicate |= self.indirect.find_matches(signatures) >= 0
        is_member = [groups.find_members(images) for groups in (self.groups, *self.indirect_groups)]
        return is_duplicate | np.any(is_member, axis=0)

    def find_out_of_fold(self, signatures: np.ndarray) -> BatchOutput | None:
        """The stored out-of-fold logits of those images that have them."""
        if self.out_of_fold is None:
            return None
        digests = unpack_signatures(signatures)["digest"].tolist()
        rows = np.array([self._row_by_digest.get(digest, -1) for digest in digests])
        return BatchOutput(np.flatnonzero(rows >= 0), self.out_of_fold.logits[rows[rows >= 0]])

    def to_bytes(self) -> bytes:
        sections = {"duplicates": self.duplicates.to_arrays(), "groups": self.groups.to_arrays()}
        if output := self.out_of_fold:
            sections["out_of_fold"] = {"indices": output.indices, "logits": output.logits}
        if self.labels is not None:
            sections["training"] = {"labels": self.labels}
        if self.indirect:
            sections["indirect"] = self.indirect.to_arrays()
        for number, groups in enumerate(self.indirect_groups):
            sections[f"indirect_groups_{number}"] = groups.to_arrays()
        return safetensors.numpy.save(join_sections(sections))

    @classmethod
    def from_bytes(cls, content: bytes) -> TrainingIndex:
        try:
            arrays = safetensors.numpy.load(content)
            output = select_section(arrays, "out_of_fold")
            indirect = select_section(arrays, "indirect")
            group_sections = (select_section(arrays, f"indirect_groups_{n}") for n in count())
            return cls(
                DuplicateIndex.from_arrays(select_section(arrays, "duplicates")),
                GroupIndex.from_arrays(select_section(arrays, "groups")),
                BatchOutput(output["indices"], output["logits"]) if output else None,
                DuplicateIndex.from_arrays(indirect) if indirect else None,
                arrays.get("training.labels"),
                tuple(map(GroupIndex.from_arrays, takewhile(bool, group_sections))),
            )
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
            raise create_damage_error(TRAINING_INDEX_FILE, error) from None

    @cached_property
    def _row_by_digest(self) -> dict[bytes, int]:
        assert self.out_of_fold
        records = unpack_signatures(self.duplicates.signatures)
        digests = records["digest"][self.out_of_fold.indices].tolist()
        return {digest: row for row, digest in enumerate(digests)}
