"""The verdict's figure: the intervals, the models' predictions on held-out logs, and one replayed episode."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from algorithms.ope.evaluator import Evaluator, PolicyReplay
from algorithms.ope.evidence import get_action_names, get_obs_names
from algorithms.ope.intervals import CONFIDENCE
from algorithms.ope.report import format_label, select_columns
from envs.files import open_atomic
from envs.runs import Row

if TYPE_CHECKING:
    from matplotlib.figure import SubFigure

VERDICT_COLOURS = {"better": "#1b7f3b", "worse": "#c0392b", "unknown": "0.4"}
LOG_COLOUR = "0.55"
PREDICTION_STEP_COUNT = 25  # Longer predictions show more of the models' bias, and more unpredictable disturbance.
MAX_OBS_PANEL_COUNT = 3
MAX_ACTION_PANEL_COUNT = 2
MAX_LABEL_LENGTH = 44


def shorten_label(label: str) -> str:
    return label if len(label) <= MAX_LABEL_LENGTH else "..." + label[3 - MAX_LABEL_LENGTH :]


def draw_intervals(panel: "SubFigure", ranking: list[Row], behaviour_value: float, confidence: float) -> None:
    axes = panel.subplots()
    axes.axvline(0, color="black", linewidth=0.8)
    for index, entry in enumerate(ranking):
        colour = VERDICT_COLOURS[entry["verdict"]]
        axes.plot(entry["gain"], index, "o", color=colour, label=entry["verdict"])
        if entry.get("gain_interval"):
            axes.plot(entry["gain_interval"], [index, index], color=colour, linewidth=2)
        if entry.get("true_value") is not None:
            axes.plot(entry["true_value"] - behaviour_value, index, "kx", label="rollouts in the env")
    labels = [shorten_label(format_label(entry, ranking)) for entry in ranking]
    axes.set_yticks(range(len(ranking)), labels, parse_math=False)
    axes.set_xlabel(f"gain over the logged controller, with its {confidence:.0%} interval")
    axes.set_ylim(len(ranking) - 0.5, -0.5)
    handles, names = axes.get_legend_handles_labels()
    handle_by_name = dict(zip(names, handles, strict=True))
    panel.legend(handle_by_name.values(), handle_by_name, loc="outside upper right", ncols=4, frameon=False)


def draw_predictions(panel: "SubFigure", evaluator: Evaluator, obs_names: list[str]) -> None:
    segments = evaluator.predict_example(PREDICTION_STEP_COUNT)
    segment_steps = np.arange(segments[..., 0].size).reshape(segments.shape[:2])
    all_axes = panel.subplots(len(obs_names), sharex=True, squeeze=False)[:, 0]
    for axes, name in zip(all_axes, obs_names, strict=True):
        column = get_obs_names(evaluator.dataset).index(name)
        axes.plot(evaluator.logged_example.obs[:, column], color=LOG_COLOUR, linewidth=1)
        axes.plot(segment_steps.T, segments[..., column].T, color="C1", linewidth=1.2)
        axes.set_ylabel(name, parse_math=False)
    all_axes[0].set_title(f"A held-out log (grey) and {segments.shape[1]}-step predictions", fontsize="medium")
    all_axes[-1].set_xlabel("step")


def draw_episode(
    panel: "SubFigure", evaluator: Evaluator, replay: PolicyReplay, obs_names: list[str], label: str
) -> None:
    logged = evaluator.logged_example
    curves = []
    for name in obs_names:
        column = get_obs_names(evaluator.dataset).index(name)
        curves.append((name, logged.obs[:, column], replay.example.obs[:, column]))
    for name in select_columns(replay.evidence.actions, evaluator.logged_evidence.actions, MAX_ACTION_PANEL_COUNT):
        column = get_action_names(evaluator.dataset).index(name)
        curves.append((name, logged.action[:, column], replay.example.action[:, column]))
    all_axes = panel.subplots(len(curves), sharex=True)
    for axes, (name, logged_values, replayed_values) in zip(all_axes, curves, strict=True):
        axes.plot(logged_values, color=LOG_COLOUR, linewidth=1)
        axes.plot(replayed_values, color="C0", linewidth=1.2)
        axes.set_ylabel(name, parse_math=False)
    title = f"The same log (grey), replayed under\n{shorten_label(label)}"
    all_axes[0].set_title(title, fontsize="medium", parse_math=False)
    all_axes[-1].set_xlabel("step")


def save_figure(
    path: Path,
    ranking: list[Row],
    behaviour_value: float,
    example: tuple[Evaluator, PolicyReplay, str] | None = None,
    confidence: float = CONFIDENCE,
) -> None:
    """`ranking` holds entries with verdicts. `example` is the replay whose episode is shown, and its policy's label."""
    from matplotlib.figure import Figure  # Slow to import.

    heights = [1.5 + 0.3 * len(ranking), 5.0] if example else [1.5 + 0.3 * len(ranking)]
    figure = Figure(figsize=(10, sum(heights)), layout="constrained")
    panels = figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0]
    draw_intervals(panels[0], ranking, behaviour_value, confidence)
    if example:
        evaluator, replay, label = example
        logged_statistics = evaluator.logged_evidence.observations
        obs_names = select_columns(replay.evidence.observations, logged_statistics, MAX_OBS_PANEL_COUNT)
        left_panel, right_panel = panels[1].subfigures(1, 2)
        draw_predictions(left_panel, evaluator, obs_names)
        draw_episode(right_panel, evaluator, replay, obs_names, label)
    with open_atomic(path) as file:
        figure.savefig(file, format="png", dpi=130)
