"""`evaluate --against`: scores a second model on the images that are new to both."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tailwise.common.errors import ConfigError, DataError
from tailwise.data.dataset import ImageSet, match_class_names
from tailwise.data.split_names import parse_split_name
from tailwise.data.splits import compute_group_ids
from tailwise.evaluation.paired import PairedComparison, compare_predictions
from tailwise.evaluation.scoring import Evaluation
from tailwise.inference.evaluator import NothingToScoreError

if TYPE_CHECKING:
    from tailwise.inference.predictor import Predictor

_NO_NEW_IMAGES = (
    "--against (against= in Python) needs images that are new to both models, and each image here "
    "duplicates a training image of one of them or shares its group. Evaluate on other images."
)


def check_comparable(model: Predictor, other: object, split: str | None) -> None:
    """Raise `ConfigError` unless ``model`` can be evaluated against ``other`` on ``split``."""
    if not hasattr(other, "metadata"):
        raise ConfigError(f"against must be a model, not {other!r}. Open it with tailwise.load.")
    if split and parse_split_name(split) == "train":
        raise ConfigError(
            "--against (against= in Python) compares models on new images, so it cannot be "
            "combined with --split train. Omit --split."
        )
    if (match_class_names(model.classes, other.metadata.classes) < 0).all():
        raise ConfigError(
            "The model of --against (against= in Python) has no class in common with the "
            "evaluated model. Name a model of the same task."
        )


def compare_models(
    evaluation: Evaluation, other: Predictor, images: ImageSet, **options: Any
) -> PairedComparison:
    """Score ``other`` on the images of ``evaluation`` that neither model saw in training.

    An image of a class that ``other`` lacks counts as its mistake.

    Args:
        evaluation: Of the first model.
        other: The second model.
        images: The evaluated split, with the groups that ``other`` selects.
        **options: Passed to ``other.evaluate``.
    """
    scored = evaluation.scored
    new = scored if scored.is_new is None else scored.take(np.flatnonzero(scored.is_new))
    if not len(new.images):
        raise DataError(_NO_NEW_IMAGES)
    images = images.take(np.isin(images.rows, new.images.rows))
    # Only the predictions are used, so a class that `other` lacks may take any label.
    labels = images.match_classes(other.classes)[images.labels].clip(min=0)
    try:
        # A validation split excludes the images seen in training, whatever the recipe.
        other_evaluation = other.evaluate(
            {"val": replace(images, labels=labels, classes=other.classes)}, **options
        )
    except NothingToScoreError:
        raise DataError(_NO_NEW_IMAGES) from None
    except (ConfigError, DataError) as error:
        raise type(error)(f"For the model of --against (against= in Python): {error}") from None
    _, indices, other_indices = np.intersect1d(
        new.images.rows, other_evaluation.scored.images.rows, return_indices=True
    )
    first, second = new.take(indices), other_evaluation.scored.take(other_indices)
    labels, classes = first.images.labels, first.images.classes
    other_labels = match_class_names(classes, other.classes)
    comparison = compare_predictions(
        labels,
        first.predicted == labels,
        second.predicted == other_labels[labels],
        classes,
        compute_group_ids(first.group_ids, second.group_ids.astype(str)),
    )
    seen_count = None
    if evaluation.seen_in_training is not None and other_evaluation.seen_in_training is not None:
        seen_count = evaluation.seen_in_training + other_evaluation.seen_in_training
        seen_count += len(scored.images) - len(new.images)
    missing_labels = np.flatnonzero((other_labels < 0) & (first.images.counts > 0))
    return replace(
        comparison,
        seen_in_training=seen_count,
        missing_classes=[classes[label] for label in missing_labels],
    )
