"""The gain from adding images to the classes that the report advises, beside other choices.

Usage: collection_advice.py MODEL DATA

DATA's test split needs 100 images in each class: 2 to 30 to start from, 20 to add, 25 for the
report that gives the advice, and 25 others to measure the gain.
"""

import sys

import numpy as np
from sklearn.linear_model import LogisticRegression

import tailwise
from tailwise.data.imbalance import split_indices_by_class
from tailwise.data.readers.sources import read_data
from tailwise.evaluation.diagnostics import ADDED_IMAGES, compute_collection_priorities

DRAW_COUNT = 10


def measure_gains(features, labels, seed):
    """For the advised, the smallest and random classes, a fifth of them in each case."""
    class_count, generator = labels.max() + 1, np.random.default_rng(seed)
    rows = np.stack([generator.permutation(i) for i in split_indices_by_class(labels, class_count)])
    counts = generator.permutation(np.geomspace(30, 2, class_count).round().astype(int))

    def compute_recalls(sizes, scored):
        train = np.concatenate([row[:size] for row, size in zip(rows, sizes, strict=True)])
        head = LogisticRegression(C=0.01, class_weight="balanced")
        predicted = head.fit(features[train], labels[train]).predict(features[scored.ravel()])
        return (predicted.reshape(scored.shape) == labels[scored]).mean(axis=1)

    hits = 25 * compute_recalls(counts, rows[:, 50:75])
    priorities = compute_collection_priorities(counts, hits, np.full(class_count, 25))
    baseline = compute_recalls(counts, rows[:, 75:]).mean()
    gains = []
    for ranking in (-priorities, counts, generator.random(class_count)):
        is_chosen = np.isin(np.arange(class_count), ranking.argsort()[: class_count // 5])
        recalls = compute_recalls(counts + ADDED_IMAGES * is_chosen, rows[:, 75:])
        gains.append(recalls.mean() - baseline)
    return gains


def main(model_directory, data):
    model = tailwise.load(model_directory)
    test = read_data(data).splits["test"]
    rows = model.predict([test.read(i) for i in range(len(test))], features=True, precision="auto")
    features = np.stack([row.features for row in rows])
    features = (features - features.mean(axis=0)) / features.std(axis=0)
    gains = [measure_gains(features, test.labels, seed) for seed in range(DRAW_COUNT)]
    for name, gain in zip(("advised", "smallest", "random"), np.transpose(gains), strict=True):
        print(f"more images for the {name} classes: {gain.mean():+.1%} (sd {gain.std(ddof=1):.1%})")


if __name__ == "__main__":
    main(*sys.argv[1:])
