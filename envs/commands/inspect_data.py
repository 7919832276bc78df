"""Says what is in a dataset, and draws it: episodes, columns, and how much the actions vary given the state."""

import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tyro

from envs.commands.data_figure import save_data_figure
from envs.datasets import Dataset, load
from envs.datasets.diagnostics import (
    MIN_ROW_COUNT,
    ActionVariation,
    compute_action_variation,
    format_count,
    get_action_columns,
    get_columns,
    sample_values,
    sum_by_episode,
)
from envs.datasets.transitions import has_variation

OUTLIER_QUANTILES = (0.01, 0.99)  # They bound a column's usual range.
OUTLIER_DISTANCE = 5  # In widths of that range: less would flag the tails of ordinary distributions.
SIGNIFICANT_DIGITS = 4  # Of a column's range.
LINE_WIDTH = 100

DETERMINISTIC_ADVICE = (
    "These logs look like a deterministic controller's: in each state it takes one action, so they do not show "
    "what any other action would have done. They cannot support an improvement, only a copy of the controller. "
    "Log again with some noise on the actions."
)
VARIED_ADVICE = (
    "Similar states were met with different actions, which is what lets training compare them. The shares "
    "are upper bounds: an intricate controller, or one with inputs that were not logged, also looks varied."
)


@dataclass(frozen=True)
class Args:
    dataset: tyro.conf.Positional[str]  # Anything that --dataset takes
    env: str | None = None  # Gymnasium id, for the time limit and the action bounds
    figure: Path = Path("data-report.png")  # Where the figure goes


def format_table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def format_range(values: np.ndarray) -> list[str]:
    """The minimum, median and maximum, with enough digits to tell them apart."""
    low = float(values.min())
    high = float(values.max())
    median = float(np.median(sample_values(values)))
    if low == high:
        return [f"{low:g}"] * 3
    shared_digits = max(int(np.log10(max(abs(low), abs(high)) / (high - low))), 0)
    return [f"{value:.{SIGNIFICANT_DIGITS + shared_digits}g}" for value in (low, median, high)]


def describe_anomalies(values: np.ndarray) -> str:
    if not has_variation(values.min(), values.max()):
        return "constant"
    low, high = np.quantile(sample_values(values), OUTLIER_QUANTILES)
    margin = OUTLIER_DISTANCE * (high - low)
    outlier_count = np.sum((values < low - margin) | (values > high + margin))
    if not outlier_count:
        return ""
    return f"outliers: {outlier_count:,}" if margin else f"constant but for {outlier_count:,} of its rows"


def format_episodes(dataset: Dataset) -> str:
    reward = dataset.transitions.reward
    lengths = dataset.step_indices[dataset.episode_ends] + 1
    terminal_count = dataset.transitions.terminal.sum()
    lines = [
        f"{dataset.row_count:,} transitions in {format_count(len(lengths), 'episode')}: "
        f"{terminal_count:,} end in a terminal state, and {len(lengths) - terminal_count:,} are cut off."
    ]
    lines += [f"{note[0].upper()}{note[1:]}." for note in dataset.notes]
    rows = [["Episodes", "min", "median", "max"], ["length", *format_range(lengths)]]
    if reward.any():
        rows.append(["return", *format_range(sum_by_episode(reward, dataset.episode_ends))])
    else:
        lines.append("There is no reward. Training needs one: set `reward` in the TOML file to a column or a formula.")
    return "\n".join([*lines, "", format_table(rows)])


def format_columns(dataset: Dataset) -> str:
    rows = [["Column", "min", "median", "max", ""]]
    for column in get_columns(dataset):
        values = np.ascontiguousarray(column.values)  # Several passes over a strided column would be slow.
        rows.append([column.name, *format_range(values), describe_anomalies(values)])
    return format_table(rows)


def format_history(dataset: Dataset) -> str:
    lag_count = dataset.scaling.obs_lag_count
    if not lag_count:
        return "The state is the current observation, with no history."
    return f"The state is the current observation and the observations and actions before it (history = {lag_count})."


def format_variation(dataset: Dataset, variation: ActionVariation | None) -> str:
    if variation is None:
        return f"It takes {MIN_ROW_COUNT} transitions to tell how much the actions vary given the state."
    has_previous_row = dataset.step_indices[1:] > 0
    rows = [["Action", "largest step", "std", "given the state", "share", ""]]
    for column, share, is_fixed in zip(get_action_columns(dataset), variation.share, variation.is_fixed, strict=True):
        largest_step = np.abs(np.diff(column.values)).max(where=has_previous_row, initial=0)
        std = sample_values(column.values).std(dtype=float)
        remark = "fixed by the state" if is_fixed else ""
        rows.append([column.name, f"{largest_step:.3g}", f"{std:.3g}", f"{share * std:.3g}", f"{share:.0%}", remark])
    advice = DETERMINISTIC_ADVICE if variation.is_deterministic else VARIED_ADVICE
    return f"{format_table(rows)}\n\n{textwrap.fill(advice, LINE_WIDTH)}"


def inspect_data(args: Args) -> str:
    """Save the figure, and return the report."""
    dataset = load(args.dataset, args.env, require_rewards=False)
    variation = compute_action_variation(dataset)
    save_data_figure(args.figure, dataset, variation)
    sections = [
        format_episodes(dataset),
        format_columns(dataset),
        format_history(dataset),
        format_variation(dataset, variation),
        f"Figure: {args.figure}",
    ]
    return "\n\n".join(sections)


def main() -> None:
    try:
        print(inspect_data(tyro.cli(Args, description=__doc__)))
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
