"""What the benchmarks share: the yardstick R, tuning data, and timing a whole command."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from tailwise.data.imbalance import draw_imbalanced
from tailwise.data.readers.sources import read_data
from tailwise.data.splits import sample_by_class

CIFAR_10_LT_IMAGES = 12_406


class PlainBlock(nn.Module):
    """Written apart from ours, so that tuning tailwise does not move the yardstick."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.padding = (outputs - inputs) // 2
        self.first = nn.Conv2d(inputs, outputs, 3, outputs // inputs, 1, bias=False)
        self.second = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.first_norm, self.second_norm = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)

    def forward(self, maps):
        result = self.second_norm(self.second(F.relu(self.first_norm(self.first(maps)))))
        if self.padding:
            maps = F.pad(maps[:, :, ::2, ::2], (0, 0, 0, 0, self.padding, self.padding))
        return F.relu(result + maps)


def plain_network():
    widths = [16] * 6 + [32] * 5 + [64] * 5
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        *(PlainBlock(*pair) for pair in pairwise(widths)),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, 10),
    )


def plain_epoch_seconds(steps: int = 20) -> float:
    """An epoch of CIFAR-10-LT in plain float32 steps, data left out. R is 200 of them."""
    network = plain_network()
    optimizer = torch.optim.SGD(network.parameters(), 0.1, momentum=0.9, weight_decay=2e-4)
    images, labels = torch.randn(128, 3, 32, 32), torch.randint(10, (128,))
    for step in range(-3, steps):
        if step == 0:
            started = time.perf_counter()
        optimizer.zero_grad()
        F.cross_entropy(network(images), labels).backward()
        optimizer.step()
    return (time.perf_counter() - started) / steps * CIFAR_10_LT_IMAGES / 128


def seconds(job):
    started = time.perf_counter()
    job()
    return time.perf_counter() - started


@dataclass
class Command:
    output: dict
    seconds: float
    cpu_seconds: float
    gigabytes: float  # the peak of resident memory


def command(*arguments: object, cache: str | None = None, source: Path | None = None) -> Command:
    """Runs `tailwise ... --json` in a new process, by default with an empty cache.

    ``source`` is a directory that holds the package to run instead of the installed one.
    """
    search_path = {"PYTHONPATH": str(source)} if source else {}
    with tempfile.TemporaryDirectory() as empty, tempfile.TemporaryFile() as output:
        started = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, "-m", "tailwise", *map(str, arguments), "--json"],
            stdout=output,
            env={**os.environ, **search_path, "TAILWISE_CACHE": cache or empty},
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        if status:
            sys.exit(f"tailwise {arguments[0]} failed")
        output.seek(0)
        unit = 1 if sys.platform == "darwin" else 1024
        cpu_seconds = usage.ru_utime + usage.ru_stime
        return Command(json.load(output), seconds, cpu_seconds, usage.ru_maxrss * unit / 1e9)


def tuning_splits(data):
    """500 training images a class for the score, and a long tail drawn from the rest."""
    images = read_data(data).splits["train"]
    aside = sample_by_class(images.labels, 500)
    rest = images.take(np.setdiff1d(np.arange(len(images)), aside))
    return {"train": draw_imbalanced(rest, "lt:100"), "test": images.take(aside)}
