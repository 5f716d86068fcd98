"""Times every command on generated JPEGs, beside its Python call or beside another source tree.

The network is narrow and trains for one epoch, so what is timed is the work around it. Each
command starts with an empty cache. The Python calls share one process, and only the first to need
a library pays for its import, or for the duplicate search and the augmentation check.
"""

import argparse
import compileall
import math
import os
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from common import command, seconds
from PIL import Image

import tailwise

SOURCE = Path(tailwise.__file__).parents[1]
OPTIONS = {"backbone": "fast", "epochs": 1, "settings": {"widths": [24, 24, 24]}}
FLAGS = "--backbone", "fast", "--epochs", 1, "--set", "widths=[24, 24, 24]"


def write_images(directory, image_count):
    """About ``image_count`` images: 3 classes of 20 for 60, and 100 classes of 200 for 20,000."""
    class_count = max(3, math.isqrt(image_count // 2) // 10 * 10)
    generator = np.random.default_rng(0)
    for label in range(class_count):
        pattern = generator.integers(128, size=(6, 8, 3))
        for number in range(image_count // class_count):
            path = directory / ("train" if number % 5 else "test") / str(label) / f"{number}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            cells = pattern + generator.integers(128, size=pattern.shape)
            Image.fromarray(cells.astype(np.uint8)).resize((160, 120)).save(path)
    return directory


def list_jobs(data, cli, api):
    """Each command's arguments, with the call that does the same."""

    def load_model():
        return tailwise.load(api / "model")

    return {
        ("inspect", data): lambda: tailwise.inspect(data),
        ("train", data, *FLAGS, "--preset", "fast", "--out", cli / "model"): (
            lambda: tailwise.train(data, preset="fast", out=api / "model", **OPTIONS)
        ),
        ("evaluate", cli / "model", data): (
            lambda: tailwise.write_report(
                model := load_model(), model.evaluate(data), api / "report.html"
            )
        ),
        ("predict", cli / "model", data, "--out", cli / "labels.csv"): (
            lambda: load_model().predict(data).to_csv(api / "labels.csv")
        ),
        ("export", cli / "model", "--out", cli / "model.onnx"): (
            lambda: load_model().export(api / "model.onnx")
        ),
        ("compare", data, *FLAGS, "--recipes", "ce,la", "--seeds", 1, "--out", cli / "compare"): (
            lambda: tailwise.compare(data, ["ce", "la"], seeds=1, out=api / "compare", **OPTIONS)
        ),
        ("tune", data, *FLAGS, "--recipe", "la", "--trials", 2, "--out", cli / "tune"): (
            lambda: tailwise.tune(data, "la", trials=2, out=api / "tune", **OPTIONS)
        ),
        ("study", data, *FLAGS, "--recipes", "ce", "--imbalance", "lt:5", "--out", cli / "study"): (
            lambda: tailwise.study(
                data, recipes=["ce"], imbalance="lt:5", out=api / "study", **OPTIONS
            )
        ),
    }


def list_model_jobs(data, cli, api):
    """Further jobs on the model of `list_jobs`, which an older checkout may lack."""
    model, images = cli / "model", data / "test" / "0"
    return {
        ("predict", cli / "model.onnx", data, "--out", cli / "onnx.csv"): (
            lambda: tailwise.load(api / "model.onnx").predict(data).to_csv(api / "onnx.csv")
        ),
        ("search", model, data / "test", "--page", cli / "search.html"): (
            lambda: tailwise.search(api / "model", data / "test").write_page(api / "search.html")
        ),
        ("explain", model, images, "--out", cli / "explanation.html"): (
            lambda: tailwise.explain(api / "model", images, out=api / "explanation.html")
        ),
        ("train", data, "--init", model, "--out", cli / "continued"): (
            lambda: tailwise.train(data, init=api / "model", out=api / "continued")
        ),
        ("distill", model, data, *FLAGS, "--out", cli / "student"): (
            lambda: tailwise.distill(api / "model", data, out=api / "student", **OPTIONS)
        ),
    }


def time_python_calls(data, work_directory, title):
    os.environ["TAILWISE_CACHE"] = str(work_directory / "cache")
    directories = data, work_directory / "cli", work_directory / "api"
    for arguments, call in (list_jobs(*directories) | list_model_jobs(*directories)).items():
        run = command(*arguments)
        print(
            f"{title} {arguments[0]} ({arguments[-1].name}): "
            f"command {run.seconds:.1f} s, Python {seconds(call):.1f} s",
            flush=True,
        )


def time_source_trees(data, work_directory, title, baseline, repeat_count):
    """The trees alternate, so that a change in the machine's load affects both."""
    sources = {"baseline": baseline, "current": SOURCE}
    runs = defaultdict(list)
    for repeat in range(repeat_count):
        directories = {name: work_directory / f"{name}-{repeat}" for name in sources}
        jobs = {name: list(list_jobs(data, path, path)) for name, path in directories.items()}
        for index, (command_name, *_) in enumerate(jobs["current"]):
            for name in sorted(sources, reverse=(index + repeat) % 2 == 1):
                runs[command_name, name].append(command(*jobs[name][index], source=sources[name]))
            if repeat == repeat_count - 1:
                ratios = (
                    format_ratio(runs[command_name, "baseline"], runs[command_name, "current"], key)
                    for key in ("seconds", "cpu_seconds")
                )
                print(f"{title} {command_name}: wall {', CPU '.join(ratios)}", flush=True)


def format_ratio(baseline_runs, current_runs, attribute):
    before, after = (
        min(getattr(run, attribute) for run in runs) for runs in (baseline_runs, current_runs)
    )
    return f"{before:.1f} -> {after:.1f} s ({after / before:.2f}x)"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--images", type=int, nargs="+", default=[60, 4000], help="the size of each data set"
    )
    parser.add_argument(
        "--baseline", type=Path, metavar="DIRECTORY", help="a checkout to compare this one with"
    )
    parser.add_argument(
        "--repeats", type=int, default=1, help="with --baseline, print the minimum of this many"
    )
    options = parser.parse_args()
    if min(options.images) < 60 or options.repeats < 1:
        parser.error("--images must be at least 60, and --repeats at least 1")
    baseline = options.baseline and options.baseline.resolve() / "src"
    if baseline:
        if not (baseline / "tailwise").is_dir():
            parser.error(f"--baseline {options.baseline} has no directory src/tailwise")
        for source in (baseline, SOURCE):
            compileall.compile_dir(source / "tailwise", quiet=1)
    for image_count in options.images:
        with tempfile.TemporaryDirectory() as name:
            work_directory, title = Path(name), f"{image_count:,} images,"
            data = write_images(work_directory / "data", image_count)
            if baseline:
                time_source_trees(data, work_directory, title, baseline, options.repeats)
            else:
                time_python_calls(data, work_directory, title)


if __name__ == "__main__":
    main()
