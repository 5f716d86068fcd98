"""A trained model with its PyTorch network: a `Predictor` that can be saved and exported."""

import json
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tailwise.common.errors import ConfigError
from tailwise.common.outputs import OutputFile
from tailwise.common.progress import SILENT, Progress
from tailwise.data.dataset import ImageSet
from tailwise.data.readers.raw_images import build_source
from tailwise.data.readers.sources import read_data
from tailwise.evaluation.conformal import HeldOutScores
from tailwise.evaluation.novelty import NoveltyDetector
from tailwise.evaluation.operating_point import MinRecall
from tailwise.evaluation.priors import Prior, is_auto_prior
from tailwise.exporters.int8 import Int8Quantizer
from tailwise.exporters.onnx import export_onnx
from tailwise.inference.predictor import Predictor
from tailwise.models.factory import get_network_arrays, restore_network
from tailwise.models.network import Network
from tailwise.storage.metadata import ModelMetadata
from tailwise.storage.model_format import (
    METADATA_FILE,
    METRICS_FILE,
    TRAINING_INDEX_FILE,
    TRAINING_SAMPLES_FILE,
    WEIGHTS_FILE,
    SavedModel,
    check_model_destination,
    create_damage_error,
    read_model,
    write_model,
)
from tailwise.training.device import create_device_context
from tailwise.training.torch_backend import TorchBackend

if TYPE_CHECKING:
    from tailwise.storage.training_index import TrainingIndex
    from tailwise.storage.training_samples import TrainingSamples


class Classifier(Predictor):
    """What `tailwise.train` returns, and what `tailwise.load` returns for a model directory.

    Args:
        metadata: The classes, preprocessing and calibration.
        network: The trained network.
        held_out: The conformity scores that prediction sets need.
        records: The contents of the model directory's other files, by file name.
        device: Where to run the network.
        novelty_detector: Without it, ``novelty`` and ``unknown`` are None.
    """

    def __init__(
        self,
        metadata: ModelMetadata,
        network: Network,
        held_out: HeldOutScores | None = None,
        records: dict[str, bytes] | None = None,
        device: str = "auto",
        novelty_detector: NoveltyDetector | None = None,
    ) -> None:
        super().__init__(metadata, held_out, novelty_detector)
        self.network, self.records, self.device = network, records or {}, device

    @classmethod
    def from_directory(cls, directory: Path, device: str = "auto") -> Classifier:
        saved = read_model(directory)
        metadata = saved.metadata
        try:
            network = restore_network(metadata.network, len(metadata.classes), saved.network_arrays)
        except ValueError, ConfigError:
            reason = f"it does not describe {WEIGHTS_FILE}"
            raise create_damage_error(directory / METADATA_FILE, reason) from None
        return cls(metadata, network, saved.held_out, saved.records, device, saved.novelty_detector)

    @property
    def training(self) -> dict[str, Any]:
        """The contents of ``metrics.json``: ``split``, ``metrics`` and more."""
        try:
            return json.loads(self.records.get(METRICS_FILE, b"{}"))
        except ValueError as error:
            raise create_damage_error(METRICS_FILE, error) from None

    @cached_property
    def training_index(self) -> TrainingIndex | None:
        from tailwise.storage.training_index import TrainingIndex  # as in `evaluate`

        content = self.records.get(TRAINING_INDEX_FILE)
        return None if content is None else TrainingIndex.from_bytes(content)

    @cached_property
    def training_samples(self) -> TrainingSamples | None:
        from tailwise.storage.training_samples import TrainingSamples  # as in `evaluate`

        content = self.records.get(TRAINING_SAMPLES_FILE)
        return None if content is None else TrainingSamples.from_bytes(content)

    def save(self, folder: str | Path, *, overwrite: bool = False, records: bool = True) -> None:
        """Write a model directory.

        Args:
            folder: The directory.
            overwrite: Replace a model that is already there.
            records: With False, write only the two files that prediction needs. They say
                nothing about any single image, so the directory is safe to share.
        """
        check_model_destination(Path(folder), overwrite)
        arrays = get_network_arrays(self.network)
        contents = self.records if records else {}
        saved = SavedModel(self.metadata, arrays, self.held_out, contents, self.novelty_detector)
        write_model(Path(folder), saved)

    def export(
        self,
        path: str | Path,
        *,
        prior: Prior = None,
        min_recall: MinRecall = None,
        unknown_rate: float | None = None,
        int8: bool = False,
        data: Any = None,
        overwrite: bool = False,
        progress: Progress = SILENT,
    ) -> float:
        """Write one ONNX file, and return its largest difference from `predict` in a check.

        Args:
            path: The file.
            prior: The class prior to build in, as for `predict`, but not ``"auto"``.
            min_recall: The operating point of the ``label`` output, as for `predict`.
            unknown_rate: That of the ``unknown`` output, as for `predict`.
            int8: Quantise the backbone, as far as a check of each class's recall allows.
            data: Labelled images for that check, in place of the model's stored thumbnails.
            overwrite: Replace a file that is not an unedited export.
            progress: Receives the outcome of that check.
        """
        if is_auto_prior(prior):
            raise ConfigError(
                "--prior auto needs images, which export does not have. Run predict with it, "
                "and pass the prior that it estimates as a CSV file."
            )
        if data is not None and not int8:
            raise ConfigError("--data (data= in Python) is for the check of --int8. Add --int8.")
        output = OutputFile(Path(path), "ONNX export", overwrite)
        output.check()
        postprocessor, quantizer = (
            self.create_postprocessor(prior, None, min_recall, unknown_rate),
            None,
        )
        if int8:
            images = self._list_check_images(data, progress)
            resize_config = self.metadata.resize_config
            if data is None:  # the thumbnails are letterboxed already
                resize_config = replace(resize_config, letterbox=None)
            quantizer = Int8Quantizer(
                model=self, postprocessor=postprocessor, images=images,
                resize_config=resize_config, progress=progress,
            )  # fmt: skip
        cpu_model = Classifier(
            self.metadata, self.network, device="cpu", novelty_detector=self.novelty_detector
        )
        difference = export_onnx(
            output.path,
            self.network,
            self.metadata,
            postprocessor,
            lambda images: cpu_model.predict(images, prior=prior, logits=True),
            novelty_detector=self.novelty_detector,
            quantize=quantizer.quantize if quantizer else None,
        )
        output.record()
        return difference

    def _list_check_images(self, data: Any, progress: Progress) -> ImageSet:
        """The first split of ``data``, so a test split only if it is alone; else the thumbnails."""
        if data is not None:
            images = next(iter(read_data(data, progress=progress).splits.values()))
            return images.with_classes(self.classes).with_pixel_format(self.metadata.pixel_format)
        if self.training_samples is None:
            raise ConfigError(
                f"--int8 checks itself on real images, and this model has no "
                f"{TRAINING_SAMPLES_FILE}. Pass labelled images as --data (data= in Python)."
            )
        labels, files = zip(*self.training_samples.list_images(), strict=True)
        return ImageSet.from_labels(build_source(files), labels, classes=self.classes)

    def create_backend(self, precision: str, *, for_evaluation: bool) -> TorchBackend:
        device_context = create_device_context(self.device, precision, alone=not for_evaluation)
        index = self.training_index if for_evaluation else None
        # Only a frozen backbone's features can serve another run.
        is_frozen = index is not None and index.uses_features
        return TorchBackend(self.network, device_context, cache_features=is_frozen)
