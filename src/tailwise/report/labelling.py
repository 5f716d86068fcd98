"""The offline page on which images are labelled, and which saves a manifest for ``--labels``."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tailwise.common.cache import compute_digest
from tailwise.report.html import render_template
from tailwise.storage.training_samples import Neighbor

NEIGHBOR_COUNT = 4
SUGGESTION_COUNT = 3
THUMBNAIL_SIDE = 512


@dataclass(frozen=True, kw_only=True)
class LabellingItem:
    path: str  # as the manifest lists it
    data_uri: str | None  # None if the image can no longer be read
    suggestions: Mapping[str, float]  # probabilities by label; the first is the one to accept
    current_label: str | None = None
    neighbors: Sequence[Neighbor] = ()
    group_ids: Mapping[str, str] = field(default_factory=dict)  # further cells of its manifest row


@dataclass(frozen=True, kw_only=True)
class LabellingSection:
    title: str
    description: str
    items: Sequence[LabellingItem]
    is_cluster: bool = False  # its images probably share one label, which can be set at once


def render_labelling_page(
    sections: Sequence[LabellingSection], classes: Sequence[str], manifest_name: str
) -> bytes:
    """The page for ``sections``. It offers ``classes``, and downloads as ``manifest_name``."""
    items = [item for section in sections for item in section.items]
    # Two pages share their saved progress only if they show the same images.
    identities = [(item.path, item.current_label, item.data_uri) for item in items]
    return render_template(
        "labelling.html",
        sections=sections,
        classes=classes,
        manifest_name=manifest_name,
        group_columns=list(dict.fromkeys(name for item in items for name in item.group_ids)),
        storage_key=f"tailwise-labels-{compute_digest(json.dumps(identities))}",
    )
