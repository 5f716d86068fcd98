"""Results as tables for a person, from the same dictionaries that --json prints."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from typing import TYPE_CHECKING, Any

from rich import box
from rich.table import Table

from tailwise.cli.terminal import Terminal

if TYPE_CHECKING:
    from tailwise.evaluation.paired import PairedComparison
    from tailwise.inference.predictions import Prediction
    from tailwise.workflows.inspection import Inspection

_MAX_ROW_COUNT = 30


def format_percent(rate: float | None) -> str:
    return "-" if rate is None else f"{rate:.1%}"


def print_table(
    terminal: Terminal, header: Sequence[str], rows: Iterable[Sequence[object]]
) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for index, title in enumerate(header):
        table.add_column(title, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    terminal.stdout.print(table)


def print_metrics(terminal: Terminal, scores: dict[str, Any], verdict: Sequence[str]) -> None:
    classes = [item for item in scores["per_class"].items() if item[1]["support"]]
    if len(classes) > _MAX_ROW_COUNT:
        terminal.print(f"The {_MAX_ROW_COUNT} weakest of {len(classes):,} classes:")
        classes = sorted(classes, key=lambda item: item[1]["recall"])[:_MAX_ROW_COUNT]
    rows = (
        (n, s["support"], format_percent(s["recall"]), format_percent(s["precision"]))
        for n, s in classes
    )
    print_table(terminal, ("class", "images", "recall", "precision"), rows)
    rate = {
        key: format_percent(value)
        for key, value in scores.items()
        if isinstance(value, float | None)
    }
    title = "Training fit (not a score): balanced" if scores["split"] == "train" else "Balanced"
    terminal.print(
        f"\n{title} accuracy {rate['balanced_accuracy']} on {scores['images']:,} images "
        f"({scores['split']}); accuracy {rate['accuracy']}, macro F1 {rate['macro_f1']}, "
        f"ECE {rate['ece']}.\nBy training count: many {rate['many']}, medium {rate['medium']}, "
        f"few {rate['few']}."
    )
    if sets := scores.get("sets"):
        terminal.print(
            f"Sets for {format_percent(sets['requested'])} coverage reach "
            f"{format_percent(sets['coverage'])} over classes and "
            f"{format_percent(sets.get('rarest_third'))} on the rarest third, with "
            f"{sets['mean_size']:.2f} labels on average."
        )
    if review := scores.get("review"):
        terminal.print(
            f"{format_percent(review['share'])} of the images are unknown or below confidence "
            f"{review['min_confidence']}; accuracy on the rest is "
            f"{format_percent(review['accuracy_of_rest'])}."
        )
    if unknown := scores["unknown"]:
        terminal.print(
            f"Flagged as unknown: {format_percent(unknown['share'])} of the images, and "
            f"{format_percent(unknown['rarest_third'])} in the rarest third of the classes."
        )
    for paragraph in describe_operating_points(scores.get("operating_points", [])):
        terminal.print(paragraph)
    terminal.print("\n".join(["", *verdict]))


def print_differences(terminal: Terminal, comparison: PairedComparison) -> None:
    from tailwise.report import differences

    terminal.print("")
    if (class_count := len(comparison.per_class)) > _MAX_ROW_COUNT:
        terminal.print(f"The {_MAX_ROW_COUNT} clearest changes among {class_count:,} classes:")
    rows = differences.list_difference_rows(comparison, _MAX_ROW_COUNT)
    print_table(terminal, differences.DIFFERENCE_HEADER, rows)
    terminal.print("\n".join(["", *differences.describe_comparison(comparison)]))


def describe_operating_points(points: Iterable[dict[str, Any]]) -> Iterator[str]:
    def format_rates(rates: dict[str, Any]) -> str:
        recall, false_alarms = (
            "{} ({} to {})".format(*map(format_percent, [rates[key], *rates[f"{key}_interval"]]))
            if rates[key] is not None
            else "unmeasured"
            for key in ("recall", "false_alarm_rate")
        )
        return f"recall {recall}, false alarms {false_alarms}"

    for point in points:
        lines = [
            f"For {format_percent(point['requested'])} recall of {' or '.join(point['classes'])} "
            "(95% intervals; false alarms are a share of the other images):",
            f"  held out in training: {format_rates(point['held_out'])}",
            f"  without --min-recall: {format_rates(point['held_out_without'])}",
        ]
        if "recall" in point:
            lines.append(f"  on the scored images: {format_rates(point)}")
        yield "\n".join(lines)


def print_inspection(terminal: Terminal, inspection: Inspection) -> None:
    from tailwise.data.audit import summarize_problems

    splits = inspection.splits
    names = list(dict.fromkeys(name for counts in splits.values() for name in counts))
    first_counts = next(iter(splits.values()))
    names.sort(key=lambda name: -first_counts.get(name, 0))
    rows: list[Sequence[object]] = [(n, *(c.get(n, 0) for c in splits.values())) for n in names]
    if len(rows) > 2 * _MAX_ROW_COUNT:
        rows[_MAX_ROW_COUNT:-_MAX_ROW_COUNT] = [(f"({len(rows) - 2 * _MAX_ROW_COUNT:,} more)",)]
    totals = ("(all)", *(sum(counts.values()) for counts in splits.values()))
    print_table(terminal, ("class", *splits), [*rows, totals])
    terminal.print(
        f"\n{len(inspection.classes):,} classes; imbalance {inspection.imbalance:.1f} to 1."
    )
    for split, counts in inspection.unreadable.items():
        by_class = ", ".join(f"{count} in {name}" for name, count in counts.items())
        terminal.print(f"Unreadable in {split}: {by_class}")
    terminal.print(f"Problems: {len(inspection.problems) or 'none'}")
    for paragraph in summarize_problems(inspection.problems):
        terminal.print(paragraph)


def print_predictions(terminal: Terminal, rows: Iterable[Prediction]) -> None:
    """One line for each image, so that long paths stay whole and the output can be piped."""
    for batch in batched(rows, 64, strict=False):
        if not terminal.as_json:
            terminal.print("\n".join(map(_format_prediction, batch)))


def _format_prediction(row: Prediction) -> str:
    if row.error:
        return f"{row.path}  error: {row.error}"
    ranking = row.top or {str(row.label): row.probability or 0.0}
    cells = [row.path, *(f"{name} {format_percent(p)}" for name, p in ranking.items())]
    if row.set is not None:
        cells.append("{" + ", ".join(row.set) + "}")
    return "  ".join(
        [*cells, "(unknown, review)" if row.unknown else "(review)"] if row.review else cells
    )


def print_demo(terminal: Terminal, result: dict[str, Any]) -> None:
    plain, long_tail = result["plain"], result["tailwise"]
    rows = [
        (
            name,
            count,
            *(format_percent(run["per_class"][name]["recall"]) for run in (plain, long_tail)),
        )
        for name, count in result["counts"].items()
    ]
    rows.append(
        (
            "(mean)",
            "",
            format_percent(plain["balanced_accuracy"]),
            format_percent(long_tail["balanced_accuracy"]),
        )
    )
    print_table(terminal, ("digit", "training images", "plain recall", "tailwise recall"), rows)
    terminal.print(
        f"\nOn the rare digits (fewer than 20 images), recall goes from "
        f"{format_percent(plain['few'])} to {format_percent(long_tail['few'])}."
    )


def print_trials(terminal: Terminal, result: dict[str, Any]) -> None:
    rows = (
        (
            " ".join(f"{k}={v}" for k, v in trial["settings"].items()) or "(as it is)",
            format_percent(trial["balanced_accuracy"]),
        )
        for trial in sorted(result["trials"], key=lambda trial: -(trial["balanced_accuracy"] or 0))
    )
    print_table(terminal, ("settings", "held-out balanced accuracy"), rows)
    terminal.print(f"\nTrain the best with --recipe {result['recipe']}")
