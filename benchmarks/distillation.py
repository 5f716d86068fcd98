"""A student beside its teacher, and beside the same network trained on the labels alone.

    python benchmarks/distillation.py DATA PRESET [FLAGS OF DISTILL]

The cache starts empty, and the student reuses the teacher's cached features, as a user's would.
Prediction is timed on the class directories in DATA/test, if there are any.
"""

import sys
import tempfile
from pathlib import Path

from common import command


def report_model(name, run, directory, data):
    held_out = run.output["held_out_balanced_accuracy"]
    metrics = run.output["metrics"]
    print(
        f"{name}: {run.seconds:.0f} s, balanced accuracy {metrics['balanced_accuracy']:.1%} "
        f"(held out {held_out:.1%}), ECE {metrics['ece']:.1%}"
    )
    report_speed(directory, data)


def report_export(directory, data, name, *flags):
    path = directory.with_name(name)
    quantized = command("export", directory, "--out", path, *flags).output.get("int8")
    # An exported file cannot recognise training images, so this is the test split as given.
    accuracy = command("evaluate", path, data, "--no-report").output["balanced_accuracy"]
    print(f"{name}: {path.stat().st_size / 1e6:.1f} MB, balanced accuracy {accuracy:.1%}")
    if quantized:
        print(f"  int8 {quantized['quantized']}, forecast {quantized['mean_recall_change']:+.1%}")
    report_speed(path, data)


def report_speed(model, data):
    if (test_directory := Path(data) / "test").is_dir():
        run = command("predict", model, test_directory)
        print(f"  {len(run.output['predictions']) / run.seconds:.0f} images/s", flush=True)


def main(data, preset, *flags):
    with tempfile.TemporaryDirectory() as root:
        teacher, student, baseline = (Path(root) / n for n in ("teacher", "student", "baseline"))
        cache = str(Path(root) / "cache")
        run = command("train", data, "--preset", preset, "--out", teacher, cache=cache)
        report_model("teacher", run, teacher, data)
        run = command("distill", teacher, data, "--out", student, *flags, cache=cache)
        report_model("student", run, student, data)
        report_export(student, data, "float32.onnx")
        report_export(student, data, "int8.onnx", "--int8")
        # The same steps on the same images and views, with no weight on the teacher.
        flags = (*flags, "--set", "objective.weight=0")
        run = command("distill", teacher, data, "--out", baseline, *flags, cache=cache)
        report_model("labels alone", run, baseline, data)


if __name__ == "__main__":
    main(*sys.argv[1:])
