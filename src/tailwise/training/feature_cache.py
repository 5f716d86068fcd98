"""A frozen backbone's features, cached by image content."""

from collections.abc import Callable
from functools import partial

import numpy as np

from tailwise.common.cache import compute_digest
from tailwise.common.row_cache import RowCache
from tailwise.data.decoded_images import DecodedImages
from tailwise.data.resize import ResizeConfig
from tailwise.models.network import Network
from tailwise.training.device import DeviceContext
from tailwise.training.inference import compute_image_features

# The images that each process computes between two writes, and so the most that a killed run loses.
_WRITE_INTERVAL = 512
_READ_BLOCK_BYTES = 100_000_000


class FeatureCache:
    """Computes each distinct image's features once, across runs.

    Only the main process accesses the cache directory. Every process must make the same calls.

    Args:
        network: Its backbone must not change during this object's lifetime; its head may.
        resize_config: That of the images which will be passed.
        device_context: The device and precision, both of which are part of the cache key.
    """

    def __init__(
        self, network: Network, resize_config: ResizeConfig, device_context: DeviceContext
    ) -> None:
        self._network, self._device_context = network, device_context
        namespace = _compute_namespace(network, resize_config, device_context)
        self.rows = RowCache(namespace, network.feature_count)

    def count_missing(self, images: DecodedImages) -> int:
        """Return the number of distinct ``images`` whose features are not cached."""
        return self._device_context.distributed.run_on_main_process(
            lambda: int((~self.rows.contains(np.unique(images.digests))).sum())
        )

    def load_features(
        self,
        images: DecodedImages,
        indices: np.ndarray | None = None,
        *,
        dtype: type[np.floating] = np.float32,
        advance: Callable[[float], None] = lambda done: None,
    ) -> np.ndarray:
        """Return test-time features ``(N, D)``, computing and storing those that are missing.

        Args:
            images: The images, whose ``digests`` are the cache keys.
            indices: The ``N`` rows of ``images`` to return. All of them by default.
            dtype: Of the result. Values are clipped to its range.
            advance: Called with numbers of finished rows, which sum to about ``N``.
        """
        indices = np.arange(len(images)) if indices is None else indices
        keys = images.digests[indices]
        features = np.empty((len(keys), self._network.feature_count), dtype)
        # All reads precede the first write, which could evict rows that are yet to be read.
        missing = np.flatnonzero(~self._read_features(keys, features))
        _, first, inverse = np.unique(keys[missing], return_index=True, return_inverse=True)
        advance(len(keys) - len(first))
        distinct = np.sort(missing[first])
        distributed = self._device_context.distributed
        self._device_context.prepare_module(self._network)
        chunk_size = _WRITE_INTERVAL * distributed.size
        for start in range(0, len(distinct), chunk_size):
            chunk = distinct[start : start + chunk_size]
            computed = compute_image_features(
                self._network, images, indices[chunk], self._device_context, advance
            )
            rows = computed.cpu().numpy()
            features[chunk] = _convert_rows(rows, dtype)
            if distributed.is_main_process:
                self.rows.write(keys[chunk], rows)
        sources = missing[first][inverse]
        is_copy = sources != missing
        features[missing[is_copy]] = features[sources[is_copy]]
        return features

    def _read_features(self, keys: np.ndarray, features: np.ndarray) -> np.ndarray:
        """Fill the cached rows of ``features`` in every process, and return their mask."""

        def read_block(block_keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            rows = np.empty((len(block_keys), features.shape[1]), np.float32)
            is_read = self.rows.read_into(block_keys, rows)
            return is_read, _convert_rows(rows[is_read], features.dtype.type)

        is_hit = np.zeros(len(keys), dtype=bool)
        block_size = max(1, _READ_BLOCK_BYTES // (4 * features.shape[1]))
        for start in range(0, len(keys), block_size):
            block = slice(start, start + block_size)
            is_hit[block], rows = self._device_context.distributed.run_on_main_process(
                partial(read_block, keys[block])
            )
            features[block][is_hit[block]] = rows
        return is_hit


def _convert_rows(rows: np.ndarray, dtype: type[np.floating]) -> np.ndarray:
    limit = float(np.finfo(dtype).max)
    return rows.clip(-limit, limit).astype(dtype, copy=False)


def _compute_namespace(
    network: Network, resize_config: ResizeConfig, device_context: DeviceContext
) -> str:
    """Digest everything besides the pixels that determines the features."""
    tensors = [network.mean, network.std, *network.backbone.state_dict().values()]
    settings = (resize_config.size, resize_config.crop, network.mirror, network.nudge)
    return compute_digest(
        network.backbone.name,
        repr(settings),
        device_context.device.type,
        device_context.precision,
        *(tensor.cpu().contiguous().numpy().data for tensor in tensors),
    )
