"""The group ids of a model's training images, as salted hashes."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from tailwise.data.dataset import GENERIC_GROUP_KIND, ImageCollection
from tailwise.data.readers.options import ReadOptions


@dataclass(frozen=True, eq=False)
class GroupIndex:
    salt: bytes
    hashes_by_kind: dict[str, np.ndarray]
    read_options: dict[str, str]  # the `ReadOptions` that selected the groups, if any

    @classmethod
    def build(cls, images: ImageCollection, options: ReadOptions, salt: bytes) -> GroupIndex:
        hashes_by_kind = {
            kind: _hash_ids(sorted(set(images.ids_by_group_kind[kind]) - {""}), salt)
            for kind in images.used_group_kinds
        }
        values = {"group_column": options.group_column, "group_pattern": options.group_pattern}
        return cls(salt, hashes_by_kind, {key: value for key, value in values.items() if value})

    def find_members(self, images: ImageCollection) -> np.ndarray:
        """A mask ``(M,)`` of the ``images`` that share an id with a training image.

        Ids are compared within a kind, so patient 7 is not slide 7. If the two have no kind in
        common, a generic ``group`` on either side is compared with the other side's columns.
        """
        own_kinds, other_kinds = self.hashes_by_kind, images.ids_by_group_kind
        pairs = [(kind, kind) for kind in own_kinds if kind in other_kinds] or [
            (own, other)
            for own in own_kinds
            for other in images.used_group_kinds or other_kinds
            if GENERIC_GROUP_KIND in (own, other)
        ]
        is_member = np.zeros(len(images), bool)
        for own, other in pairs:
            is_member |= np.isin(_hash_ids(other_kinds[other], self.salt), own_kinds[own])
        return is_member

    def to_arrays(self) -> dict[str, np.ndarray]:
        header = json.dumps({"kinds": list(self.hashes_by_kind), "options": self.read_options})
        return {
            "header": np.frombuffer(header.encode(), np.uint8),
            "salt": np.frombuffer(self.salt, np.uint8),
            **{str(index): hashes for index, hashes in enumerate(self.hashes_by_kind.values())},
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> GroupIndex:
        header = json.loads(arrays["header"].tobytes())
        hashes_by_kind = {kind: arrays[str(index)] for index, kind in enumerate(header["kinds"])}
        return cls(arrays["salt"].tobytes(), hashes_by_kind, header["options"])


def _hash_ids(ids: Iterable[str], salt: bytes) -> np.ndarray:
    hashes = (
        hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8, key=salt).digest()
        for text in ids
    )
    return np.frombuffer(b"".join(hashes), "<u8")
