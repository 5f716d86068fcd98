"""Coverage of a model's prediction sets, and its accuracy under the estimated class prior.

Usage: coverage_and_priors.py MODEL DATA

The network runs once over DATA's test split, and everything else is computed from its logits.
"""

import sys
from dataclasses import replace

import numpy as np

import tailwise
from tailwise.data.imbalance import split_indices_by_class
from tailwise.data.readers.sources import read_data
from tailwise.evaluation.label_shift import estimate_prior
from tailwise.evaluation.scoring import BatchOutput, compute_evaluation

DRAW_COUNT = 10


def measure_accuracy_by_prior(postprocessor, logits, labels, shares):
    """With the default, the estimated and the true prior, on test sets drawn with ``shares``."""
    class_indices = split_indices_by_class(labels, len(shares))
    sizes = np.maximum(1, shares * (np.bincount(labels) / shares).min()).round().astype(int)
    generator, accuracies = np.random.default_rng(0), []
    for _ in range(DRAW_COUNT):
        sample = np.concatenate(
            [generator.permutation(rows)[:n] for rows, n in zip(class_indices, sizes, strict=True)]
        )
        estimated_prior = estimate_prior(
            postprocessor.compute_default_probabilities(logits[sample]),
            postprocessor.prior,
            postprocessor.log_prior,
        )
        predictions = [
            replace(postprocessor, prior=prior).adjust_logits(logits[sample]).argmax(axis=1)
            for prior in (postprocessor.prior, estimated_prior, sizes / sizes.sum())
        ]
        accuracies.append([(labels[sample] == predicted).mean() for predicted in predictions])
    return sizes.sum(), *np.mean(accuracies, axis=0)


def main(model_directory, data):
    model = tailwise.load(model_directory)
    test = read_data(data).splits["test"].with_classes(model.classes)
    rows = model.predict([test.read(i) for i in range(len(test))], logits=True, precision="auto")
    postprocessor = model.create_postprocessor(coverage=0.9)
    calibrated_logits = np.stack([row.logits for row in rows])
    logits = (
        calibrated_logits - postprocessor.logit_offset
    ) * postprocessor.calibration.temperature
    output = BatchOutput(np.arange(len(test)), logits)
    evaluation = compute_evaluation(test, [output], postprocessor, split="test", problems=[])
    sets = {key: round(value, 3) for key, value in evaluation.sets.items()}
    print(f"{model_directory}: ECE {evaluation.ece:.1%}; sets {sets}")
    counts = postprocessor.counts.astype(float)
    priors = {"training": counts, "reversed": 1 / counts, "uniform": np.ones(len(counts))}
    for name, shares in priors.items():
        image_count, default, auto, true = measure_accuracy_by_prior(
            postprocessor, logits, test.labels, shares
        )
        print(
            f"{name} prior, {image_count} images: "
            f"default {default:.1%}, auto {auto:.1%}, known {true:.1%}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
