"""The page of `tailwise explain`."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tailwise.data.redaction import PathRedactor, list_path_prefixes
from tailwise.inference.predictions import Prediction
from tailwise.report.html import render_template
from tailwise.report.plots import encode_image
from tailwise.storage.training_samples import Neighbor

_OVERLAY_SIDE = 96  # the browser enlarges it; a heat map has no finer detail
_OVERLAY_STOPS = (0, 0.1, 0.5, 1)  # values of the heat map
# Red, green, blue and opacity at each stop. The image stays visible at the maximum.
_OVERLAY_CHANNELS = ((120, 120, 255, 255), (0, 0, 40, 230), (160, 160, 40, 0), (0, 0, 130, 170))


@dataclass(frozen=True, kw_only=True, eq=False)
class Explanation:
    """Why one image got its prediction. An unreadable image has only the prediction's error."""

    prediction: Prediction
    explained_class: str | None = None
    explained_probability: float | None = None
    # (H, W) in [0, 1], over the whole upright image at the size of the thumbnail.
    heat_map: np.ndarray | None = field(default=None, repr=False)
    neighbors: Sequence[Neighbor] = ()  # nearest first
    data_uri: str | None = field(default=None, repr=False)  # the thumbnail

    @property
    def peak(self) -> tuple[float, float] | None:
        """The heat map's maximum, as fractions of the width and the height from the top left."""
        if self.heat_map is None or not self.heat_map.any():
            return None
        height, width = self.heat_map.shape
        row, column = divmod(int(self.heat_map.argmax()), width)
        return (column + 0.5) / width, (row + 0.5) / height

    def to_dict(self) -> dict[str, Any]:
        return {
            **self.prediction.to_dict(),
            "explained_class": self.explained_class,
            "peak": self.peak and list(self.peak),
            "neighbors": [
                {key: value for key, value in asdict(neighbor).items() if key != "data_uri"}
                for neighbor in self.neighbors
            ],
        }


class Explanations(list[Explanation]):
    """In the order of the input."""

    def to_html(self) -> str:
        """One self-contained page, which names no directory above the working directory."""
        redactor = PathRedactor(list_path_prefixes(Path.cwd()))
        return render_template(
            "explanations.html",
            explanations=self,
            redactor=redactor,
            encode_overlay=_encode_overlay,
        ).decode()

    def _repr_html_(self) -> str:
        # A frame keeps the page's style sheet out of the notebook.
        return f'<iframe srcdoc="{escape(self.to_html())}" width="100%" height="600"></iframe>'


def _encode_overlay(heat_map: np.ndarray) -> str:
    stride = max(1, max(heat_map.shape) // _OVERLAY_SIDE)
    values = np.asarray(Image.fromarray(heat_map).reduce(stride))
    channels = [np.interp(values, _OVERLAY_STOPS, levels) for levels in _OVERLAY_CHANNELS]
    return encode_image(np.dstack(channels).astype(np.uint8), "png")
