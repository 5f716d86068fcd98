"""What a model needs besides its weights."""

from dataclasses import dataclass
from typing import Any, Literal

from tailwise.common.errors import ConfigError
from tailwise.config import NetworkSpec
from tailwise.data.pixel_format import DEFAULT_PIXEL_FORMAT, PixelFormat
from tailwise.data.resize import ResizeConfig
from tailwise.evaluation.calibration import Calibration


@dataclass(frozen=True, kw_only=True)
class ModelMetadata:
    """`tailwise.storage.schema` maps these fields to the keys of ``model.json``."""

    classes: tuple[str, ...]
    counts: tuple[int, ...]  # of the training images
    network: NetworkSpec
    calibration: Calibration
    assumes: Literal["uniform", "train"]  # the class prior of the calibrated logits
    pixel_format: PixelFormat = DEFAULT_PIXEL_FORMAT
    # A published recipe scores the test split with its duplicates of training images.
    scores_test_as_given: bool = False
    # Provenance. Prediction does not depend on these, so their contents have no schema.
    recipe: dict[str, Any]
    run: dict[str, Any]
    versions: dict[str, str]

    def __post_init__(self) -> None:
        if len(self.counts) != len(self.classes) or min(self.counts, default=0) < 1:
            raise ConfigError("each class needs a positive count.")
        if self.calibration.temperature <= 0:
            raise ConfigError("the temperature must be positive.")

    @property
    def resize_config(self) -> ResizeConfig:
        return self.network.resize_config
