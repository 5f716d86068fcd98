"""Upgrades ``model.json`` by one format version at a time.

A migration holds literal values and imports nothing, so that later changes to the defaults
cannot change what an old model means.
"""

from collections.abc import Callable
from typing import Any

type Document = dict[str, Any]


def migrate_version_1(document: Document) -> Document:
    """Version 2 adds the pixel format, makes adapters an object, and omits no network key."""
    network = {"crop": None, "residual": False, "members": 1, "nudge": False, **document["network"]}
    adapters: Document = {"kind": "adaptformer", "rank": None, "target_modules": []}
    preset_names = {
        f"{preset}{suffix}"
        for preset in ("fast", "standard", "best")
        for suffix in ("", "-scratch")
    }
    return {
        **document,
        "format_version": 2,
        "network": {**network, "adapters": adapters if network["adapters"] else None},
        "pixel_format": {
            "intensity_range": None,
            "intensity_knots": [],
            "min_peak": None,
            "accepts_eight_bit": True,
            "accepts_unit_floats": False,
            "decoder_version": 1,
        },
        "scores_test_as_given": document["recipe"]["name"] not in preset_names,
    }


def migrate_version_2(document: Document) -> Document:
    """Version 3 adds three network keys, and optional tensors of novelty and held-out logits."""
    network = {**document["network"], "letterbox": None, "depth": None, "max_pool": False}
    return {**document, "format_version": 3, "network": network}


# By the version that each one reads.
MIGRATIONS: dict[int, Callable[[Document], Document]] = {
    1: migrate_version_1,
    2: migrate_version_2,
}
