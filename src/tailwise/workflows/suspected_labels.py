"""The labelling page for the labels that a training run suspects."""

import numpy as np

from tailwise.data.redaction import PathRedactor
from tailwise.evaluation.diagnostics import MAX_SUSPECTED_LABELS, find_suspected_labels
from tailwise.evaluation.scoring import ScoredImages
from tailwise.inference.predictor import Predictor
from tailwise.report.labelling import (
    NEIGHBOR_COUNT,
    THUMBNAIL_SIDE,
    LabellingItem,
    LabellingSection,
    render_labelling_page,
)
from tailwise.report.thumbnails import encode_thumbnail
from tailwise.storage.model_format import SUSPECTED_LABELS_FILE
from tailwise.storage.training_samples import Neighbor

_DESCRIPTION = (
    "A model that had not seen these images put them firmly in another class. Such an image may "
    "only be hard: judge the image itself, since accepting a wrong suggestion inflates the score."
)


def build_suspected_label_records(
    model: Predictor, held_out: ScoredImages, redactor: PathRedactor
) -> dict[str, bytes]:
    """The page by its file name, or nothing if no label among ``held_out`` is suspected."""
    images, samples, items = held_out.images, model.training_samples, []
    indices = find_suspected_labels(held_out)[:MAX_SUSPECTED_LABELS].tolist()
    if not indices:
        return {}
    predictions = model.predict(images.take(np.array(indices)), features=True, precision="auto")
    for index, prediction in zip(indices, predictions, strict=True):
        path, label = redactor.redact_path(images.name(index)), images.classes[images.labels[index]]
        neighbors: list[Neighbor] = []
        if samples and prediction.features is not None:
            neighbors = samples.find_neighbors(prediction.features[None], NEIGHBOR_COUNT + 1)[0]
        items.append(
            LabellingItem(
                path=path,
                data_uri=encode_thumbnail(images, index, THUMBNAIL_SIDE),
                suggestions={
                    images.classes[held_out.predicted[index]]: float(held_out.confidence[index]),
                    label: float(held_out.label_probability[index]),
                },
                current_label=label,
                neighbors=[item for item in neighbors if item.path != path][:NEIGHBOR_COUNT],
            )
        )
    section = LabellingSection(title="Suspected labels", description=_DESCRIPTION, items=items)
    return {
        SUSPECTED_LABELS_FILE: render_labelling_page([section], model.classes, "corrections.csv")
    }
