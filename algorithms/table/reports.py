"""The Markdown table and the figure of a set of jobs."""

import re
from collections import defaultdict
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from algorithms.table.jobs import Job
from algorithms.table.tasks import Task

Row = dict[str, Any]

PUBLISHED_CQL = {"halfcheetah-medium-v2": 47.0}  # From CORL's table; stand-in data gets no such line.
SCORE_MARGIN = 5  # Points by which a score must trail another to count as below it.
CURVE_COLUMNS = ["Dataset", "Algorithm", "Seeds", "Final", "Lowest to highest", "Best", "Worst fall", "Mean"]
METRIC_LABELS = {"score": "normalised score", "return": "return", "q": "mean Q"}
NO_ENV_NOTE = (
    "\nA dataset without an env shows the critics' mean Q on logged rows. That shows convergence, and does not rank "
    "policies: `policy-evaluation` does.\n"
)


class Curve(NamedTuple):
    """One run's finite evaluations."""

    steps: np.ndarray
    scores: np.ndarray
    diverged: bool


class Results(NamedTuple):
    tasks: list[Task]
    settings: list[str]  # An algorithm, with its values of any flags that its grid varies.
    curves: dict[tuple[Task, str], list[Curve]]  # Of the finished runs.
    metrics: dict[Task, str]


def group_rows_by_setting(job: Job) -> dict[str, list[Row]]:
    """Each run of the job's grid, under a name such as "pvp_td3 --tau 0.01 0.1 (tau 0.1)"."""
    rows = job.read_rows()
    flag_names = takewhile(lambda name: name != "step", rows[0])  # A row's flags precede its step.
    varied_names = [name for name in flag_names if name != "run" and any(row[name] != rows[0][name] for row in rows)]
    rows_by_run = defaultdict(list)
    for row in rows:
        rows_by_run[row.get("run")].append(row)
    groups = {}
    for run_rows in rows_by_run.values():
        values = ", ".join(f"{name} {run_rows[0][name]:g}" for name in varied_names)
        groups[f"{job.algorithm} ({values})" if values else job.algorithm] = run_rows
    return groups


def create_curve(task: Task, rows: list[Row]) -> Curve:
    scored_rows = [row for row in rows if not row["diverged"] and task.compute_score(row) is not None]
    steps = np.array([row["step"] for row in scored_rows])
    scores = np.array([task.compute_score(row) for row in scored_rows])
    return Curve(steps, scores, rows[-1]["diverged"])


def collect_results(jobs: list[Job]) -> Results:
    curves = defaultdict(list)
    metrics = {}
    settings_by_algorithm: dict[str, list[str]] = {job.algorithm: [] for job in jobs}
    for job in filter(Job.is_finished, jobs):
        for setting, rows in group_rows_by_setting(job).items():
            settings_by_algorithm[job.algorithm].append(setting)
            curves[job.task, setting].append(create_curve(job.task, rows))
            if not rows[0]["diverged"]:
                metrics[job.task] = job.task.get_metric(rows[0])
    settings = [name for algorithm, names in settings_by_algorithm.items() for name in names or [algorithm]]
    tasks = [job.task for job in jobs]
    return Results(list(dict.fromkeys(tasks)), list(dict.fromkeys(settings)), curves, metrics)


def escape_markdown(text: str) -> str:
    """An underscore inside a word is plain text already."""
    escaped = re.sub(r"[\\|`*<>\[\]&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
    return " ".join(escaped.splitlines())


def format_table(header: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(map(escape_markdown, cells))} |" for cells in (header, *rows)]
    lines.insert(1, "|---" * len(header) + "|")
    return "\n".join(lines) + "\n"


def format_diverged_count(curves: list[Curve]) -> str:
    diverged_count = sum(curve.diverged for curve in curves)
    return f" ({diverged_count} diverged)" if diverged_count else ""


def get_final_scores(curves: list[Curve]) -> list[float]:
    """A run that diverged counts with its last finite policy."""
    return [curve.scores[-1] for curve in curves if len(curve.scores)]


def compute_worst_fall(steps: np.ndarray, scores: np.ndarray, after_step: int) -> float:
    """The largest drop below the best score so far, as a share of that score."""
    best_scores = np.maximum.accumulate(scores)
    falls = (best_scores - scores) / np.maximum(np.abs(best_scores), np.finfo(np.float32).eps)
    return float(falls[steps > after_step].max(initial=0))


def format_curve_statistics(curves: list[Curve], fall_after: int) -> list[str]:
    seed_count = f"{len(curves)}{format_diverged_count(curves)}"
    curves = [curve for curve in curves if len(curve.scores)]
    if not curves:
        return [seed_count]
    final_scores = get_final_scores(curves)
    worst_fall = max(compute_worst_fall(curve.steps, curve.scores, fall_after) for curve in curves)
    return [
        seed_count,
        f"{np.mean(final_scores):.1f} ± {np.std(final_scores):.1f}",
        f"{min(final_scores):.1f} to {max(final_scores):.1f}",
        f"{np.mean([curve.scores.max() for curve in curves]):.1f}",
        f"{worst_fall:.0%}",
        f"{np.mean([curve.scores.mean() for curve in curves]):.1f}",
    ]


def draw_curves(axes: Axes, results: Results, task: Task, setting: str) -> None:
    for curve in results.curves[task, setting]:
        axes.plot(curve.steps, curve.scores, linewidth=1.2, marker="." if len(curve.steps) == 1 else None)
    if task.dataset in PUBLISHED_CQL:
        axes.axhline(PUBLISHED_CQL[task.dataset], color="black", linestyle="--", label="CQL, published")
        axes.legend()
    axes.set_title(f"{setting}\n{task.name}", parse_math=False, fontsize="medium")
    axes.set(xlabel="step", ylabel=METRIC_LABELS[results.metrics.get(task, "return")])
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)


def report_curves(jobs: list[Job], output_directory: Path, fall_after: int) -> str:
    """Draws the paper's Figure 3, and returns its table."""
    results = collect_results(jobs)
    figure = Figure(figsize=(3.6 * len(results.settings), 2.9 * len(results.tasks)), layout="constrained")
    panels = figure.subplots(len(results.tasks), len(results.settings), sharey="row", squeeze=False)
    rows = []
    for task, task_panels in zip(results.tasks, panels, strict=True):
        name = task.name if task.has_env else f"{task.name} (mean Q)"
        for setting, axes in zip(results.settings, task_panels, strict=True):
            draw_curves(axes, results, task, setting)
            rows.append([name, setting, *format_curve_statistics(results.curves[task, setting], fall_after)])
    figure.savefig(output_directory / "figure3.png", dpi=170)
    note = "" if all(task.has_env for task in results.tasks) else NO_ENV_NOTE
    return format_table(CURVE_COLUMNS, rows) + note


def draw_suite(data_scores: np.ndarray, mean_scores: dict[str, np.ndarray], path: Path) -> None:
    figure = Figure(figsize=(3.5 * len(mean_scores), 3.6), layout="constrained")
    panels = figure.subplots(1, len(mean_scores), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (setting, scores) in zip(panels, mean_scores.items(), strict=True):
        colours = np.where(scores < data_scores - SCORE_MARGIN, "C3", "C0")
        axes.axline((0, 0), slope=1, color="0.5", linestyle="--", linewidth=1)
        axes.vlines(data_scores, data_scores, scores, color="0.8", linewidth=1)
        axes.scatter(data_scores, scores, c=colours, zorder=3)
        axes.set_title(f"{setting}: mean {scores.mean():.1f}", parse_math=False)
        axes.set_xlabel("the data's score")
    panels[0].set_ylabel("the policy's score")
    figure.savefig(path, dpi=130)


def format_suite_cell(curves: list[Curve]) -> str:
    """The mean over seeds, and the lowest seed."""
    final_scores = get_final_scores(curves)
    cell = f"{np.mean(final_scores):.1f}" if final_scores else "none"
    if len(final_scores) > 1:
        cell += f" ({min(final_scores):.0f})"
    return cell + format_diverged_count(curves)


def report_suite(jobs: list[Job], output_directory: Path) -> str:
    """Draws each score against the data's, and returns their table."""
    tasks, settings, curves, _ = collect_results(jobs)
    data_scores = np.array([task.data_score for task in tasks])
    mean_scores = {}
    for setting in settings:
        final_scores = [get_final_scores(curves[task, setting]) for task in tasks]
        mean_scores[setting] = np.array([np.mean(scores or np.nan) for scores in final_scores])
    draw_suite(data_scores, mean_scores, output_directory / "suite.png")

    rows = []
    for task in tasks:
        cells = [format_suite_cell(curves[task, setting]) for setting in settings]
        rows.append([task.name, f"{task.data_score:.1f}", *cells])
    rows.append(["Mean", *(f"{scores.mean():.1f}" for scores in (data_scores, *mean_scores.values()))])
    for name, reference_scores in (("the data", data_scores), ("cloning", mean_scores["cloning"])):
        counts = [np.sum(scores < reference_scores - SCORE_MARGIN) for scores in mean_scores.values()]
        rows.append([f"Sets over {SCORE_MARGIN} below {name}", "", *map(str, counts)])
    return format_table(["Dataset", "Data", *settings], rows)
