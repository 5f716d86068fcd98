"""Decides by probes how images are resized, and which flips and turns keep their class."""

from dataclasses import replace

import numpy as np

from tailwise.config import NetworkSpec
from tailwise.data.dataset import ImageSet
from tailwise.data.native_sizes import read_native_sizes
from tailwise.data.resize import MAX_LETTERBOX
from tailwise.workflows.planning.trials import Trials, View

_VIEWS: dict[str, View] = {
    "flip_vertical": lambda pixels: pixels[:, ::-1],
    "transpose": lambda pixels: pixels.swapaxes(1, 2),
}


def choose_letterbox(trials: Trials, spec: NetworkSpec, images: ImageSet) -> NetworkSpec:
    """``spec``, with letterboxing for ``images`` if that improves its probe by a standard error."""
    if not (letterbox := _suggest_letterbox(images)):
        return spec
    padded = replace(spec, letterbox=letterbox)
    gain, standard_error = trials.run_probe(padded).score.compute_gain(trials.run_probe(spec).score)
    return padded if gain > standard_error else spec


def choose_views(trials: Trials, spec: NetworkSpec) -> dict[str, bool]:
    """The fields ``flip_vertical`` and ``transpose`` of a `FineTuningConfig`."""
    views = {name: trials.keeps_classes(view, spec) for name, view in _VIEWS.items()}
    # With the horizontal flip, transposing would also turn images upside down.
    views["transpose"] &= views["flip_vertical"]
    return views


def _suggest_letterbox(images: ImageSet) -> int | None:
    """A value for `ResizeConfig.letterbox`, if squeezing loses the shape or the size."""
    sizes = np.log(read_native_sizes(images, 200))
    longer_sides, aspects = sizes.max(axis=1), sizes[:, 0] - sizes[:, 1]
    reference_side = round(np.exp(np.percentile(longer_sides, 90)))
    if longer_sides.std() > 0.1 and reference_side <= MAX_LETTERBOX:
        return reference_side
    return 1 if np.abs(aspects).mean() > 0.1 else None
