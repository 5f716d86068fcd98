"""A saved model as the source of a student's targets."""

import json
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tailwise.common.cache import compute_digest
from tailwise.common.errors import DataError, suggest_name
from tailwise.common.progress import SILENT, Progress
from tailwise.config.presets import DataShape, build_pretrained_recipe
from tailwise.data.dataset import ImageCollection, match_class_names
from tailwise.data.decoded_images import decode_dataset
from tailwise.data.resize import ResizeConfig
from tailwise.evaluation.calibration import Calibration, compute_log_prior, fit_calibration
from tailwise.inference.predictor import Predictor
from tailwise.models.backbone import IdentityBackbone
from tailwise.models.network import Network
from tailwise.storage.schema import encode_metadata
from tailwise.workflows.fitting.context import TrainingContext
from tailwise.workflows.fitting.linear_probe import fit_linear_probe

_CHUNK_SIZE = 1024


@dataclass(frozen=True)
class Teacher:
    """Runs ``model`` for a student with ``classes``, all of which it must have."""

    model: Predictor
    classes: tuple[str, ...]
    precision: str

    def __post_init__(self) -> None:
        if (self._columns < 0).any():
            name = self.classes[self._columns.argmin()]
            raise DataError(
                f"The data has the class {name!r}, which the teacher lacks."
                f"{suggest_name(name, self.model.classes)} Omit its images with --exclude, or "
                "train the teacher on this data."
            )

    @property
    def _columns(self) -> np.ndarray:
        return match_class_names(self.classes, self.model.classes)

    @property
    def is_frozen(self) -> bool:
        """Whether only the head was trained, so that the features depend on no label."""
        metadata = self.model.metadata
        phases = metadata.recipe.get("phases", ())
        return (
            len(phases) > 0
            and all(phase.get("train") == "head" for phase in phases)
            and not metadata.run.get("init")
        )

    @property
    def augment_options(self) -> dict[str, Any]:
        """Those of the last phase of its recipe."""
        phases = self.model.metadata.recipe.get("phases") or [{}]
        return phases[-1].get("augment") or {}

    @property
    def digest(self) -> str:
        """Of the metadata, which names the teacher's data, recipe, seed and calibration."""
        return compute_digest(json.dumps(encode_metadata(self.model.metadata), sort_keys=True))

    def compute_outputs(
        self, images: ImageCollection, resize_config: ResizeConfig, title: str, progress: Progress
    ) -> tuple[Tensor, Tensor]:
        """Return float16 logits ``(N, C)``, calibrated for a uniform prior, and features.

        The features are ``(N, D)`` if the teacher `is_frozen`, and else ``(N, 0)``.
        """
        backend = self.model.create_backend(self.precision, for_evaluation=True)
        postprocessor = self.model.create_postprocessor("uniform")
        limit, columns = torch.finfo(torch.float16).max, self._columns
        logit_blocks, feature_blocks = [], []
        with progress.task(title, len(images)) as advance:
            for rows in torch.arange(len(images)).split(_CHUNK_SIZE):
                decoded, problems = decode_dataset(
                    images.take(rows.numpy()),
                    resize_config,
                    with_signatures=False,
                )
                if problems:
                    raise DataError(
                        f"The teacher cannot read {problems[0].path}: it {problems[0].problem}. "
                        "Omit it with --exclude."
                    )
                logits, features = backend.compute_outputs(
                    decoded, np.arange(len(rows)), advance=advance
                )
                logit_blocks.append(torch.tensor(postprocessor.adjust_logits(logits)[:, columns]))
                kept = features if self.is_frozen else features[:, :0]
                feature_blocks.append(torch.tensor(kept).clamp(-limit, limit).half())
        return torch.cat(logit_blocks).half(), torch.cat(feature_blocks)


def refit_head(
    context: TrainingContext, features: Tensor, group_ids: np.ndarray, rows: np.ndarray
) -> Tensor:
    """Return the calibrated float16 logits ``(N, C)`` of a head that saw only some labels.

    Args:
        context: The student's run.
        features: ``(N, D)`` from a frozen teacher, starting with the training split.
        group_ids: Of the training split, for the head's own cross-validation.
        rows: The training images that the head is fitted and calibrated on.
    """
    train, class_count = context.splits["train"], len(context.images.classes)
    train = replace(train, resident=None).take(rows)
    head = nn.utils.skip_init(nn.Linear, features.shape[1], class_count)
    context.device_context.prepare_module(head)
    # The recipe's head settings do not depend on the side of the images.
    shape = DataShape(image_count=len(rows), class_count=class_count, median_side=0)
    head_context = replace(
        context,
        network=Network(IdentityBackbone(), head, torch.zeros(1), torch.ones(1)),
        recipe=build_pretrained_recipe("fast", shape),
        splits={"train": train},
        run_directory=replace(context.run_directory, directory=None),
        progress=SILENT,
        log=lambda row: None,
    )
    fit = fit_linear_probe(head_context, group_ids[rows], features[rows].numpy())
    calibration, log_prior = Calibration(), compute_log_prior(train.images.counts)
    if fit.held_out:
        output = fit.held_out[1]
        calibration = fit_calibration(output.logits, train.images.labels[output.indices], log_prior)
    with torch.no_grad():
        logits = torch.cat([head.cpu()(block.float()) for block in features.split(_CHUNK_SIZE)])
    return torch.tensor(calibration.apply(logits.numpy(), log_prior)).half()
