"""`tailwise.explain`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from scipy.special import softmax

from tailwise.common.errors import DataError, ModelError
from tailwise.common.outputs import OutputFile, check_suffix
from tailwise.common.progress import SILENT, Progress
from tailwise.data.dataset import ImageCollection
from tailwise.data.readers.options import ReadOptions
from tailwise.data.readers.unlabelled import read_unlabelled
from tailwise.data.resize import ResizeConfig
from tailwise.evaluation.priors import Prior
from tailwise.inference.predictions import Prediction
from tailwise.inference.predictor import Predictor
from tailwise.report.explanations import Explanation, Explanations
from tailwise.report.thumbnails import encode_pillow_image, load_thumbnail
from tailwise.training.device import create_device_context
from tailwise.training.heat_maps import compute_heat_map
from tailwise.workflows.class_option import find_class_index
from tailwise.workflows.classifier import Classifier
from tailwise.workflows.model_loading import load

MAX_IMAGE_COUNT = 500
_NEIGHBOR_COUNT = 6
_TOP_COUNT = 3
_THUMBNAIL_SIDE = 384  # at least `MAX_LETTERBOX`, so that it is padded as the original is


def explain(
    model: Predictor | str | Path,
    images: Any,
    *,
    out: str | Path | None = None,
    overwrite: bool = False,
    class_name: str | None = None,
    prior: Prior = None,
    progress: Progress = SILENT,
    **read_options: Any,
) -> Explanations:
    """Give each image's prediction, its heat map and its nearest training images.

    Args:
        model: A `Classifier`, or a model directory.
        images: As for ``predict``; at most `MAX_IMAGE_COUNT`.
        out: Also write the HTML page to this file.
        overwrite: Replace a file that is not an unedited explanation page.
        class_name: Show the evidence for this class, and not for each predicted one.
        prior: As for ``predict``.
        progress: Receives notes and progress.
        **read_options: Fields of `ReadOptions`, such as ``root`` and ``exclude``.
    """
    output = None if out is None else OutputFile(Path(out), "explanation page", overwrite)
    if output:
        check_suffix("--out", output.path, "an HTML", "explanation.html")
        output.check()
    classifier = model if isinstance(model, Predictor) else load(model)
    if not isinstance(classifier, Classifier):
        raise ModelError(
            "explain needs gradients, which an ONNX file does not give. Pass the model directory."
        )
    label = None if class_name is None else find_class_index(class_name, classifier.classes)
    inputs = read_unlabelled(images, ReadOptions(**read_options))
    if len(inputs) > MAX_IMAGE_COUNT:
        raise DataError(
            f"explain takes at most {MAX_IMAGE_COUNT} images, and got {len(inputs):,}. "
            "Name the files of interest, or omit some with --exclude."
        )
    inputs = inputs.with_pixel_format(classifier.metadata.pixel_format)
    predictions = classifier.predict(
        inputs, prior=prior, top=_TOP_COUNT, logits=True, features=True, progress=progress
    )
    explanations = Explanations()
    with progress.task("Explaining", len(inputs)) as advance:
        for index, prediction in enumerate(predictions):
            explanations.append(_explain_image(classifier, inputs, index, prediction, label))
            advance(1)
    if output:
        output.write(explanations.to_html().encode())
    return explanations


def _explain_image(
    model: Classifier,
    images: ImageCollection,
    index: int,
    prediction: Prediction,
    label: int | None,
) -> Explanation:
    logits, features = prediction.logits, prediction.features
    resize_config = model.metadata.resize_config
    if logits is None or features is None:
        return Explanation(prediction=prediction)
    label = model.classes.index(str(prediction.label)) if label is None else label
    # The gradient of the class's log-odds with respect to the logits.
    class_weights = -softmax(np.where(np.arange(len(logits)) == label, -np.inf, logits))
    class_weights[label] = 1
    device_context = create_device_context(model.device, "fp32", alone=True)
    pixels = images.pixels(index, resize_config)
    heat_map = compute_heat_map(model.network, pixels, class_weights, device_context)
    thumbnail, samples = load_thumbnail(images, index, _THUMBNAIL_SIDE), model.training_samples
    return Explanation(
        prediction=replace(prediction, logits=None, features=None),
        explained_class=model.classes[label],
        explained_probability=float(softmax(logits)[label]),
        heat_map=_map_to_image(heat_map, thumbnail.size, resize_config),
        neighbors=samples.find_neighbors(features[None], _NEIGHBOR_COUNT)[0] if samples else [],
        data_uri=encode_pillow_image(thumbnail),
    )


def _map_to_image(
    heat_map: np.ndarray, size: tuple[int, int], resize_config: ResizeConfig
) -> np.ndarray:
    """Undo the resizing, padding and crop, for an image of ``size``. Cropped pixels get 0."""
    left, top, right, bottom = map(round, resize_config.compute_box(*size))
    box_size = max(1, right - left), max(1, bottom - top)
    canvas = Image.new("F", size)
    unpadded = Image.fromarray(heat_map).crop(resize_config.compute_input_box(*size))
    canvas.paste(unpadded.resize(box_size, Image.Resampling.BILINEAR), (left, top))
    return np.array(canvas)
