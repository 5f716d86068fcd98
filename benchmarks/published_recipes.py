"""Accuracy of published recipes at full length, appended to a JSON Lines file as each run ends.

A run is RECIPE@PROTOCOL, optionally followed by ,KEY=VALUE for each --set. It equals the run of
`tailwise compare`, but one call can mix protocols and settings. Recorded runs are skipped.
"""

import argparse
import json
from functools import partial
from pathlib import Path

import torch

import tailwise
from tailwise.common.progress import SILENT
from tailwise.config.overrides import parse_settings
from tailwise.config.train_config import TrainConfig
from tailwise.training.device import create_device_context
from tailwise.training.scheduler import configure_cuda_queues, run_concurrently
from tailwise.workflows.data_loading import list_splits

METRICS = ("balanced_accuracy", "many", "medium", "few", "ece")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", type=Path)
    parser.add_argument("data_name", help="the name of DATA in the records")
    parser.add_argument("data")
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--imbalance")
    parser.add_argument("--concurrency", type=int, default=16)
    parser.add_argument("--snapshots", default="runs/published-recipes", help="of shared phases")
    return parser.parse_args()


def parse_run(text):
    name, *assignments = text.split(",")
    recipe, _, protocol = name.partition("@")
    settings = parse_settings(assignments)
    return {"recipe": recipe, "protocol": protocol or "cifar", "settings": settings}


def record_run(splits, run, arguments):
    training = tailwise.train(
        splits, **run, imbalance=arguments.imbalance, share_phases=arguments.snapshots, report=False
    ).training
    perturbation = (training.get("perturbation") or {}).values()
    record = {
        "data": arguments.data_name,
        **run,
        **{name: training["metrics"][name] for name in METRICS},
        "max_class_distance": max((row["distance"] for row in perturbation), default=None),
        "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu",
        "torch": torch.__version__,
    }
    with arguments.records.open("a") as file:
        print(json.dumps(record), file=file)


def main():
    arguments = parse_arguments()
    configure_cuda_queues()
    arguments.records.touch()
    records = [json.loads(line) for line in arguments.records.read_text().splitlines()]
    records = [record for record in records if record["data"] == arguments.data_name]
    runs = [{**parse_run(run), "seed": seed} for run in arguments.runs for seed in arguments.seeds]
    dataset = list_splits(arguments.data, TrainConfig(), SILENT)
    splits = {name: images.with_decode_cache() for name, images in dataset.splits.items()}
    jobs = [
        partial(record_run, splits, run, arguments)
        for run in runs
        if not any(run.items() <= record.items() for record in records)
    ]
    run_concurrently(jobs, create_device_context(), arguments.concurrency)


if __name__ == "__main__":
    main()
