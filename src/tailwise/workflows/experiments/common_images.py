"""Makes every run of an experiment report its score on the same images."""

from functools import partial, reduce
from typing import Any

import numpy as np

from tailwise.workflows.classifier import Classifier
from tailwise.workflows.experiments.runs import Runs


def score_on_common_images(runs: Runs, results: list[dict[str, Any]]) -> str:
    """Replace the ``metrics`` of ``results`` wherever their runs excluded different images.

    A preset excludes the duplicates that its own features find, and a published recipe none.
    Returns a sentence on such duplicates for the table's caption, empty if there are none.
    """
    splits = {result["split"] for result in results}
    if len(splits) == 1 and not any(result["metrics"]["seen_in_training"] for result in results):
        kept_count = max(result["metrics"].get("duplicates_kept", 0) for result in results)
        sentence = (
            f" The split is scored as given, though {kept_count:,} of its images duplicate "
            "training images or share their groups."
        )
        return sentence if kept_count else ""
    split = "val" if "val" in splits else "test"
    data = {split: runs.dataset.splits[split]}
    scored_images = []
    for result in results:
        model = runs.distributed.run_on_main_process(
            partial(Classifier.from_directory, result["model"], runs.config.device)
        )
        evaluation = model.evaluate(data, precision=runs.config.precision, progress=runs.progress)
        scored_images.append(evaluation.scored)
        readable_count = evaluation.images + (evaluation.seen_in_training or 0)
    common_rows = reduce(np.intersect1d, (scored.images.rows for scored in scored_images))
    excluded_count = readable_count - len(common_rows)
    for result, scored in zip(results, scored_images, strict=True):
        subset = scored.take(np.flatnonzero(np.isin(scored.images.rows, common_rows)))
        metrics = subset.compute_metrics(np.array(list(result["counts"].values()))).to_dict()
        result["split"] = split
        result["metrics"] |= {**metrics, "split": split, "seen_in_training": excluded_count}
        result["metrics"].pop("duplicates_kept", None)
        if "metrics_as_given" not in result and len(scored.images) > len(common_rows):
            as_given = scored.compute_metrics(np.array(list(result["counts"].values())))
            result["metrics"]["metrics_as_given"] = as_given.to_dict()
    return (
        f" Every row leaves out the same {excluded_count:,} images, which duplicate training "
        "images or share their groups."
    )
