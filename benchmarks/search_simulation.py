"""Simulates labelling rounds with the ranking of `tailwise search`, beside simpler rankings.

    python benchmarks/search_simulation.py FEATURE_DIRECTORY DATA DATA... [--plot FILE.png]

docs/search.md has the method. Only training splits are read. Their features are computed once, and
kept in FEATURE_DIRECTORY. The junk in each pool comes from the other data sets.
"""

import argparse
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.special import softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from tailwise.data.duplicates.descriptors import compute_feature_statistics, embed_features
from tailwise.data.splits import assign_folds, compute_group_ids
from tailwise.evaluation.calibration import (
    Calibration,
    compute_balancing_weights,
    compute_log_prior,
    fit_calibration,
)
from tailwise.evaluation.novelty import DEFAULT_UNKNOWN_RATE
from tailwise.evaluation.novelty_fitting import KnownImages, fit_novelty_detector
from tailwise.evaluation.pool_ranking import PoolSummary, rank_pool, select_candidates
from tailwise.evaluation.unknown_clusters import find_unknown_clusters

ROUND_SIZE, LABEL_COUNTS = 100, (100, 150, 200, 300)
JUNK_LABEL, JUNK_SHARE = -1, 0.2
BACKBONE, IMAGE_SIZE = "vit_small_patch16_224.augreg_in21k", 128


def compute_arrays(data):
    from tailwise.config import NetworkSpec
    from tailwise.data.decoded_images import decode_dataset
    from tailwise.data.duplicates import find_duplicate_groups
    from tailwise.data.readers.sources import read_data
    from tailwise.inference.batches import measure_pixels
    from tailwise.models.factory import create_network
    from tailwise.training.device import create_device_context
    from tailwise.training.feature_cache import FeatureCache

    spec = NetworkSpec(backbone=BACKBONE, image_size=IMAGE_SIZE, pretrained=True)
    decoded, _ = decode_dataset(read_data(data).splits["train"], spec.resize_config)
    network = create_network(spec, 2, load_pretrained=True)
    cache = FeatureCache(network, spec.resize_config, create_device_context("auto", "auto"))
    features, labels = cache.load_features(decoded, dtype=np.float16), decoded.images.labels
    duplicate_ids = find_duplicate_groups(decoded.signatures, features, labels)
    return {
        "features": features,
        "statistics": measure_pixels(decoded, np.arange(len(decoded))),
        "labels": labels,
        "group_ids": compute_group_ids(duplicate_ids, decoded.images.groups),
        "digests": decoded.digests,
    }


def load_images(data, feature_directory):
    """The `KnownImages` of the training split of ``data``, and their digests."""
    path = feature_directory / f"{Path(data).name}.npz"
    if not path.exists():
        feature_directory.mkdir(parents=True, exist_ok=True)
        np.savez(path, **compute_arrays(data))
    arrays = dict(np.load(path))
    digests, arrays["features"] = arrays.pop("digests"), arrays["features"].astype(np.float32)
    return KnownImages(**arrays), digests


def concatenate_images(*parts):
    columns = zip(*(vars(part).values() for part in parts), strict=True)
    return KnownImages(*map(np.concatenate, columns))


def fit_head(images):
    """A function from features to logits under a uniform prior, regularised as in the presets."""
    counts, mean = np.bincount(images.labels), images.features.mean(axis=0)
    scale = images.features.std(axis=0) * len(mean) ** 0.5 / 20
    weights = counts[images.labels] ** -0.5
    head = LogisticRegression(alpha=min(0.1, 100 / len(weights)), max_iter=25)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        head.fit((images.features - mean) / scale, images.labels, weights / weights.sum())
    offsets = compute_log_prior(counts) / 2
    return lambda features: head.decision_function((features - mean) / scale) - offsets


@dataclass
class Scenario:
    """The state before the first round. The calibration and `is_unknown` stay as they are."""

    labelled: KnownImages
    pool: KnownImages
    scored: KnownImages
    head: object
    calibration: Calibration
    is_unknown: np.ndarray

    def summarize_pool(self, head, labelled):
        counts, features = np.bincount(labelled.labels), self.pool.features
        logits = self.calibration.apply(head(features), compute_log_prior(counts))
        statistics = compute_feature_statistics(labelled.features, np.arange(counts.sum()))
        embeddings = embed_features(features, statistics)
        probabilities = softmax(logits, axis=1)
        return PoolSummary.from_probabilities(probabilities, counts, embeddings, self.is_unknown)

    def compute_accuracy(self, head):
        is_correct = head(self.scored.features).argmax(axis=1) == self.scored.labels
        return 100 * is_correct @ compute_balancing_weights(self.scored.labels)


def create_scenario(images, digests, foreign, seed):
    """A fifth of the groups is labelled, a fifth is scored, and the rest is the pool, with junk."""
    generator = np.random.default_rng(seed)
    folds = assign_folds(images.labels, images.group_ids, 5, seed, digests)
    for label in np.setdiff1d(images.labels, images.labels[folds <= 0]):
        folds[images.group_ids == generator.choice(images.group_ids[images.labels == label])] = 0
    labelled, pool = images.take(folds <= 0), images.take(folds > 1)
    junk_count = round(len(pool.labels) * JUNK_SHARE / (1 - JUNK_SHARE))
    junk = foreign.take(generator.permutation(len(foreign.labels))[:junk_count])
    junk.labels[:] = JUNK_LABEL
    pool = concatenate_images(pool, junk)
    inner_folds = assign_folds(labelled.labels, labelled.group_ids, 4, seed, digests[folds <= 0])
    splits = [(labelled.take(inner_folds != k), labelled.take(inner_folds == k)) for k in range(4)]
    counts = np.bincount(labelled.labels)
    calibration = fit_calibration(
        np.concatenate([fit_head(training)(held_out.features) for training, held_out in splits]),
        np.concatenate([held_out.labels for _, held_out in splits]),
        compute_log_prior(counts),
    )
    detector = fit_novelty_detector(labelled, splits)
    novelty = detector.scorer.compute_novelty(pool.features, pool.statistics)
    is_unknown = novelty > detector.compute_threshold(DEFAULT_UNKNOWN_RATE, counts)
    scored = images.take(folds == 1)
    return Scenario(labelled, pool, scored, fit_head(labelled), calibration, is_unknown)


def remove_junk(scenario):
    is_known = scenario.pool.labels != JUNK_LABEL
    changes = {"pool": scenario.pool.take(is_known), "is_unknown": scenario.is_unknown[is_known]}
    return Scenario(**vars(scenario) | changes)


def select_by_search(summary, counts, generator):
    return select_candidates(summary, partial(rank_pool, summary, counts), ROUND_SIZE)[0]


def select_least_confident(summary, counts, generator):
    return np.argsort(summary.probabilities[:, 0])[:ROUND_SIZE]


def select_at_random(summary, counts, generator):
    return generator.permutation(len(summary))[:ROUND_SIZE]


STRATEGIES = {
    "search": select_by_search,
    "least confidence": select_least_confident,
    "random": select_at_random,
}


def simulate_rounds(scenario, select, rare_classes, seed):
    """The gains at `LABEL_COUNTS`, then the first round's counts of rare images and of junk."""
    pool, labelled, head = scenario.pool, scenario.labelled, scenario.head
    generator, selected, gains = np.random.default_rng(seed), np.zeros(0, int), []
    for label_count in LABEL_COUNTS:
        if label_count > len(selected):
            remaining = np.setdiff1d(np.arange(len(pool.labels)), selected)
            arrays = vars(scenario.summarize_pool(head, labelled)).values()
            summary = PoolSummary(*(array[remaining] for array in arrays))
            indices = select(summary, np.bincount(labelled.labels), generator)
            selected = np.r_[selected, remaining[indices]]
        added = pool.take(selected[:label_count])
        labelled = concatenate_images(scenario.labelled, added.take(added.labels != JUNK_LABEL))
        head = fit_head(labelled)
        gains.append(scenario.compute_accuracy(head) - scenario.compute_accuracy(scenario.head))
    first_labels = pool.labels[selected[:ROUND_SIZE]]
    return [*gains, np.isin(first_labels, rare_classes).sum(), (first_labels == JUNK_LABEL).sum()]


def describe_clusters(scenario):
    """The number of clusters, and the share of junk in them."""
    clusters = find_unknown_clusters(scenario.summarize_pool(scenario.head, scenario.labelled))
    labels = scenario.pool.labels[np.concatenate([np.zeros(0, int), *clusters])]
    return f"{len(clusters)} clusters ({(labels == JUNK_LABEL).sum()} of {len(labels)} junk)"


def plot_curves(results, names, path):
    figure = Figure(figsize=(3.3 * len(names), 3.2), layout="constrained")
    for name, axes in zip(names, figure.subplots(1, len(names), sharey=True), strict=True):
        for index, strategy in enumerate(STRATEGIES):
            for condition, style in (("clean", "-"), ("junk", ":")):
                gains = results[name, condition, strategy].mean(axis=0)[: len(LABEL_COUNTS)]
                label = strategy if condition == "clean" else None
                axes.plot([0, *LABEL_COUNTS], [0, *gains], f"C{index}.{style}", label=label)
        axes.set(title=name, xlabel="Images labelled")
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("Gain in balanced accuracy (points)")
    figure.axes[0].legend(frameon=False)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("feature_directory", type=Path)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    if len(arguments.data) < 2:
        parser.error("name at least two data sets, since each is junk for the others")
    loaded = {Path(d).name: load_images(d, arguments.feature_directory) for d in arguments.data}
    results = {}
    for name, (images, digests) in loaded.items():
        foreign = concatenate_images(*(part for key, (part, _) in loaded.items() if key != name))
        counts = np.bincount(images.labels)
        rare_classes = np.argsort(counts, kind="stable")[: len(counts) // 3]
        with_junk = [create_scenario(images, digests, foreign, seed) for seed in arguments.seeds]
        for condition, scenarios in (
            ("clean", [*map(remove_junk, with_junk)]),
            ("junk", with_junk),
        ):
            start = np.mean([s.compute_accuracy(s.head) for s in scenarios])
            rare_count = np.mean([np.isin(s.pool.labels, rare_classes).sum() for s in scenarios])
            print(
                f"\n{name}, {condition}: {start:.1f}% at first, {rare_count:.0f} rare in the pool"
            )
            print(*map(describe_clusters, scenarios), sep="; ")
            print(f"{'':17}", *(f"{title:>12}" for title in (*LABEL_COUNTS, "rare", "junk")))
            for strategy, select in STRATEGIES.items():
                pairs = zip(scenarios, arguments.seeds, strict=True)
                rows = np.array(
                    [simulate_rounds(s, select, rare_classes, seed) for s, seed in pairs]
                )
                results[name, condition, strategy] = rows
                cells = zip(rows.mean(axis=0), rows.std(axis=0, ddof=1), strict=True)
                print(f"{strategy:17}", *(f"{m:6.1f} ±{s:4.1f}" for m, s in cells), flush=True)
    if arguments.plot:
        plot_curves(results, list(loaded), arguments.plot)


if __name__ == "__main__":
    main()
