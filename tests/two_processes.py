"""Run by test_processes.py under torchrun, and in one process for comparison."""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path

from helpers import make_arrays, train_tiny_model
from test_training import RECORDED_LABELS, RECORDING_SETTINGS

import tailwise
from tailwise.config import ComponentConfig, find_recipe
from tailwise.training.checkpoint import Checkpoint


def sum_weights(model):
    return sum(float(tensor.double().sum()) for tensor in model.network.state_dict().values())


def run_scenarios(directory, weights):
    data, test = make_arrays([30, 10, 5]), make_arrays([50, 31, 20], seed=1)
    results = {}
    for sampler in ("shuffle", "balanced", "power"):
        RECORDED_LABELS.clear()
        unique = (data[0], list(range(45)))  # a class an image, so that labels are indices
        train_tiny_model(
            unique,
            recipe="ce",
            settings={**RECORDING_SETTINGS, "sampler": sampler, "batch_size": 22},
        )
        results[sampler] = [labels.tolist() for labels in RECORDED_LABELS]
    # A ViT has no batch norm, so one process and two must take the very same steps.
    recipe = find_recipe("ce-rw-sam")
    recipe = replace(recipe, phases=tuple(replace(phase, augment=None) for phase in recipe.phases))
    recipe = replace(recipe, batch_size=15, optimizer=ComponentConfig("sgd", {"lr": 0.01}))
    plain = tailwise.train(
        data,
        recipe=recipe,
        backbone="test_vit",
        from_scratch=True,
        epochs=3,
        precision="fp32",
        report=False,
    )
    results["head"] = plain.network.head.weight.flatten().tolist()
    results["rates"] = [row.split(",")[2] for row in plain.records["history.csv"].decode().split()]
    scores = plain.evaluate(test)
    results["support"] = [score.support for score in scores.per_class.values()]
    results["probabilities"] = scores.scored.label_probability.tolist()
    splits = {"train": data, "val": make_arrays([3, 3, 3], seed=2)}
    pretrained_options = {"backbone": "test_vit", "weights": weights, "image_size": 32}
    results["sums"] = [
        sum_weights(train_tiny_model(splits, out=directory / "preset", report=True)),
        sum_weights(
            tailwise.train(
                data, **pretrained_options, epochs=2, out=directory / "frozen", report=False
            )
        ),
    ]
    options = {"recipe": "ldam-drs-mixup-dra-sam", "epochs": 10, "out": directory / "resumed"}
    save = Checkpoint.save

    def save_then_fail(self, tensors, state):
        save(self, tensors, state)
        if len(state["history"]) == 9:
            raise OSError("the disk is full")

    Checkpoint.save = save_then_fail
    try:
        train_tiny_model(splits, **options)
    except OSError:
        Checkpoint.save = save
        results["resumed"] = sum_weights(train_tiny_model(splits, **options, resume=True))
    results["sums"].append(sum_weights(train_tiny_model(splits, **{**options, "out": None})))
    try:
        train_tiny_model(make_arrays([9, 9], seed=int(os.environ.get("RANK", 0))))
    except tailwise.DataError as error:
        results["mismatch"] = str(error)
    return results


if __name__ == "__main__":
    directory = Path(sys.argv[1])
    (directory / f"{os.environ['RANK']}.json").write_text(
        json.dumps(run_scenarios(directory, sys.argv[2]))
    )
