"""Plots as data URIs. They hold no class names, whose glyphs Matplotlib's font may lack."""

import base64
import io

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter, StrMethodFormatter
from PIL import Image

from tailwise.evaluation.metrics import BIN_COUNT, compute_reliability_bins

BLUE, ORANGE, GREY = "#2563a8", "#d9730d", "#98a2ad"


def _encode_data_uri(content: bytes, image_format: str) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def encode_image(pixels: np.ndarray, image_format: str = "jpeg") -> str:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, image_format, quality=88)
    return _encode_data_uri(file.getvalue(), image_format)


def _create_axes(x_label: str, y_label: str) -> Axes:
    figure = Figure(figsize=(4.6, 3.2))
    figure.subplots_adjust(left=0.16, right=0.95, bottom=0.16, top=0.96)
    axes = figure.subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    return axes


def _set_percent_axes(axes: Axes) -> None:
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set(ylim=(-0.02, 1.02), xlim=(-0.02, 1.02))


def _encode_figure(axes: Axes) -> str:
    file = io.BytesIO()
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(file, format="png", dpi=150)
    return _encode_data_uri(file.getvalue(), "png")


def plot_reliability(confidence: np.ndarray, is_correct: np.ndarray) -> str:
    sizes, mean_confidence, accuracy = compute_reliability_bins(confidence, is_correct)
    axes = _create_axes("Stated probability", "Share that was right")
    axes.plot([0, 1], [0, 1], color=GREY, linestyle="--")
    has_images = sizes > 0
    axes.bar(
        (np.arange(BIN_COUNT) + 0.5) / BIN_COUNT,
        sizes / sizes.sum(),
        0.9 / BIN_COUNT,
        color=GREY,
        alpha=0.4,
    )
    axes.vlines(
        mean_confidence[has_images], mean_confidence[has_images], accuracy[has_images], color=ORANGE
    )
    axes.plot(mean_confidence[has_images], accuracy[has_images], "o", color=BLUE)
    _set_percent_axes(axes)
    return _encode_figure(axes)


def plot_training_curve(history: list[dict], key: str, y_label: str) -> str:
    """One line for each phase, as their losses cannot be compared."""
    axes = _create_axes("Epoch", y_label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    for phase in sorted({row["phase"] for row in history}):
        rows = [row for row in history if row["phase"] == phase and key in row]
        values = [row["epoch"] for row in rows], [row[key] for row in rows]
        axes.plot(*values, ".-", color=(ORANGE, BLUE)[phase % 2])
    return _encode_figure(axes)


def plot_by_count(counts: np.ndarray, values: np.ndarray, y_label: str) -> str:
    axes = _create_axes("Training images in the class", y_label)
    axes.set_xscale("log", subs=[2, 5])
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.scatter(counts, values, s=16, color=BLUE, alpha=0.7)
    return _encode_figure(axes)


def plot_tau_sweep(sweep: dict[float, float]) -> str:
    axes = _create_axes("Further adjustment τ", "Balanced accuracy")
    axes.plot(list(sweep), list(sweep.values()), ".-", color=BLUE)
    axes.axvline(0, color=GREY, linestyle="--")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _encode_figure(axes)


def plot_intervals(names: list[str], estimates: list[tuple[float, float]], x_label: str) -> str:
    axes = _create_axes(x_label, "")
    means, margins = np.transpose(estimates)
    axes.errorbar(means, range(len(names)), xerr=margins, fmt="o", color=BLUE)
    axes.set_yticks(range(len(names)), names, parse_math=False)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    assert isinstance(axes.figure, Figure)
    axes.figure.set(size_inches=(5.5, 1 + 0.3 * len(names)), layout_engine="tight")
    return _encode_figure(axes)


def plot_lines(series: dict[str, dict[float, float]], x_label: str, y_label: str) -> str:
    axes = _create_axes(x_label, y_label)
    for (name, points), colour in zip(series.items(), (ORANGE, BLUE, GREY), strict=False):
        axes.plot(list(points), list(points.values()), ".-", color=colour, label=name)
    axes.legend(frameon=False)
    return _encode_figure(axes)
