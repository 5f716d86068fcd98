"""Image classifiers that are good at the rare classes too."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tailwise.common.errors import ConfigError, DataError, ModelError, TailwiseError, TrainingError
from tailwise.common.progress import Progress

if TYPE_CHECKING:
    from tailwise.config.train_config import TrainConfig
    from tailwise.inference.predictor import Predictor
    from tailwise.workflows.classifier import Classifier
    from tailwise.workflows.distillation.distill import distill
    from tailwise.workflows.download import download
    from tailwise.workflows.experiments.comparison import compare
    from tailwise.workflows.experiments.shift_study import study
    from tailwise.workflows.experiments.tuning import tune
    from tailwise.workflows.explanation import explain
    from tailwise.workflows.inspection import inspect
    from tailwise.workflows.model_loading import load
    from tailwise.workflows.reporting import write_report
    from tailwise.workflows.search import search
    from tailwise.workflows.train import train

# Imported on first use, so that the command starts without torch.
_MODULE_BY_NAME = {
    "Classifier": "workflows.classifier",
    "Predictor": "inference.predictor",
    "TrainConfig": "config.train_config",
    "compare": "workflows.experiments.comparison",
    "distill": "workflows.distillation.distill",
    "download": "workflows.download",
    "explain": "workflows.explanation",
    "inspect": "workflows.inspection",
    "load": "workflows.model_loading",
    "search": "workflows.search",
    "study": "workflows.experiments.shift_study",
    "train": "workflows.train",
    "tune": "workflows.experiments.tuning",
    "write_report": "workflows.reporting",
}

__all__ = [
    "Classifier",
    "ConfigError",
    "DataError",
    "ModelError",
    "Predictor",
    "Progress",
    "TailwiseError",
    "TrainConfig",
    "TrainingError",
    "compare",
    "distill",
    "download",
    "explain",
    "inspect",
    "load",
    "search",
    "study",
    "train",
    "tune",
    "write_report",
]


def __getattr__(name: str) -> Any:
    if name == "methods":
        return import_module("tailwise.methods")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'tailwise' has no attribute {name!r}")
    return getattr(import_module(f"tailwise.{_MODULE_BY_NAME[name]}"), name)
