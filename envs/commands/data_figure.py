"""The figure of inspect-data."""

from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from envs.datasets import Dataset
from envs.datasets.diagnostics import (
    DETERMINISTIC_SHARE,
    ActionVariation,
    get_action_columns,
    get_columns,
    sample_values,
    sum_by_episode,
)

# Beyond these, the panels cannot be read.
MAX_COLUMN_COUNT = 24
MAX_POINT_COUNT = 5000
MAX_LABEL_LENGTH = 30

BIN_COUNT = 60
MIN_BAR_HEIGHT = 0.08  # In rows of the panel. It keeps a lone outlier visible.
MAX_BAR_HEIGHT = 0.8


def draw_episodes(axes: Axes, dataset: Dataset) -> None:
    lengths = dataset.step_indices[dataset.episode_ends] + 1
    returns = sum_by_episode(dataset.transitions.reward, dataset.episode_ends)
    is_terminal = dataset.transitions.terminal[dataset.episode_ends]
    for label, mask in (("cut off", ~is_terminal), ("terminal", is_terminal)):
        episodes = np.flatnonzero(mask)
        drawn = episodes[:: len(episodes) // MAX_POINT_COUNT + 1]
        axes.scatter(lengths[drawn], returns[drawn], 14, alpha=0.5, linewidths=0, label=f"{label} ({len(episodes):,})")
    axes.set(title="Episodes", xlabel="length", ylabel="return", xlim=(0, 1.05 * lengths.max()))
    axes.legend()


def draw_histograms(axes: Axes, dataset: Dataset) -> None:
    """One row for each column, scaled to that column's range."""
    columns = get_columns(dataset)
    drawn = columns if len(columns) <= MAX_COLUMN_COUNT else columns[: MAX_COLUMN_COUNT - 1] + columns[-1:]
    edges = np.linspace(0, 1, BIN_COUNT + 1)
    for index, column in enumerate(drawn):
        low = float(column.values.min())
        width = float(column.values.max()) - low
        positions = (sample_values(column.values) - low) / width if width else [0.5]
        counts, _ = np.histogram(positions, edges)
        heights = MIN_BAR_HEIGHT + (MAX_BAR_HEIGHT - MIN_BAR_HEIGHT) * counts / counts.max()
        baseline = index + MAX_BAR_HEIGHT / 2
        axes.stairs(baseline - heights * (counts > 0), edges, baseline=baseline, fill=True, color="C0", linewidth=0)
    axes.set_yticks(range(len(drawn)), [column.name[:MAX_LABEL_LENGTH] for column in drawn], fontsize=8)
    axes.set_xticks([0, 1], ["min", "max"])
    axes.set(title=f"Columns ({len(drawn)} of {len(columns)})", ylim=(len(drawn) - 0.4, -0.6))


def draw_least_varied_action(axes: Axes, variation: ActionVariation, names: list[str]) -> None:
    is_constant = np.ptp(variation.logged, axis=0) == 0
    index = np.where(is_constant, np.inf, variation.share).argmin()
    predicted = variation.predicted[:, index]
    axes.scatter(predicted, variation.logged[:, index], 8, alpha=0.5, linewidths=0)
    diagonal = [predicted.min(), predicted.max()]
    axes.plot(diagonal, diagonal, color="0.3", linewidth=0.8)
    axes.set(title=f"The least varied action, {names[index]}", xlabel="predicted from the state", ylabel="logged")


def draw_shares(axes: Axes, variation: ActionVariation, names: list[str]) -> None:
    axes.barh(range(len(names)), 100 * variation.share, 0.6)
    axes.axvline(
        100 * DETERMINISTIC_SHARE, color="C3", linestyle="--", label="deterministic below this, unless dithered"
    )
    axes.set_yticks(range(len(names)), names, fontsize=8)
    axes.set(title="How much each action varies given the state", xlabel="% of its std, at most", xlim=(0, 100))
    axes.invert_yaxis()
    axes.legend()


def save_data_figure(path: Path, dataset: Dataset, variation: ActionVariation | None) -> None:
    with matplotlib.rc_context({"text.parse_math": False}):  # A column may be called "$ per $".
        figure = Figure(figsize=(11, 7.5), layout="constrained")
        figure.suptitle(dataset.name)
        draw_episodes(figure.add_subplot(2, 2, 1), dataset)
        draw_histograms(figure.add_subplot(2, 2, 2), dataset)
        if variation is not None:
            names = [column.name[:MAX_LABEL_LENGTH] for column in get_action_columns(dataset)]
            draw_least_varied_action(figure.add_subplot(2, 2, 3), variation, names)
            draw_shares(figure.add_subplot(2, 2, 4), variation, names)
        figure.savefig(path, dpi=110)
