"""`train --init`: training that goes on from a saved model, the *parent*.

A parent with a frozen backbone only supplies that backbone, and the head is fitted anew. Any other
parent has learnt from its training images, so none of them can be held out: the run keeps the
parent's calibration, and is scored on a test or validation split only.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from tailwise.common.cache import compute_digest
from tailwise.common.errors import ConfigError
from tailwise.common.files import compute_file_digest
from tailwise.config import ComponentConfig, Recipe
from tailwise.config.fine_tuning import MIN_SAMPLE_COUNT, NAME_SUFFIX
from tailwise.config.presets import PRESETS, build_pretrained_recipe
from tailwise.config.serialization import parse_config_value
from tailwise.data.dataset import DatasetSplits, ImageSet
from tailwise.data.decoded_images import DecodedImages
from tailwise.data.signatures import unpack_signatures
from tailwise.models.factory import create_network
from tailwise.models.network import Network
from tailwise.storage.model_format import WEIGHTS_FILE
from tailwise.workflows.classifier import Classifier
from tailwise.workflows.recipe_selection import describe_shape

_MIN_FRACTION = 0.05  # of the parent's samples
_MAX_EPOCHS_PER_CHANGE = 2
_MAX_REPEAT_COUNT = 50
# It peaks where the presets' last cycle starts.
_SCHEDULE = ComponentConfig("linear", {"start": 0.25, "warmup": 0.1})


@dataclass(frozen=True)
class Continuation:
    """What makes a `TrainingRun` go on from ``parent``. ``digest`` identifies it."""

    parent: Classifier
    digest: str

    @classmethod
    def load(cls, directory: str | Path, device: str) -> Continuation:
        if Path(directory).is_file():
            raise ConfigError(f"--init {directory} is a file. Name a model directory.")
        parent = Classifier.from_directory(Path(directory), device)
        return cls(parent, compute_digest(compute_file_digest(Path(directory) / WEIGHTS_FILE)))

    @cached_property
    def _parent_recipe(self) -> Recipe:
        recipe = parse_config_value(Recipe, self.parent.metadata.recipe, "the recipe of --init")
        network = self.parent.metadata.network
        if adapters := network.adapters:  # the default rank would change with the class count
            from tailwise.models.adapters import resolve_rank  # imports timm

            rank = resolve_rank(adapters, len(self.parent.classes))
            network = replace(network, adapters=replace(adapters, rank=rank))
        return replace(recipe, network=network)

    @property
    def is_frozen(self) -> bool:
        return self._parent_recipe.fixed_features

    @property
    def identity(self) -> dict[str, str]:
        """Of a frozen parent only the weights matter, and no label has influenced those."""
        return {"weights_file" if self.is_frozen else "init": self.digest}

    def adapt_dataset(self, dataset: DatasetSplits) -> DatasetSplits:
        """``dataset`` with the intensity scale that the parent has learnt."""
        pixel_format = self.parent.metadata.pixel_format
        splits = {name: one.with_pixel_format(pixel_format) for name, one in dataset.splits.items()}
        return replace(dataset, splits=splits)

    def build_recipe(self, decoded: DecodedImages) -> Recipe:
        """One short cycle of the parent's last main phase on the training split, ``decoded``."""
        recipe, images = self._parent_recipe, decoded.images
        if self.is_frozen and recipe.name in PRESETS:  # its settings follow the data's size
            preset = build_pretrained_recipe(recipe.name, describe_shape(images))
            return replace(preset, network=recipe.network)
        if self.is_frozen:
            return recipe
        phase = next(phase for phase in recipe.phases if phase.until == 1)
        new_classes = np.flatnonzero(self._map_classes(images) < 0).tolist()
        augment, mix = phase.augment, phase.mix
        if augment and augment.name == "distort" and new_classes:
            augment = augment.with_options(flip_vertical=False, transpose=False)
        start = None
        if new_classes:
            options = {"images": 16 * len(images.classes), "classes": new_classes}
            start = ComponentConfig("class-means", options)
        phase = replace(
            phase, start=start, augment=_without_exemptions(augment), mix=_without_exemptions(mix),
            hold_out=False, schedule=_SCHEDULE,
        )  # fmt: skip
        if phase.objective and phase.objective.name == "distill":  # there is no teacher now
            phase = replace(phase, objective=None)
        if recipe.name.endswith(NAME_SUFFIX):  # the head is refitted already, at a higher cost
            recipe = replace(recipe, finish=None)
        later_stages = (stage for stage in recipe.phases if stage.until > 1)
        recipe = replace(recipe, phases=(phase, *later_stages), calibrate=False)
        return recipe.with_sample_count(self._count_samples(decoded), len(images))

    def _count_samples(self, decoded: DecodedImages) -> int:
        """At least twice the changed images times the parent's epochs, clipped to 1 to 2."""
        recipe, image_count = self._parent_recipe, sum(self.parent.metadata.counts)
        parent_count = recipe.count_samples(image_count)
        epochs = min(_MAX_EPOCHS_PER_CHANGE, max(1, parent_count / image_count))
        return max(
            MIN_SAMPLE_COUNT,
            recipe.batch_size * 20,
            round(_MIN_FRACTION * parent_count),
            round(2 * epochs * self._find_changed(decoded).sum()),
        )

    def create_network(self, recipe: Recipe, images: ImageSet) -> Network:
        """The parent's network, with a head row for each class of ``images``."""
        if replace(recipe.network, mirror=False, nudge=False) != replace(
            self._parent_recipe.network, mirror=False, nudge=False
        ):
            raise ConfigError("--init keeps the model's network, so --set cannot change that.")
        network = create_network(recipe.network, len(images.classes), load_pretrained=False)
        network.backbone.load_state_dict(self.parent.network.backbone.state_dict())
        parent_rows = torch.from_numpy(self._map_classes(images))
        for name, tensor in network.head.state_dict().items():
            inherited = self.parent.network.head.state_dict()[name].cpu()
            tensor.copy_(inherited.mean(dim=0).expand_as(tensor))
            tensor[parent_rows >= 0] = inherited[parent_rows[parent_rows >= 0]]
        return network

    def compute_repeat_counts(self, decoded: DecodedImages) -> torch.Tensor:
        """``(N,)`` multiplicities with which new and relabelled images make up half of the data."""
        is_changed = self._find_changed(decoded)
        ratio = int((~is_changed).sum()) // max(1, int(is_changed.sum()))
        return torch.from_numpy(np.where(is_changed, np.clip(ratio, 1, _MAX_REPEAT_COUNT), 1))

    def _map_classes(self, images: ImageSet) -> np.ndarray:
        """The parent's index of each class of ``images``, or -1."""
        return images.match_classes(self.parent.classes)

    def _find_changed(self, decoded: DecodedImages) -> np.ndarray:
        """A mask ``(N,)`` of the images that the parent lacked, or had under another label."""
        index = self.parent.training_index
        labels = self._map_classes(decoded.images)[decoded.images.labels]
        if index is None:
            return labels < 0
        digests = unpack_signatures(decoded.signatures)["digest"]
        parent_digests = unpack_signatures(index.duplicates.signatures)["digest"]
        if index.labels is None:
            return (labels < 0) | ~np.isin(digests, parent_digests)
        known = set(zip(parent_digests.tolist(), index.labels.tolist(), strict=True))
        pairs = zip(digests.tolist(), labels.tolist(), strict=True)
        return np.array([pair not in known for pair in pairs])


def _without_exemptions(component: ComponentConfig | None) -> ComponentConfig | None:
    """They hold the parent's class indices, and are found again."""
    return component and replace(
        component, options={k: v for k, v in component.options.items() if k != "exempt_classes"}
    )
