"""Plots as SVG. They hold numbers only: names go in the page's legends, where the template escapes them."""

import io
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from dist_gnn.loader.worker import Group
from dist_gnn.tasks.metrics.calibration import calibration_bins
from dist_gnn.tasks.objectives.classes import Classes

COLOURS = [
    *["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9"],
    *["#d55e00", "#7a5195", "#8c8c00", "#444444", "#b0b0b0"],
]
_POINTS = 200  # the most points in a precision-recall curve
Series = Mapping[str, np.ndarray]  # (points, 2) for each name


@dataclass(frozen=True)
class Chart:
    title: str
    svg: Markup
    names: list[str]  # in the order of `COLOURS`


def _axes() -> Axes:
    axes = Figure((5.6, 3.3), layout="constrained").subplots()
    axes.set_prop_cycle(color=COLOURS)
    return axes


def _chart(title: str, axes: Axes, series: Series) -> Chart:
    text = io.StringIO()
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    svg = text.getvalue()
    return Chart(title, Markup(svg[svg.index("<svg") :]), list(series))


def curves(title: str, series: Series) -> Chart:
    """Values by epoch."""
    axes = _axes()
    for points in series.values():
        axes.plot(*points.T, marker="o" if len(points) == 1 else "")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e4e4e4")
    return _chart(title, axes, series)


def shares(title: str, series: Series, x: str, y: str, has_diagonal: bool = False) -> Chart:
    """Curves in the unit square."""
    axes = _axes()
    for points in series.values():
        axes.plot(*points.T, marker="o" if has_diagonal else "", clip_on=False)
    if has_diagonal:
        axes.plot([0, 1], [0, 1], ":", color="#888888")
    axes.set(xlim=(0, 1), ylim=(0, 1), xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    return _chart(title, axes, series)


def scatter(title: str, series: Series) -> Chart:
    axes = _axes()
    for points in series.values():
        axes.plot(*points.T, "o", markersize=4, markeredgewidth=0, alpha=0.7)
    axes.set_axis_off()
    return _chart(title, axes, series)


def calibration(objective: Classes, outputs: Tensor, targets: Tensor) -> Chart:
    """A reliability diagram: observed frequencies against the stated probabilities."""
    bins = calibration_bins(*objective.confidences(outputs, targets), Group())
    points = (bins[:, 1:] / bins[:, :1]).numpy()
    return shares("Calibration", {"test": points}, "stated chance", "share that came true", has_diagonal=True)


def _curve(probabilities: Tensor, is_true: Tensor) -> np.ndarray:
    """The points (recall, precision) of one class, at about evenly spaced recalls."""
    probabilities, order = probabilities.sort(descending=True)
    # Equal probabilities pass a threshold together.
    ends = probabilities.unique_consecutive(return_counts=True)[1].cumsum(0)
    hits = is_true[order].cumsum(0)[ends - 1]
    recall = hits / hits[-1]
    shown = torch.searchsorted(recall, torch.linspace(1e-9, 1, _POINTS)).clamp(max=len(ends) - 1).unique()
    return torch.stack([recall, hits / ends], 1)[shown].numpy()


def precision_recall(objective: Classes, outputs: Tensor, targets: Tensor) -> Chart:
    """Precision-recall curves for the commonest classes."""
    is_several = objective.labels.several
    probabilities = outputs.sigmoid() if is_several else outputs.softmax(1)
    truth = targets if is_several else targets[:, None] == torch.arange(objective.width)
    counts = truth.sum(0)
    shown = sorted(counts.argsort(descending=True, stable=True)[: len(COLOURS)].tolist())
    series = {
        str(objective.labels.classes[column]): _curve(probabilities[:, column], truth[:, column])
        for column in shown
        if counts[column]
    }
    return shares("Precision and recall", series, "recall", "precision")
