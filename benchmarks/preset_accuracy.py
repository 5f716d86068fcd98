"""Times whole `train` commands against R, and scores them.

Usage: preset_accuracy.py NAME SEEDS DATA [flags of train]

Models go to runs/NAME-SEED and one line a run to benchmarks/preset_accuracy.jsonl. Seeds that are
already there are skipped; delete a line to measure it again.
"""

import json
import sys
from pathlib import Path

import numpy as np
from common import command, plain_epoch_seconds

RESULTS = Path(__file__).with_name("preset_accuracy.jsonl")


def read_results(name):
    rows = map(json.loads, RESULTS.read_text().splitlines()) if RESULTS.exists() else ()
    return [row for row in rows if row["name"] == name]


def main(name, seeds, data, *flags):
    for seed in sorted(set(range(int(seeds))) - {row["seed"] for row in read_results(name)}):
        reference_seconds = 200 * plain_epoch_seconds()
        run = command(
            "train", data, *flags, "--seed", seed, "--out", f"runs/{name}-{seed}", "--overwrite"
        )
        scores = {
            key: run.output["metrics"][key] for key in ("balanced_accuracy", "accuracy", "ece")
        }
        row = {"name": name, "seed": seed, "flags": " ".join(flags)}
        row |= {key: round(value, 4) for key, value in scores.items()}
        row |= {
            "seconds": round(run.seconds),
            "R": round(reference_seconds),
            "GB": round(run.gigabytes, 1),
        }
        with RESULTS.open("a") as file:
            print(json.dumps(row), file=file)
    mean = {
        key: np.mean([row[key] for row in read_results(name)])
        for key in ("balanced_accuracy", "ece", "seconds", "R")
    }
    print(
        f"{name}: balanced accuracy {mean['balanced_accuracy']:.1%}, ECE {mean['ece']:.1%}, "
        f"{mean['seconds']:.0f} s = R/{mean['R'] / mean['seconds']:.1f}"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
