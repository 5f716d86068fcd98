"""`tailwise.load`."""

from pathlib import Path

from tailwise.common.errors import ConfigError
from tailwise.inference.onnx_backend import load_onnx
from tailwise.inference.predictor import Predictor


def load(folder: str | Path, *, device: str = "auto") -> Predictor:
    """Open a model. It needs neither a connection nor the training data.

    Args:
        folder: A model directory, which gives a `Classifier`, or an exported ``.onnx`` file,
            which gives a `Predictor` without importing PyTorch.
        device: Where to run the network. An ONNX file runs on the CPU.
    """
    path = Path(folder)
    if path.suffix.lower() == ".onnx" and not path.is_dir():
        if device not in ("auto", "cpu"):
            raise ConfigError(
                f"An ONNX file runs on the CPU, so --device must be auto or cpu, not {device!r}."
            )
        return load_onnx(path)
    from tailwise.workflows.classifier import Classifier

    return Classifier.from_directory(path, device)
