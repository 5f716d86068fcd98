"""What DRA, TLA+ADRW and SAM add to the from-scratch `fast` preset at equal time.

Usage: ablation.py CIFAR10 SEED

Runs on tuning data. Each variant gets the epochs that its components' costs allow.
"""

import sys
from dataclasses import replace

import numpy as np
import torch
from common import tuning_splits

import tailwise
from tailwise.config import ComponentConfig
from tailwise.config.presets import DataShape, build_scratch_recipe
from tailwise.training.phase import build_phase


def build_variants(base):
    *early, late = base.phases
    dra = replace(late, mix=None, perturb=ComponentConfig("dra"))
    vs = ComponentConfig("vs", {**late.loss.options, "gamma": 0.05})
    return {
        "preset": base.phases,
        "DRA in the last tenth": (
            *early,
            replace(
                late, until=0.9, schedule=ComponentConfig("linear", {"start": 0.25, "end": 0.125})
            ),
            replace(dra, schedule=ComponentConfig("linear", {"start": 0.125})),
        ),
        "TLA+ADRW": (
            *(replace(phase, loss=vs) for phase in early),
            replace(late, weights=ComponentConfig("power", {"nu": 0.15})),
        ),
        "SAM": tuple(
            replace(phase, step=ComponentConfig("sam", {"radius": 0.1})) for phase in base.phases
        ),
    }


def compute_relative_cost(recipe, counts):
    fractions = np.diff([0, *(phase.until for phase in recipe.phases)])
    return fractions @ [
        build_phase(recipe, phase, counts, 1, torch.device("cpu")).relative_cost
        for phase in recipe.phases
    ]


def main(data, seed):
    splits = tuning_splits(data)
    train = splits["train"]
    base = build_scratch_recipe(
        "fast", DataShape(image_count=len(train), class_count=10, median_side=32)
    )
    counts = torch.from_numpy(train.counts)
    for name, phases in build_variants(base).items():
        recipe = replace(base, phases=phases)
        recipe = replace(
            recipe,
            epochs=round(
                base.epochs
                * compute_relative_cost(base, counts)
                / compute_relative_cost(recipe, counts)
            ),
        )
        summary = tailwise.train(splits, recipe=recipe, seed=int(seed), report=False).training
        print(
            f"{name}: {summary['metrics']['balanced_accuracy']:.1%} after {recipe.epochs} epochs, "
            f"{sum(summary['epoch_seconds']):.0f} s",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
