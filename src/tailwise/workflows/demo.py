"""The main job in miniature: scikit-learn's digits, made long-tailed."""

from typing import Any

import numpy as np
from sklearn.datasets import load_digits

from tailwise.common.progress import Progress
from tailwise.data.readers.objects import read_objects
from tailwise.data.splits import sample_by_class
from tailwise.workflows.train import train

# The fast preset with all that it does for rare classes switched off.
_PLAIN_SETTINGS = {"sampler": "shuffle", "loss.tau": 0, "calibrate": False, "hold_out": False}


def run_demo(progress: Progress) -> dict[str, Any]:
    digits = load_digits()
    images = read_objects((digits.images / 16, digits.target)).splits["train"]
    test = sample_by_class(images.labels, 70)
    data = {
        "train": images.take(np.setdiff1d(np.arange(len(images)), test)),
        "test": images.take(test),
    }
    metrics = {}
    for name, settings in (("plain", _PLAIN_SETTINGS), ("tailwise", {})):
        progress.note(f"Training: {name}")
        model = train(
            data, preset="fast", from_scratch=True, imbalance="lt:50", epochs=10,
            settings=settings, report=False,
        )  # fmt: skip
        metrics[name] = model.training["metrics"]
    return {"counts": dict(zip(model.classes, model.metadata.counts, strict=True)), **metrics}
