"""`tailwise.train`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from tailwise.common.progress import SILENT, Progress
from tailwise.config.train_config import TrainConfig
from tailwise.training.device import create_device_context
from tailwise.workflows.classifier import Classifier
from tailwise.workflows.continuation import Continuation
from tailwise.workflows.data_loading import list_splits
from tailwise.workflows.run_directory import RunDirectory
from tailwise.workflows.tracking import open_trackers
from tailwise.workflows.training_run import TrainingRun


def train(data: Any, *, progress: Progress = SILENT, **options: Any) -> Classifier:
    """Train, calibrate and score a model.

    Args:
        data: A path, ``(images, labels)``, a data frame, a torch or Hugging Face data set, or a
            dict of those by split.
        progress: Receives notes and progress.
        **options: Fields of `TrainConfig`, which are the flags of ``tailwise train``.
            ``settings`` is ``--set``. Without ``out``, nothing is written.
    """
    with open_run(data, TrainConfig(**options), progress) as run:
        return run.execute()


@contextmanager
def open_run(data: Any, config: TrainConfig, progress: Progress) -> Iterator[TrainingRun]:
    """List ``data``, and hold the device, the directory's lock and the trackers for a run."""
    device_context = create_device_context(config.device, config.precision)
    device_context = replace(device_context, compile=config.compile)
    directory = None if config.out is None else Path(config.out)
    run_directory = RunDirectory(
        directory, config.resume, config.overwrite, device_context.distributed
    )
    with device_context.activate(), run_directory.acquire_lock():
        continuation = Continuation.load(config.init, config.device) if config.init else None
        dataset = list_splits(data, config, progress)
        with open_trackers(config.log_with, directory, device_context) as log:
            yield TrainingRun(
                dataset=dataset,
                config=config,
                device_context=device_context,
                run_directory=run_directory,
                log=log,
                progress=progress,
                continuation=continuation,
            )
