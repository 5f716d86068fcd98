"""Start-up, prediction and report times. Usage: latency.py MODEL IMAGE_DIRECTORY DATA

MODEL is a model directory or an exported ONNX file.
"""

import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from common import command, seconds

import tailwise
from tailwise.data.readers.file_tree import scan_directory


def main(directory, images, data):
    for arguments in (["--help"], ["recipes"], ["demo"]):
        command_line = [sys.executable, "-m", "tailwise", *arguments]
        elapsed = seconds(partial(subprocess.run, command_line, capture_output=True, check=True))
        print(f"{arguments[0]}: {elapsed:.2f} s")
    files = scan_directory(Path(images)).images
    print(f"one image from a cold start: {command('predict', directory, files[0]).seconds:.2f} s")

    model, timestamps = tailwise.load(directory, device="cpu"), []
    backend = model.create_backend("fp32", for_evaluation=False)
    compute_outputs = backend.compute_outputs

    def time_outputs(*arguments, **options):
        timestamps.append(-time.perf_counter())
        outputs = compute_outputs(*arguments, **options)
        timestamps.append(time.perf_counter())
        return outputs

    backend.compute_outputs = time_outputs
    model.create_backend = lambda *_, **__: backend
    total_seconds = seconds(lambda: model.predict(images))
    print(
        f"{len(files)} images: {total_seconds:.1f} s, "
        f"{sum(timestamps) / total_seconds:.0%} of it in the network"
    )

    evaluation = model.evaluate(data)
    with tempfile.TemporaryDirectory() as output_directory:
        write_report = partial(
            tailwise.write_report, model, evaluation, f"{output_directory}/r.html"
        )
        print(f"the report, with the import of Matplotlib: {seconds(write_report):.1f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
