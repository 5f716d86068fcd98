"""Cheap experiments on a `TrialSample`, each recorded as a candidate."""

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch

from tailwise.config import NetworkSpec, Recipe
from tailwise.data.decoded_images import DecodedImages
from tailwise.data.resize import ResizeConfig
from tailwise.evaluation.calibration import compute_log_prior, fit_calibration
from tailwise.models.factory import create_network
from tailwise.models.network import Network
from tailwise.training.device import DeviceContext
from tailwise.training.feature_cache import FeatureCache
from tailwise.training.inference import compute_logits
from tailwise.training.inputs import Inputs
from tailwise.training.seeds import seeded
from tailwise.training.trainer import Trainer
from tailwise.workflows.fitting.context import enable_hold_out
from tailwise.workflows.fitting.end_to_end import initialize_backbone
from tailwise.workflows.planning.ridge import RidgeProbe, TrialScore
from tailwise.workflows.planning.sampling import TrialSample

# Maps uint8 (N, H, W, 3) pixels to another view of the same shape.
type View = Callable[[np.ndarray], np.ndarray]

_MAX_LOSS_INCREASE = 0.05  # relative
_MIN_MAJORITY_COUNT, _MAJORITY_FRACTION = 3, 0.7
_THUMBNAIL_RESIZE = ResizeConfig(12)


@dataclass
class Trials:
    """Runs trials on ``sample``. Their results do not depend on the run's seed.

    Attributes:
        sample: The images.
        weights: The user's weights directory, if any.
        device_context: A single process.
    """

    sample: TrialSample
    weights: str | None
    device_context: DeviceContext

    def __post_init__(self) -> None:
        self._decode = cache(self.sample.decode)
        self._load_network = cache(self._create_network)
        self._probes: dict[NetworkSpec, RidgeProbe] = {}
        self._records: list[tuple[str, TrialScore, float]] = []

    def list_candidates(self, selected: TrialScore) -> list[dict[str, Any]]:
        """The JSON objects of all trials so far, of which one returned ``selected``."""
        return [
            {
                "name": name,
                "held_out_balanced_accuracy": score.balanced_accuracy,
                "seconds": seconds,
                "selected": score is selected,
            }
            for name, score, seconds in self._records
        ]

    def run_probe(self, spec: NetworkSpec) -> RidgeProbe:
        """Fit a linear classifier on the frozen features of ``spec``, once."""
        if spec not in self._probes:
            start_time = time.perf_counter()
            features = self._compute_features(spec, self._decode(spec.resize_config))
            self._probes[spec] = self._fit_probe(features)
            self._record("frozen", spec, self._probes[spec].score, start_time)
        return self._probes[spec]

    def keeps_classes(self, view: View, spec: NetworkSpec) -> bool:
        """Whether training on ``view`` too does no harm, and it turns no class into another.

        The features of ``spec`` may ignore position and direction, so a classifier of thumbnails
        also looks for such a class.
        """
        probe, labels = self.run_probe(spec), self.sample.images.labels
        images, thumbnails = self._decode(spec.resize_config), self._decode(_THUMBNAIL_RESIZE)
        assert images.resident is not None
        assert thumbnails.resident is not None
        pixels = np.ascontiguousarray(view(images.resident))
        digests = np.array([hashlib.sha256(image).digest()[:16] for image in pixels], "S16")
        features = self._compute_features(spec, replace(images, resident=pixels, digests=digests))
        augmented = RidgeProbe(
            np.r_[probe.features, features], np.tile(labels, 2), np.tile(self.sample.group_ids, 2)
        )
        score = TrialScore(augmented.score.logits[: len(labels)], labels)
        gain, standard_error = score.compute_gain(probe.score)
        pixel_probe = self._fit_probe(thumbnails.resident.reshape(len(images), -1))
        return not (
            -gain > _MAX_LOSS_INCREASE * probe.score.loss + 2 * standard_error
            or _maps_class_to_another(probe, features)
            or _maps_class_to_another(
                pixel_probe, view(thumbnails.resident).reshape(len(images), -1)
            )
        )

    def run_training(self, recipe: Recipe) -> TrialScore:
        """Train by ``recipe`` on two thirds of the sample, and score the other third."""
        start_time, context = time.perf_counter(), self.device_context
        images = self._decode(recipe.network.resize_config)
        labels = images.images.labels[self.sample.is_held_out]
        held_out = torch.from_numpy(np.flatnonzero(self.sample.is_held_out))
        network = context.prepare_module(self._create_network(recipe.network))
        inputs = Inputs.from_images(images, context)
        initialize_backbone(network, inputs)
        Trainer(
            network=network, inputs=inputs, recipe=enable_hold_out(recipe),
            class_count=len(images.images.classes), held_out_indices=held_out,
        ).fit()  # fmt: skip
        logits = compute_logits(network, inputs, held_out).numpy()
        log_prior = compute_log_prior(images.images.counts)
        calibration = fit_calibration(logits, labels, log_prior)
        score = TrialScore(calibration.apply(logits, log_prior), labels)
        method = "fine-tuned" if recipe.network.pretrained else "from scratch"
        self._record(method, recipe.network, score, start_time)
        return score

    def _create_network(self, spec: NetworkSpec) -> Network:
        spec = replace(spec, weights=self.weights if spec.pretrained else None)
        with seeded(self.device_context.device, 0):
            return create_network(spec, len(self.sample.images.classes), load_pretrained=True)

    def _compute_features(self, spec: NetworkSpec, images: DecodedImages) -> np.ndarray:
        network = self._load_network(replace(spec, letterbox=None))
        return FeatureCache(network, spec.resize_config, self.device_context).load_features(images)

    def _fit_probe(self, features: np.ndarray) -> RidgeProbe:
        return RidgeProbe(features, self.sample.images.labels, self.sample.group_ids)

    def _record(self, method: str, spec: NetworkSpec, score: TrialScore, start_time: float) -> None:
        network = f"{spec.depth} blocks" if spec.pretrained else "built-in network"
        name = f"{method}, {network}, {spec.image_size} px{', letterboxed' * bool(spec.letterbox)}"
        self._records.append((name, score, time.perf_counter() - start_time))


def _maps_class_to_another(probe: RidgeProbe, view_features: np.ndarray) -> bool:
    """Whether the views of one recognised class are mostly taken for another recognised class."""
    labels = probe.score.labels
    counts = np.bincount(labels)
    majorities = np.maximum(_MIN_MAJORITY_COUNT, _MAJORITY_FRACTION * counts)
    is_recognised = np.bincount(labels, probe.score.is_correct) >= majorities
    confusions = np.zeros((len(counts), len(counts)))
    np.add.at(confusions, (labels, probe.evaluate(view_features).logits.argmax(axis=1)), 1)
    np.fill_diagonal(confusions, 0)
    return bool((confusions >= majorities[:, None])[np.ix_(is_recognised, is_recognised)].any())
