"""The decoded splits of a training run."""

import json
from dataclasses import dataclass, replace

from tailwise.common.cache import compute_digest
from tailwise.common.progress import Progress
from tailwise.data.audit import audit_splits, summarize_problems
from tailwise.data.dataset import DatasetSplits, Problem
from tailwise.data.decoded_images import DecodedImages
from tailwise.data.fingerprint import describe_data
from tailwise.data.resize import ResizeConfig
from tailwise.storage.training_index import TrainingIndex
from tailwise.workflows.data_loading import check_no_empty_class, decode_splits


@dataclass(frozen=True)
class TrainingData:
    splits: dict[str, DecodedImages]  # the non-empty ones, labelled with the training classes
    splits_as_listed: dict[str, DecodedImages]  # with their own spelling of the classes
    problems: list[Problem]  # of listing and decoding

    @classmethod
    def decode(
        cls, dataset: DatasetSplits, resize_config: ResizeConfig, progress: Progress
    ) -> TrainingData:
        """Decode every image for a network with ``resize_config``, and announce the problems."""
        if resize_config.crop:  # augmentation crops by itself, so it needs the margin
            resize_config = ResizeConfig(round(resize_config.size / resize_config.crop), 1.0)
        test = dataset.splits.get("test")
        if test is not None and test.source.decode_cache is None:  # it is audited, and then scored
            dataset = replace(dataset, splits={**dataset.splits, "test": test.with_decode_cache()})
        splits, problems = decode_splits(dataset, resize_config, ("train", "val"), progress)
        _announce_problems(problems, progress)
        training_images = splits["train"].images
        check_no_empty_class(training_images, "no readable image", problems)
        relabelled_splits = {
            name: replace(decoded, images=decoded.images.with_classes(training_images.classes))
            for name, decoded in splits.items()
            if len(decoded)
        }
        return cls(relabelled_splits, splits, problems)

    @property
    def test_fingerprint(self) -> str | None:
        test = self.splits.get("test")
        return compute_digest(json.dumps(describe_data(test))) if test else None

    def audit(self, index: TrainingIndex, progress: Progress) -> list[Problem]:
        """Announce duplicates and leaks, and return them after the earlier problems."""
        problems = audit_splits(self.splits_as_listed, index.duplicates)
        _announce_problems(problems, progress)
        return self.problems + problems

    def select_fitting_splits(self, index: TrainingIndex) -> dict[str, DecodedImages]:
        """Without the validation images seen in training, which would spoil the calibration."""
        splits = dict(self.splits)
        if val := splits.pop("val", None):
            is_new = ~index.find_seen(val.images, val.signatures)
            if is_new.any():
                splits["val"] = val if is_new.all() else val.take(is_new)
        return splits


def _announce_problems(problems: list[Problem], progress: Progress) -> None:
    for paragraph in summarize_problems(problems):
        progress.note(paragraph)
