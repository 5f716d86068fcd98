"""Thumbnails and features of a sample of the training images, to show the nearest ones."""

import base64
import io
import json
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
import safetensors.numpy
from PIL import Image

from tailwise.data.decoded_images import DecodedImages
from tailwise.data.duplicates.descriptors import compute_feature_statistics
from tailwise.data.duplicates.neighbours import normalize_rows
from tailwise.data.redaction import PathRedactor
from tailwise.data.splits import sample_classes_in_turn
from tailwise.storage.model_format import TRAINING_SAMPLES_FILE, create_damage_error

MAX_SAMPLE_COUNT = 2000
_MAX_THUMBNAIL_SIDE = 112
_QUANTIZATION_SCALE = 24  # int8 then spans five standard deviations either way
_BATCH_SIZE = 256


@dataclass(frozen=True)
class Neighbor:
    """A training image that resembles a query."""

    label: str
    path: str  # relative to DATA
    similarity: float  # the cosine of the standardised features
    data_uri: str


@dataclass(frozen=True, eq=False)
class TrainingSamples:
    """``K`` training images. Every field is a numeric array, as safetensors requires."""

    embeddings: np.ndarray  # int8 (K, D)
    feature_statistics: np.ndarray  # (2, D): mean and standard deviation
    thumbnails: np.ndarray  # uint8: JPEG files, concatenated
    thumbnail_offsets: np.ndarray  # (K + 1,)
    names: np.ndarray  # uint8: a JSON list of [label, path]

    @classmethod
    def build(
        cls, decoded: DecodedImages, rows: np.ndarray, features: np.ndarray, redactor: PathRedactor
    ) -> TrainingSamples:
        """Sample the images at ``rows`` ``(M,)`` of ``decoded``, with ``features`` ``(M, D)``.

        Beyond `MAX_SAMPLE_COUNT` images, the largest classes are subsampled first.
        """
        labels = decoded.images.labels[rows]
        selected = sample_classes_in_turn(labels, MAX_SAMPLE_COUNT)
        rows, features = rows[selected], features[selected].astype(np.float32)
        statistics = compute_feature_statistics(features, np.arange(len(rows)))
        standardized = (features - statistics[0]) / statistics[1]
        batches = np.split(rows, range(_BATCH_SIZE, len(rows), _BATCH_SIZE))
        files = [_encode_jpeg(pixels) for batch in decoded.batches(batches) for pixels in batch]
        images = decoded.images
        names = [
            (images.classes[images.labels[row]], redactor.redact_path(images.name(row)))
            for row in rows.tolist()
        ]
        return cls(
            np.rint(standardized * _QUANTIZATION_SCALE).clip(-127, 127).astype(np.int8),
            statistics,
            np.frombuffer(b"".join(files), np.uint8),
            np.cumsum([0, *map(len, files)]),
            np.frombuffer(json.dumps(names).encode(), np.uint8),
        )

    def find_neighbors(self, features: np.ndarray, count: int) -> list[list[Neighbor]]:
        """For each row of ``features`` ``(M, D)``, the ``count`` nearest samples, nearest first."""
        mean, std = self.feature_statistics
        references = normalize_rows(self.embeddings.astype(np.float32))
        neighbors = []
        for query in normalize_rows((features - mean) / std):
            similarities = references @ query
            nearest = np.argsort(-similarities, kind="stable")[:count].tolist()
            neighbors.append([self._create_neighbor(i, float(similarities[i])) for i in nearest])
        return neighbors

    def list_images(self) -> list[tuple[str, bytes]]:
        """Each sample's label and JPEG file."""
        pairs = enumerate(self._labels_and_paths)
        return [(label, self._get_thumbnail(index)) for index, (label, _) in pairs]

    def to_bytes(self) -> bytes:
        return safetensors.numpy.save({f.name: getattr(self, f.name) for f in fields(self)})

    @classmethod
    def from_bytes(cls, content: bytes) -> TrainingSamples:
        try:
            return cls(**safetensors.numpy.load(content))
        except (safetensors.SafetensorError, TypeError) as error:
            raise create_damage_error(TRAINING_SAMPLES_FILE, error) from None

    @cached_property
    def _labels_and_paths(self) -> list[list[str]]:
        return json.loads(self.names.tobytes())

    def _get_thumbnail(self, index: int) -> bytes:
        start, stop = self.thumbnail_offsets[index : index + 2]
        return self.thumbnails[start:stop].tobytes()

    def _create_neighbor(self, index: int, similarity: float) -> Neighbor:
        label, path = self._labels_and_paths[index]
        encoded = base64.b64encode(self._get_thumbnail(index)).decode()
        return Neighbor(label, path, similarity, f"data:image/jpeg;base64,{encoded}")


def _encode_jpeg(pixels: np.ndarray) -> bytes:
    image, file = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((_MAX_THUMBNAIL_SIDE, _MAX_THUMBNAIL_SIDE), Image.Resampling.BILINEAR)
    image.save(file, "jpeg", quality=85)
    return file.getvalue()
