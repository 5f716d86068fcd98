"""`tailwise.distill`."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from tailwise.common.errors import ConfigError, DataError
from tailwise.common.progress import SILENT, Progress
from tailwise.config import Recipe
from tailwise.config.exemptions import apply_exemptions, describe_restrictions, get_operation_limits
from tailwise.config.student import DistillConfig, build_student_recipe
from tailwise.config.train_config import TrainConfig
from tailwise.data.audit import summarize_problems
from tailwise.data.dataset import DatasetSplits, ImageCollection, ImageSet
from tailwise.data.decoded_images import DecodedImages, decode_dataset
from tailwise.data.duplicates import DuplicateIndex
from tailwise.data.readers.options import ReadOptions
from tailwise.data.readers.unlabelled import read_unlabelled
from tailwise.data.resize import ResizeConfig
from tailwise.data.splits import sample_by_class
from tailwise.inference.predictor import Predictor
from tailwise.workflows.augmentation.check import find_exempt_classes
from tailwise.workflows.classifier import Classifier
from tailwise.workflows.data_loading import apply_imbalance, check_trainable
from tailwise.workflows.distillation.teacher import Teacher
from tailwise.workflows.distillation.transfer_set import Distillation
from tailwise.workflows.model_loading import load
from tailwise.workflows.recipe_selection import describe_shape, select_recipe
from tailwise.workflows.train import open_run

MAX_TEACHER_LOGITS = 250_000_000
_AUGMENTATION_SAMPLE_SIZE = 128  # per class; the augmentation check reads fewer than this


def distill(
    model: str | Path | Predictor, data: Any, *, progress: Progress = SILENT, **options: Any
) -> Classifier:
    """Train a small network to imitate ``model``, then calibrate and score it as `train` does.

    Args:
        model: The teacher: a model directory, an exported ``.onnx`` file or a loaded model.
        data: Labelled images of the teacher's classes, usually those that it trained on, in any
            form that `tailwise.train` takes.
        progress: Receives notes and progress.
        **options: Fields of `DistillConfig`. ``unlabelled`` is further images, in any form that
            `predict` takes. ``backbone``, ``image_size``, ``epochs`` and the other options of
            `train` apply to the student. Without ``out``, nothing is written.
    """
    config = DistillConfig(**options)
    if not isinstance(model, Predictor):
        if config.out is not None and Path(config.out).resolve() == Path(model).resolve():
            raise ConfigError(f"--out {config.out} is the teacher. Name another directory.")
        model = load(model, device="auto" if Path(model).is_file() else config.device)
    with open_run(data, config, progress) as run:
        dataset = apply_imbalance(run.dataset, config.imbalance)
        images = check_trainable(dataset)
        precision = config.precision if isinstance(model, Classifier) else "auto"
        teacher = Teacher(model, images.classes, precision)
        pool = None if config.unlabelled is None else _list_unlabelled(config, images)
        image_count = len(images) + len(pool or ())
        if image_count * len(images.classes) > MAX_TEACHER_LOGITS:
            raise DataError(
                f"{image_count:,} images in {len(images.classes):,} classes need more than "
                f"{MAX_TEACHER_LOGITS:,} teacher logits, which is the limit. Pass fewer images."
            )
        run_config = _configure_student(config, teacher, images, image_count, progress)
        resize_config = select_recipe(run_config, images).network.resize_config
        unlabelled = _decode_unlabelled(pool, dataset, resize_config, progress) if pool else None
        distillation = Distillation(teacher, unlabelled)
        return replace(run, config=run_config, distillation=distillation).execute()


def _list_unlabelled(config: DistillConfig, train: ImageSet) -> ImageCollection:
    images = read_unlabelled(config.unlabelled, ReadOptions(exclude=config.exclude))
    return images.with_pixel_format(train.source.pixel_format)


def _configure_student(
    config: DistillConfig, teacher: Teacher, images: ImageSet, image_count: int, progress: Progress
) -> TrainConfig:
    """The options of the student's run, without the augmentation that would confuse classes."""
    options = {field.name: getattr(config, field.name) for field in fields(TrainConfig)}

    def configure(recipe: Recipe) -> TrainConfig:
        return TrainConfig(**{**options, "recipe": recipe})

    preset = build_student_recipe(
        config,
        replace(describe_shape(images), image_count=image_count),
        teacher.model.metadata.network,
        teacher.augment_options,
    )
    unrestricted = select_recipe(configure(preset), images)
    if unrestricted.network.crop or any(p.mix or p.perturb for p in unrestricted.phases):
        raise ConfigError(
            "distill cannot --set crop, mix or perturb: the teacher's logits describe whole images."
        )
    sample = images.take(sample_by_class(images.labels, _AUGMENTATION_SAMPLE_SIZE))
    decoded, _ = decode_dataset(sample, unrestricted.network.resize_config, with_signatures=False)
    exemptions = find_exempt_classes(decoded, get_operation_limits(preset))
    restricted = configure(apply_exemptions(preset, exemptions))
    if note := describe_restrictions(
        unrestricted, select_recipe(restricted, images), images.classes
    ):
        progress.note(note)
    return restricted


def _decode_unlabelled(
    pool: ImageCollection, dataset: DatasetSplits, resize_config: ResizeConfig, progress: Progress
) -> DecodedImages[ImageCollection]:
    """The readable images of ``pool`` that duplicate none of ``dataset``.

    A copy of a held-out, validation or test image would train the student on what scores it.
    """
    decoded, problems = decode_dataset(
        pool, resize_config, title="Reading unlabelled images", progress=progress
    )
    if not len(decoded):
        raise DataError(
            f"--unlabelled holds no readable image: {problems[0].path} {problems[0].problem}."
        )
    for paragraph in summarize_problems(problems):
        progress.note(paragraph)
    signatures = [
        decode_dataset(images, resize_config, keep=False)[0].signatures
        for images in dataset.splits.values()
    ]
    is_new = DuplicateIndex.build(np.concatenate(signatures)).find_matches(decoded.signatures) < 0
    if not is_new.all():
        progress.note(
            f"{np.count_nonzero(~is_new):,} of {len(decoded):,} unlabelled images duplicate "
            "labelled ones, and are left out."
        )
    return decoded.take(is_new)
