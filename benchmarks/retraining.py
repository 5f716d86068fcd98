"""`train --init` after the data has grown by 5%, beside a fresh run on all of it.

    tailwise train DATA --preset fast --out fresh
    python benchmarks/retraining.py DATA fresh --preset fast

The added images are random ones of the training split. Both timed runs score the test split.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

import tailwise
from tailwise.data.readers.sources import read_data

GROWTH = 0.05


def train_and_time(name, splits, **options):
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    model = tailwise.train(splits, **options)
    print(
        f"{name}: {time.perf_counter() - start_time:.0f} s, "
        f"CPU {time.process_time() - start_cpu_time:.0f} s, "
        f"balanced accuracy {model.training['metrics']['balanced_accuracy']:.1%}",
        flush=True,
    )
    return model


def main(data, fresh_model, preset, output_directory):
    splits = read_data(data).splits
    order = np.random.default_rng(0).permutation(len(splits["train"]))
    earlier = splits["train"].take(np.sort(order[: round(len(order) / (1 + GROWTH))]))
    with tempfile.TemporaryDirectory() as temporary:
        parent = Path(output_directory or temporary) / "parent"
        train_and_time("first run", {**splits, "train": earlier}, preset=preset, out=parent)
        model = train_and_time("--init", splits, init=parent, out=parent.with_name("continued"))
    comparison = model.evaluate(data, against=tailwise.load(fresh_model)).against
    print("against the fresh run:", comparison.balanced_accuracy)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("fresh_model")
    parser.add_argument("--preset", default="fast")
    parser.add_argument("--out", dest="output_directory", help="keep the two models here")
    main(**vars(parser.parse_args()))
