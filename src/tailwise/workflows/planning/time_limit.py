"""Converts a time limit to an amount of computation, by timing this machine."""

import math
import time
from dataclasses import dataclass

import numpy as np
import torch

from tailwise.common.errors import ConfigError
from tailwise.config import NetworkSpec, Recipe
from tailwise.config.fine_tuning import MIN_SAMPLE_COUNT, compute_gmacs, compute_min_gmacs
from tailwise.config.presets import DINO_SMALL
from tailwise.config.train_config import TrainConfig
from tailwise.config.workload import Workload
from tailwise.data.dataset import ImageSet
from tailwise.data.decoded_images import RESIDENT_BYTES, decode_dataset
from tailwise.data.resize import ResizeConfig
from tailwise.models.factory import create_network
from tailwise.training.device import DeviceContext
from tailwise.training.estimate import (
    OUTPUT_SECONDS,
    PASSES_PER_STEP,
    SEARCH_SECONDS,
    TIMING_MARGIN,
    measure_pass_seconds,
)

_REFERENCE = NetworkSpec(backbone=DINO_SMALL, image_size=112, depth=4)
_SETUP_SECONDS = 3.0  # loading the weights and checking the augmentation


class TimeLimitError(ConfigError):
    """The time limit is too short."""


@dataclass(frozen=True)
class TimeModel:
    """Estimates for a run with ``config.deadline``.

    Attributes:
        config: The user's options.
        workload: The sizes of the splits.
        device_context: Of one process.
        process_count: The number of processes that will share the network's work.
        image_seconds: The time to decode one image and to search for its near-duplicates.
        gmacs_per_second: The speed of a small vision transformer in all processes.
    """

    config: TrainConfig
    workload: Workload
    device_context: DeviceContext
    process_count: int
    image_seconds: float
    gmacs_per_second: float

    @classmethod
    def measure(
        cls,
        config: TrainConfig,
        images: ImageSet,
        workload: Workload,
        device_context: DeviceContext,
        process_count: int,
    ) -> TimeModel:
        """Time the decoding of some ``images``, and a few forward passes."""
        sample = images.take(np.unique(np.linspace(0, len(images) - 1, 32).astype(int)))
        start_time = time.perf_counter()
        decode_dataset(sample, ResizeConfig(_REFERENCE.image_size), keep=False)
        image_seconds = (time.perf_counter() - start_time) / len(sample) + SEARCH_SECONDS
        gmacs = process_count * compute_gmacs(_REFERENCE.image_size, _REFERENCE.depth)
        speed = gmacs / _measure_pass_seconds(_REFERENCE, device_context)
        return cls(config, workload, device_context, process_count, image_seconds, speed)

    @property
    def available_gmacs(self) -> float:
        """Billions of multiply-accumulates that fit between now and the deadline."""
        return self._available_seconds * self.gmacs_per_second / TIMING_MARGIN

    def check_any_model_fits(self) -> None:
        """Raise `ConfigError` unless the smallest fine-tuned network can train."""
        self._require_seconds(
            compute_min_gmacs(self.workload) / self.gmacs_per_second * TIMING_MARGIN
        )

    def count_samples(self, recipe: Recipe) -> int | None:
        """The most training samples that fit, or None if ``recipe`` trains on fixed features.

        Raises:
            ConfigError: If not even a few steps fit, or else one pass over all images.
        """
        seconds = _measure_pass_seconds(recipe.network, self.device_context)
        seconds *= TIMING_MARGIN / self.process_count
        workload = self.workload
        if recipe.fixed_features:
            self._require_seconds(seconds * (workload.image_count + workload.evaluated_count))
            return None
        inference_count = workload.count_inferences(is_pretrained=recipe.network.pretrained)
        inference_seconds = seconds * inference_count * recipe.network.view_count
        sample_seconds = seconds * PASSES_PER_STEP / recipe.network.members
        self._require_seconds(inference_seconds + MIN_SAMPLE_COUNT * sample_seconds)
        sample_count = (self._available_seconds - inference_seconds) / sample_seconds
        return self.allow_for_decoding(sample_count, sample_seconds, recipe.network.image_size)

    def allow_for_decoding(
        self, sample_count: float, sample_seconds: float, image_size: int
    ) -> int:
        """Reduce ``sample_count`` if the images exceed the memory and every epoch decodes them."""
        if self.workload.image_count * 3 * image_size**2 > RESIDENT_BYTES:
            decode_seconds = (self.image_seconds - SEARCH_SECONDS) / self.process_count
            sample_count *= sample_seconds / (sample_seconds + decode_seconds)
        return int(sample_count)

    @property
    def _available_seconds(self) -> float:
        assert self.config.deadline
        image_count = self.workload.image_count + 2 * self.workload.evaluated_count
        overhead = _SETUP_SECONDS + OUTPUT_SECONDS + image_count * self.image_seconds
        return self.config.deadline - time.perf_counter() - overhead

    def _require_seconds(self, seconds: float) -> None:
        assert self.config.time_limit_seconds
        if (shortfall := seconds - self._available_seconds) > 0:
            # Timings vary, and the suggested limit must not be refused in turn.
            least = math.ceil(1.3 * (self.config.time_limit_seconds + shortfall) / 5) * 5
            raise TimeLimitError(
                f"--time-limit {self.config.time_limit} is too short for any model of these "
                f"images with these options on {self.device_context}. Give at least {least}s."
            )


def _measure_pass_seconds(spec: NetworkSpec, device_context: DeviceContext) -> float:
    with torch.random.fork_rng([]):
        network = create_network(spec, 2, load_pretrained=False)
    return measure_pass_seconds(network, device_context, spec.image_size)
