"""Compares an exported model with `predict`, for any export target."""

from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from tailwise.common.errors import ModelError
from tailwise.data.decoding import decode
from tailwise.evaluation.softmax import softmax
from tailwise.inference.predictions import Prediction
from tailwise.storage.metadata import ModelMetadata

TOLERANCE = 1e-4
_NOVELTY_TOLERANCE = 0.02  # in standard deviations; relative for a larger novelty

type PredictFunction = Callable[[Sequence[np.ndarray]], Sequence[Prediction]]  # with logits


def verify_export(
    run_exported: Callable[[np.ndarray], dict[str, np.ndarray]],
    predict: PredictFunction,
    metadata: ModelMetadata,
) -> float:
    """Return the largest difference in probability, or raise `ModelError` above `TOLERANCE`.

    Args:
        run_exported: Maps uint8 ``(N, size, size, 3)`` to the outputs by name.
        predict: The reference, which receives the images before preprocessing.
        metadata: Of the exported model.
    """
    images = _generate_images(metadata)
    pixels = np.stack(
        [decode(image, metadata.resize_config, metadata.pixel_format) for image in images]
    )
    # Two batch sizes, neither of which the conversion has seen.
    first, rest = run_exported(pixels[:1]), run_exported(pixels[1:])
    actual = {name: np.concatenate([first[name], rest[name]]) for name in first}
    rows = predict(images)
    expected = softmax(np.array([row.logits for row in rows]), axis=1)
    difference = float(np.abs(actual["probabilities"] - expected).max())
    if not difference <= TOLERANCE:  # also rejects NaN
        raise ModelError(
            f"The exported model differs from predict by {difference:.1e}, more than "
            f"{TOLERANCE:g}, so it was not written. Train with another --backbone."
        )
    if "novelty" in actual and not np.allclose(
        actual["novelty"],
        np.array([row.novelty for row in rows]),
        rtol=_NOVELTY_TOLERANCE,
        atol=_NOVELTY_TOLERANCE,
    ):
        raise ModelError(
            "The exported model's novelty differs from predict's, so it was not written. Train "
            "with another --backbone."
        )
    return difference


def _generate_images(metadata: ModelMetadata) -> list[np.ndarray]:
    """Upsampled noise at several scales, which saturates the softmax less than white noise."""
    generator, side = np.random.default_rng(0), metadata.resize_config.size
    images = []
    for cell_count in (2, 3, 5, 8, 13, 21):
        noise = generator.integers(256, size=(cell_count, cell_count, 3), dtype=np.uint8)
        image = Image.fromarray(noise).resize((side * 3 // 2, side + cell_count))
        images.append(np.asarray(image))
    curve = metadata.pixel_format.intensity_curve
    if curve is None or metadata.pixel_format.accepts_eight_bit:
        return images
    return [np.interp(image, np.linspace(0, 255, len(curve)), curve) for image in images]
