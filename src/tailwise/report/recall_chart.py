"""Lays out the chart of recall against class size.

The page draws it as SVG, so class names stay text that the browser's fonts render in any script.
"""

import unicodedata
from dataclasses import dataclass
from itertools import product

import numpy as np

from tailwise.report.classes import ClassFinding, sort_worst_first

WIDTH, HEIGHT = 960, 360
LEFT, RIGHT, TOP, BOTTOM = 64, 950, 14, 310  # of the plot area
_MARGIN = 70  # between the outermost classes and the sides of the plot area
_MAX_POINTS = 1000
_MAX_LABELS = 30
_MAX_LABEL_LENGTH = 28
_CHARACTER_WIDTH, _LINE_HEIGHT = 7.2, 14

type Box = tuple[float, float, float, float]  # left, top, right, bottom


@dataclass(frozen=True)
class Point:
    finding: ClassFinding
    x: float
    y: float
    interval_ys: tuple[float, float]


@dataclass(frozen=True)
class Label:
    text: str
    point: Point
    x: float  # of the end nearest to the point
    y: float


@dataclass(frozen=True)
class RecallChart:
    points: list[Point]
    labels: list[Label]
    x_ticks: dict[int, float]  # coordinates by training count
    y_ticks: dict[float, float]  # coordinates by recall
    is_sampled: bool


def build_recall_chart(findings: list[ClassFinding]) -> RecallChart:
    """One point for each measured class, or for an even sample of them if there are many."""
    measured = sort_worst_first(findings)
    sample = np.unique(np.linspace(0, len(measured) - 1, _MAX_POINTS).round().astype(int))
    shown = [measured[index] for index in sample]
    counts = np.array([finding.training_count for finding in shown])
    log_range = np.log([counts.min() / 1.1, counts.max() * 1.1])

    def compute_x(count: int) -> float:
        return round(float(np.interp(np.log(count), log_range, [LEFT + _MARGIN, RIGHT - _MARGIN])))

    offsets = np.zeros(len(shown))
    for count in np.unique(counts):  # classes of one size would hide each other
        tie_count = (counts == count).sum()
        spacing = min(8, 24 / tie_count)
        offsets[counts == count] = spacing * (np.arange(tie_count) - (tie_count - 1) / 2)
    points = [
        Point(
            finding,
            round(compute_x(finding.training_count) + offset, 1),
            _compute_y(finding.recall),
            (_compute_y(finding.interval[0]), _compute_y(finding.interval[1])),
        )
        for finding, offset in zip(shown, offsets.tolist(), strict=True)
        if finding.recall is not None and finding.interval is not None
    ]
    ticks = [factor * 10**power for power in range(9) for factor in (1, 2, 5)]
    ticks = [tick for tick in ticks if log_range[0] <= np.log(tick) <= log_range[1]]
    if len(ticks) < 2:
        ticks = [int(counts.min()), int(counts.max())]
    return RecallChart(
        points,
        _lay_out_labels(points),
        {tick: compute_x(tick) for tick in ticks},
        {step / 5: _compute_y(step / 5) for step in range(6)},
        len(shown) < len(measured),
    )


def _compute_y(recall: float) -> float:
    return round(BOTTOM - recall * (BOTTOM - TOP), 1)


def _lay_out_labels(points: list[Point]) -> list[Label]:
    """Give each of the first ``points`` the nearest position that covers no point or label."""
    occupied: list[Box] = [(p.x - 4, p.y - 4, p.x + 4, p.y + 4) for p in points]
    # Among many points, a distant label could not be traced back.
    max_shift = 10 if len(points) <= _MAX_LABELS else 1
    shifts = sorted(range(-max_shift, max_shift + 1), key=abs)
    labels = []
    for point in points[:_MAX_LABELS]:
        text = point.finding.name
        if len(text) > _MAX_LABEL_LENGTH:
            text = f"{text[: _MAX_LABEL_LENGTH // 2]}…{text[-_MAX_LABEL_LENGTH // 2 + 1 :]}"
        width = _CHARACTER_WIDTH * sum(
            2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text
        )
        for shift, distance, side in product(shifts, (8, 48), (1, -1)):
            x, y = point.x + side * distance, point.y + shift * _LINE_HEIGHT
            left, right = sorted((x, x + side * width))
            box = (left, y - _LINE_HEIGHT / 2 + 0.5, right, y + _LINE_HEIGHT / 2 - 0.5)
            is_inside = left >= LEFT and right <= WIDTH and TOP <= y <= BOTTOM
            if is_inside and not any(_overlaps(box, other) for other in occupied):
                occupied.append(box)
                labels.append(Label(text, point, x, y))
                break
    return labels


def _overlaps(a: Box, b: Box) -> bool:
    return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]
