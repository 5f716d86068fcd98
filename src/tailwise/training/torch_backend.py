"""The predictor's PyTorch backend."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from tailwise.data.decoded_images import DecodedImages
from tailwise.data.resize import ResizeConfig
from tailwise.models.network import Network
from tailwise.training.device import DeviceContext
from tailwise.training.feature_cache import FeatureCache
from tailwise.training.inference import compute_image_features


class TorchBackend:
    """Computes logits and features with a `Network`.

    Args:
        network: Moved to the device and left in eval mode.
        device_context: The device, the precision and the processes that share the work.
        cache_features: Whether to read and write the feature cache. The backbone must then
            not change during this object's lifetime.
    """

    def __init__(
        self, network: Network, device_context: DeviceContext, *, cache_features: bool = False
    ) -> None:
        self.network, self.device_context = network, device_context
        self._cache_features = cache_features
        self._caches: dict[tuple[ResizeConfig, torch.dtype], FeatureCache] = {}

    @property
    def is_full_precision(self) -> bool:
        """Whether `compute_outputs` uses float32 even without ``full_precision``."""
        return self.device_context.dtype == torch.float32

    @torch.no_grad()
    def compute_outputs(
        self,
        images: DecodedImages,
        indices: np.ndarray,
        *,
        full_precision: bool = False,
        advance: Callable[[float], None] = lambda done: None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return float32 raw logits ``(N, C)`` and features ``(N, D)``.

        Args:
            images: The decoded images, with or without labels.
            indices: The ``N`` rows of ``images`` to process, possibly none.
            full_precision: Whether to compute in float32 whatever the device's precision.
            advance: Called with numbers of finished images.

        Raises:
            DataError: If the processes of a distributed run pass different images.
        """
        context = self.device_context
        if full_precision:
            context = replace(context, dtype=torch.float32)
        context.distributed.check_consistent(images.digests[indices].tobytes())
        network = context.prepare_module(self.network).eval()
        if self._cache_features:
            cache = self._get_cache(images.resize_config, context)
            features = context.to_device(cache.load_features(images, indices, advance=advance))
        else:
            features = compute_image_features(network, images, indices, context, advance)
        return network.classify(features).cpu().numpy(), features.cpu().numpy()

    def _get_cache(self, resize_config: ResizeConfig, context: DeviceContext) -> FeatureCache:
        key = resize_config, context.dtype
        if key not in self._caches:
            self._caches[key] = FeatureCache(self.network, resize_config, context)
        return self._caches[key]
