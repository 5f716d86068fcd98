"""What a student trains on: the training split, views of its rare classes, and unlabelled images.

The hold-out phase must have the same objective as the last one, or its calibration would not suit
the final student. It reads no target of a held-out image or of a duplicate of one. A linear head's
logits for other images still carry the held-out labels, so a frozen teacher's head is refitted.
Another teacher's logits for unlabelled images could too, so those images wait for the last phase.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from tailwise.common.cache import compute_digest
from tailwise.data.dataset import ImageCollection, ImageSet
from tailwise.data.decoded_images import DecodedImages, decode_dataset
from tailwise.data.resize import ResizeConfig
from tailwise.storage.training_index import TrainingIndex
from tailwise.training.inputs import Inputs
from tailwise.workflows.distillation.teacher import Teacher, refit_head
from tailwise.workflows.distillation.views import create_views
from tailwise.workflows.fitting.context import TrainingContext


@dataclass(frozen=True)
class Distillation:
    """The additions that make a `TrainingRun` distil ``teacher``.

    Attributes:
        teacher: The model to imitate.
        unlabelled: At the student's size, without duplicates of the labelled splits.
    """

    teacher: Teacher
    unlabelled: DecodedImages[ImageCollection] | None

    @property
    def identity(self) -> dict[str, Any]:
        """What the student depends on, besides its own data and recipe."""
        digests = self.unlabelled.digests if self.unlabelled else np.zeros(0, "S16")
        return {
            "teacher": self.teacher.digest,
            "unlabelled": {"images": len(digests), "pixels": compute_digest(digests.tobytes())},
        }

    def extend_index(self, index: TrainingIndex) -> TrainingIndex:
        """Add the unlabelled images and the teacher's, so that they are never scored as new."""
        blocks = [self.unlabelled.signatures] if self.unlabelled else []
        return index.with_indirect(self.teacher.model.training_index, *blocks)

    def extend_inputs(
        self,
        context: TrainingContext,
        inputs: Inputs,
        held_out: np.ndarray,
        group_ids: np.ndarray,
    ) -> tuple[Inputs, np.ndarray]:
        """Append views and unlabelled images to ``inputs``, and attach the teacher's logits.

        Args:
            context: The student's run.
            inputs: The training split.
            held_out: The rows of ``inputs`` that hold-out phases exclude.
            group_ids: ``(N,)`` of the training split.

        Returns:
            The inputs, and the rows that hold-out phases exclude.
        """
        train, kept = context.splits["train"], np.setdiff1d(np.arange(len(inputs)), held_out)
        metadata = self.teacher.model.metadata
        pixel_format, resize_config = metadata.pixel_format, metadata.resize_config
        collections: dict[str, tuple[ImageCollection, ResizeConfig]] = {
            "training images": (train.images.with_pixel_format(pixel_format), resize_config)
        }
        size = max(train.resize_config.size, resize_config.size)
        if views := create_views(context, kept, size):
            collections["views of rare classes"] = views, replace(resize_config, letterbox=None)
            decoded, _ = decode_dataset(
                views, ResizeConfig(train.resize_config.size), with_signatures=False
            )
            inputs = inputs.append(Inputs.from_images(decoded, context.device_context))
        if self.unlabelled:
            images = self.unlabelled.images.with_pixel_format(pixel_format)
            collections["unlabelled images"] = images, resize_config
        outputs = [
            self.teacher.compute_outputs(*collection, f"Teacher: {name}", context.progress)
            for name, collection in collections.items()
        ]
        logits, features = (torch.cat(blocks) for blocks in zip(*outputs, strict=True))

        hold_out_logits = logits
        if self._has_teacher_seen(replace(train, resident=None).take(held_out)):
            if self.teacher.is_frozen:
                hold_out_logits = refit_head(context, features, group_ids, kept)
            else:
                held_out = np.r_[held_out, len(inputs) : len(logits)]
                context.progress.note(
                    "The teacher has trained on the held-out images, so the student's held-out "
                    "score may be a little high. Take the final score from --val or a test split."
                )
        if self.unlabelled:
            # Samplers and losses read these labels in hold-out phases too.
            labels = hold_out_logits[len(inputs) :].argmax(dim=1).numpy()
            images = self.unlabelled.images
            labelled = ImageSet(images.source, images.rows, labels, train.images.classes)
            pixels: Any = replace(self.unlabelled, images=labelled)
            inputs = inputs.append(Inputs.from_images(pixels, context.device_context))
        inputs = replace(inputs, teacher_logits=logits, hold_out_teacher_logits=hold_out_logits)
        return inputs, held_out

    def _has_teacher_seen(self, decoded: DecodedImages) -> bool:
        """A teacher without a training index may have seen any image."""
        index = self.teacher.model.training_index
        return len(decoded) > 0 and (
            index is None or bool(index.find_seen(decoded.images, decoded.signatures).any())
        )
