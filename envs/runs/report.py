"""Prints and draws a training command's metrics. Seeds are pooled, and every other varied flag has its own curve."""

import math
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from envs import toy_maze
from envs.datasets import Dataset
from envs.policy import Policy

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Row = dict[str, Any]

HEADLINE_METRICS = ("return", "score", "in_support")
PRINTED_METRICS = (*HEADLINE_METRICS, "q", "value", "true_value")
BOOKKEEPING = ("run", "alpha", "step", "diverged", "policy")
REDUNDANT_METRICS = ("score", "success", "td_error", "value", "true_value")  # Another panel shows much the same.
PANELS_PER_ROW = 5
PANEL_INCHES = (3.6, 3.0)


def select_headline_metrics(row: Row) -> Row:
    return {name: row[name] for name in HEADLINE_METRICS if row.get(name) is not None}


def group_rows(rows: list[Row], labels: list[Row]) -> dict[str, list[Row]]:
    """The rows of each combination of flags, under a name such as "alpha 0.001, tau 0.02"."""
    groups = defaultdict(list)
    for row in rows:
        settings = [f"{name} {value:g}" for name, value in labels[row["run"]].items() if name != "seed"]
        groups[", ".join(settings)].append(row)
    return groups


def print_last_metrics(groups: dict[str, list[Row]]) -> None:
    """The mean over seeds, with the std where there are several."""
    for group_name, rows in groups.items():
        last_rows = [row for row in rows if row["step"] == rows[-1]["step"]]
        cells = []
        for name in PRINTED_METRICS:
            values = [row[name] for row in last_rows if row.get(name) is not None]
            if values:
                spread = f" (std {np.std(values, ddof=1):.2g})" if len(values) > 1 else ""
                cells.append(f"{name} {np.mean(values):.4g}{spread}")
        print(f"{group_name or 'last evaluation'}: {', '.join(cells)}")


def draw_curves(axes: "Axes", groups: dict[str, list[Row]], metric: str) -> None:
    """Each group's mean over seeds, in a band from the lowest to the highest."""
    for group_name, rows in groups.items():
        steps = sorted({row["step"] for row in rows})
        values = [np.array([row.get(metric) for row in rows if row["step"] == step], float) for step in steps]
        axes.plot(steps, [np.mean(seeds) for seeds in values], ".-", label=group_name)
        axes.fill_between(steps, list(map(min, values)), list(map(max, values)), alpha=0.2)
    axes.set(title=metric.replace("_", " "), xlabel="step", yscale="log" if metric == "td_loss" else "linear")


def report_training(
    dataset: Dataset, rows: list[Row], labels: list[Row], directory: Path, policy: Policy | None = None
) -> None:
    """On the maze, the figure's last panel shows the paths of `policy`."""
    from matplotlib.figure import Figure  # It is slow to import.

    rows = [row for row in rows if not row["diverged"]]
    if not rows:
        return
    groups = group_rows(rows, labels)
    print_last_metrics(groups)

    omitted = (*BOOKKEEPING, *REDUNDANT_METRICS, *labels[0], *(["return"] if dataset.is_maze else []))
    metrics = [name for name, value in rows[-1].items() if name not in omitted and isinstance(value, int | float)]
    metrics.sort(key=lambda name: name not in HEADLINE_METRICS)
    panel_count = len(metrics) + dataset.is_maze
    column_count = min(panel_count, PANELS_PER_ROW)
    row_count = math.ceil(panel_count / column_count)
    figure = Figure(figsize=(PANEL_INCHES[0] * column_count, PANEL_INCHES[1] * row_count), layout="constrained")
    panels = [figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)]
    for axes, metric in zip(panels, metrics, strict=False):
        draw_curves(axes, groups, metric)
    if any(groups):
        panels[0].legend()
    if dataset.is_maze:
        toy_maze.draw_maze(panels[-1], policy)
    figure.savefig(directory / "figure.png", dpi=130)
