"""The tables of docs/unknown.md and docs/operating-points.md.

Usage: field_conditions.py [--train JSON] [--draws N] DATA... [--others DATA...]

Each draw sets aside a fifth of the training split's groups as new images, leaves out a fifth of
the classes, and trains on the rest. No test split is read.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import numpy as np
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

import tailwise
from tailwise.data.decoded_images import decode_dataset
from tailwise.data.duplicates import find_duplicate_groups
from tailwise.data.readers.options import ReadOptions
from tailwise.data.readers.sources import read_data
from tailwise.data.readers.unlabelled import read_unlabelled
from tailwise.data.resize import ResizeConfig
from tailwise.data.splits import assign_folds, compute_group_ids
from tailwise.evaluation.conformal import split_into_terciles
from tailwise.inference.batches import measure_pixels

FOLD_COUNT = 5
OTHER_IMAGE_COUNT = 50
RECALL_RATES = (0.8, 0.9, 0.95)


def generate_blank_frames():
    """Nine greys and three colours, each with and without sensor noise."""
    generator = np.random.default_rng(0)
    greys = np.linspace(0, 255, 9)[:, None].repeat(3, axis=1)
    colors = np.concatenate([greys, generator.integers(256, size=(3, 3))])
    frames = np.broadcast_to(colors[:, None, None], (12, 160, 160, 3))
    frames = np.concatenate([frames, frames + generator.normal(0, 2, frames.shape)])
    return read_unlabelled(frames.clip(0, 255).astype(np.uint8), ReadOptions())


def sample_images(data):
    images = read_data(data).splits["train"]
    return images.take(np.random.default_rng(0).permutation(len(images))[:OTHER_IMAGE_COUNT])


def compute_outputs(model, backend, images):
    """The raw logits and the novelty. Unlike `predict`, this reads the feature cache."""
    decoded = decode_dataset(images, model.metadata.resize_config, with_signatures=False)[0]
    indices = np.arange(len(decoded))
    logits, features = backend.compute_outputs(decoded, indices)
    statistics = measure_pixels(decoded, indices)
    return logits, model.novelty_detector.scorer.compute_novelty(features, statistics)


def measure_recalls(model, logits, labels):
    """Yields a name and the recall on the new images, for each rule that is not refused."""
    counts = np.array(model.metadata.counts)
    class_sets = [("one class", [label]) for label in range(len(counts))]
    class_sets.append(("the smaller half", np.argsort(counts)[: len(counts) // 2]))
    for rate in RECALL_RATES:
        for kind, members in class_sets:
            names, is_target = tuple(model.classes[c] for c in members), np.isin(labels, members)
            try:
                postprocessor = model.create_postprocessor(min_recall={names: rate})
            except tailwise.ConfigError:
                continue
            if is_target.any():
                predicted = postprocessor.compute_decision_scores(logits[is_target]).argmax(axis=1)
                yield f"recall of {kind} at {rate}", np.isin(predicted, members).mean()


def measure_draw(images, is_new, left_out_classes, others, options):
    """Yields the name of a rate, and values whose mean over all draws estimates it."""
    is_left_out = np.isin(images.labels, left_out_classes)
    training = images.take(~is_new & ~is_left_out).without_empty_classes()
    model = tailwise.train({"train": training}, report=False, **options)
    postprocessor = model.create_postprocessor()
    backend = model.create_backend("fp32", for_evaluation=True)
    new, is_known = images.take(is_new), ~is_left_out[is_new]
    logits, novelty = compute_outputs(model, backend, new)
    labels = new.match_classes(model.classes)[new.labels[is_known]]
    is_flagged = novelty[is_known] > postprocessor.unknown_threshold
    yield "known flagged", is_flagged
    yield "rarest third", is_flagged[np.isin(labels, split_into_terciles(training.counts)[-1])]
    if not is_known.all():
        confidence = softmax(postprocessor.adjust_logits(logits), axis=1).max(axis=1)
        yield "AUROC of novelty", roc_auc_score(~is_known, novelty)
        yield "AUROC of maximum probability", roc_auc_score(is_known, confidence)
    for name, other in others.items():
        other_novelty = compute_outputs(model, backend, other)[1]
        yield f"{name} flagged", other_novelty > postprocessor.unknown_threshold
    yield from measure_recalls(model, logits[is_known], labels)


def measure_data(data, others, options, draw_count):
    """After each draw, yields each rate so far as a percentage and its number of values."""
    images = read_data(data).splits["train"].with_decode_cache()
    decoded = decode_dataset(images, ResizeConfig(32))[0]
    duplicate_ids = find_duplicate_groups(decoded.signatures, None, images.labels)
    group_ids = compute_group_ids(duplicate_ids, images.groups)
    fold_ids = assign_folds(images.labels, group_ids, FOLD_COUNT, 0, decoded.digests)
    class_order = np.random.default_rng(0).permutation(len(images.classes))
    values = defaultdict(list)
    for draw in range(draw_count):
        left_out_classes, seeded = class_order[draw::FOLD_COUNT], {**options, "seed": draw}
        for name, value in measure_draw(images, fold_ids == draw, left_out_classes, others, seeded):
            values[name].extend(np.atleast_1d(value))
        yield {name: [round(100 * np.mean(rows), 1), len(rows)] for name, rows in values.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--others", nargs="*", default=[], help="further data to flag")
    parser.add_argument("--train", type=json.loads, default={}, help="options of tailwise.train")
    parser.add_argument("--draws", type=int, default=FOLD_COUNT, choices=range(1, FOLD_COUNT + 1))
    arguments = parser.parse_args()
    samples = {Path(data).name: sample_images(data) for data in arguments.data + arguments.others}
    samples["blank"] = generate_blank_frames()
    for data in arguments.data:
        others = {name: images for name, images in samples.items() if name != Path(data).name}
        results = measure_data(data, others, arguments.train, arguments.draws)
        for draws, rates in enumerate(results, start=1):
            print(json.dumps({"data": Path(data).name, "draws": draws, **rates}), flush=True)


if __name__ == "__main__":
    main()
