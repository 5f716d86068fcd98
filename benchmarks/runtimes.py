"""A frozen backbone in torch, and in ONNX Runtime in float32 and int8.

    python benchmarks/runtimes.py DATA BACKBONE SIZE [IMAGES_PER_CLASS]

It reads a class-balanced sample of the training split. Speed is in images per second of CPU time
on one thread. Accuracy is that of a logistic regression on the features, cross-validated.
"""

import os
import sys
import time
import warnings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tailwise.config import NetworkSpec
from tailwise.data.decoded_images import decode_dataset
from tailwise.data.readers.sources import read_data
from tailwise.data.splits import sample_by_class
from tailwise.exporters.quantization import quantize_activations, quantize_weights
from tailwise.inference.onnx_format import to_input
from tailwise.models.factory import create_network

BATCH_SIZE = 16
TIMED_BATCH_COUNT = 4


def export_backbone(network, size):
    network.forward = network.embed
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            network, (torch.zeros(2, 3, size, size),), input_names=["pixels"],
            output_names=["features"], dynamic_shapes=[{0: torch.export.Dim("batch")}],
            verbose=False,
        )  # fmt: skip
    return program.model_proto.SerializeToString()


def create_runner(content):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(content, options)
    return lambda batch: session.run(None, {"pixels": batch})[0]


def measure_speeds(runners, batches):
    """The runtimes take turns, so that a change in the machine's load affects them alike."""
    speeds = {name: [] for name in runners}
    for batch in batches:
        for name, run in runners.items():
            start = time.process_time()
            run(batch)
            speeds[name].append(len(batch) / (time.process_time() - start))
    return {name: np.median(values) for name, values in speeds.items()}


def cross_validate(training_features, test_features, labels):
    """Balanced accuracy in %, over three repetitions of five folds."""
    scores = []
    for seed in range(3):
        predictions = np.empty_like(labels)
        for train, test in StratifiedKFold(5, shuffle=True, random_state=seed).split(
            labels, labels
        ):
            head = make_pipeline(StandardScaler(), LogisticRegression(alpha=100, max_iter=300))
            head.fit(training_features[train], labels[train])
            predictions[test] = head.predict(test_features[test])
        scores.append(100 * balanced_accuracy_score(labels, predictions))
    return np.mean(scores)


def main(data, backbone, size, per_class="24"):
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    spec = NetworkSpec(backbone=backbone, image_size=int(size), pretrained=True)
    network = create_network(spec, 2, load_pretrained=True).eval()
    images = read_data(data).splits["train"]
    images = images.take(sample_by_class(images.labels, int(per_class)))
    pixels = decode_dataset(images, spec.resize_config)[0].resident
    inputs = to_input(pixels)
    # Shuffled, or a batch's int8 range would tell its class.
    order = np.random.default_rng(0).permutation(len(inputs))
    batches = np.split(inputs[order], range(BATCH_SIZE, len(inputs), BATCH_SIZE))
    labels, content = images.labels[order], export_backbone(network, spec.image_size)
    runners = {
        "torch": lambda batch: network.embed(torch.from_numpy(batch)).numpy(),
        "onnx float32": create_runner(content),
        "onnx int8": create_runner(quantize_activations(content, pixels[order[:64]])),
        "onnx int8 weights": create_runner(quantize_weights(content)),
    }
    speeds = measure_speeds(runners, batches[:TIMED_BATCH_COUNT])
    print(backbone, size, len(labels), "images")
    for name, run in runners.items():
        expected, actual = runners["torch"](batches[0]), run(batches[0])
        error = np.linalg.norm(actual - expected) / np.linalg.norm(expected - expected.mean(axis=0))
        print(f"{name:18} {speeds[name]:6.1f} images/s, feature error {error:.1%}", flush=True)
    exact, quantized = (
        np.concatenate([runners[name](batch) for batch in batches])
        for name in ("torch", "onnx int8")
    )
    print(f"float32 throughout {cross_validate(exact, exact, labels):.1f}")
    print(f"int8 prediction    {cross_validate(exact, quantized, labels):.1f}")
    print(f"int8 throughout    {cross_validate(quantized, quantized, labels):.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
