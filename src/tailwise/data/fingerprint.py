"""Summarises a split by counts and digests, to tell whether it has changed."""

import json
from typing import Any

import numpy as np

from tailwise.common.cache import compute_digest
from tailwise.data.decoded_images import DecodedImages
from tailwise.data.signatures import unpack_signatures


def describe_data(decoded: DecodedImages) -> dict[str, Any]:
    """Counts and digests that change whenever the images, labels or groups do."""
    images = decoded.images
    return {
        "images": len(images),
        "classes": len(images.classes),
        "class_names": compute_digest(json.dumps(images.classes)),
        "labels": compute_digest(images.labels.tobytes()),
        "pixels": compute_digest(decoded.digests.tobytes()),
        "content": compute_content_digest(decoded.signatures),
        "groups": compute_digest(
            json.dumps(None if images.groups is None else list(images.groups))
        ),
    }


def compute_content_digest(signatures: np.ndarray) -> str:
    """A digest of a set of images that depends on neither their order nor the network's size."""
    return compute_digest(np.unique(unpack_signatures(signatures)["digest"]).tobytes())
