"""Turns estimates into the entries of summary.json, a ranking, and the text that the command prints."""

import numpy as np

from algorithms.ope.evaluator import Evaluator, PolicyReplay
from algorithms.ope.evidence import Statistics
from algorithms.ope.intervals import CONFIDENCE, MAX_OUTSIDE_SHARE, GainEstimate
from envs.runs import Row

MEASURES = (  # The keys that every entry has, and that the ranking averages over seeds.
    "value",
    "gain",
    "gain_interval",
    "outside",
    "doubt",
    "termination_rate",
    "bellman_error",
    "true_value",
    "value_error",
)
NOTABLE_DISTANCE = 0.1  # Above this, `outside` or `doubt` is named as the reason for an unknown verdict.
MAX_PRINTED_COLUMN_COUNT = 6  # Of the observations, and of the actions. summary.json has them all.
ASSUMPTION = (
    "This assumes that the logged controller reacted to nothing but the logged observations, "
    "and that the plant, its disturbances and the reward stay as they were in the logs."
)


def create_entry(evaluator: Evaluator, replay: PolicyReplay, estimate: GainEstimate) -> Row:
    """A policy's measures, under the keys of summary.json."""
    return {
        "value": evaluator.behaviour_value + estimate.gain,
        "gain": estimate.gain,
        "gain_interval": [estimate.low, estimate.high],
        "outside": replay.outside,
        "doubt": replay.excess_disagreement,
        "termination_rate": replay.termination_rate,
    }


def get_unknown_reason(entry: Row) -> str:
    if not entry.get("gain_interval"):
        return "the fit went non-finite" if entry.get("diverged") else "only --method model gives an interval"
    if entry["outside"] > NOTABLE_DISTANCE:
        return f"the policy leaves the data, on {entry['outside']:.0%} of its steps"
    if entry["doubt"] > NOTABLE_DISTANCE:
        return "the policy goes where the logs are thin, and the models disagree there"
    return "the difference is too small for these logs to resolve"


def add_verdict(entry: Row, inconclusive_reason: str | None) -> Row:
    """The entry with its `verdict`, and the `reason` for an unknown one."""
    verdict = "unknown"
    if entry.get("gain_interval") and not inconclusive_reason:
        verdict = GainEstimate(entry["gain"], *entry["gain_interval"]).verdict
    if verdict == "better" and entry["outside"] > MAX_OUTSIDE_SHARE:  # Possible in a mean over seeds.
        verdict = "unknown"
    reason = inconclusive_reason or get_unknown_reason(entry)
    return entry | {"verdict": verdict, "reason": reason if verdict == "unknown" else None}


def rank_policies(entries: list[Row], inconclusive_reason: str | None) -> list[Row]:
    """For each alpha, the policies by their mean value over seeds, highest first. Evidence is the first seed's."""
    groups: dict[tuple[str, float], list[Row]] = {}
    for entry in entries:
        if not entry["diverged"]:
            groups.setdefault((entry["policy"], entry["alpha"]), []).append(entry)
    ranking = []
    for (policy, alpha), group in groups.items():
        names = [name for name in MEASURES if group[0].get(name) is not None]
        means = {name: np.mean([entry[name] for entry in group], axis=0).tolist() for name in names}
        entry = {"policy": policy, "alpha": alpha} | means | {"evidence": group[0].get("evidence")}
        ranking.append(add_verdict(entry, inconclusive_reason))
    return sorted(ranking, key=lambda entry: (entry["alpha"], -entry["value"]))


def format_label(entry: Row, ranking: list[Row]) -> str:
    has_several_alphas = len({other.get("alpha") for other in ranking}) > 1
    return f"{entry['policy']} (alpha {entry['alpha']:g})" if has_several_alphas else entry["policy"]


def select_columns(statistics: Statistics, logged_statistics: Statistics, count: int) -> list[str]:
    """The `count` columns whose mean and std differ most from the logs', in their own order."""

    def compute_shift(name: str) -> float:
        logged = logged_statistics[name]
        shift = sum(abs(statistics[name][key] - logged[key]) for key in ("mean", "std"))
        return shift / (logged["std"] or np.inf)

    selected = sorted(statistics, key=compute_shift, reverse=True)[:count]
    return [name for name in statistics if name in selected]


def format_statistics(statistics: Statistics, logged_statistics: Statistics, keys: tuple[str, ...]) -> list[str]:
    """The lines of a table whose cells read `policy (logs)`."""
    table = [["policy (logs)", *(key.replace("_", " ") for key in keys)]]
    for name in select_columns(statistics, logged_statistics, MAX_PRINTED_COLUMN_COUNT):
        table.append([name, *(f"{statistics[name][key]:.4g} ({logged_statistics[name][key]:.4g})" for key in keys)])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  " + "  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]


def format_evidence(evidence: Row, logged_evidence: Row) -> list[str]:
    """Both arguments are an `Evidence` as a dict."""
    obs_keys = ("mean", "std", "min", "max")
    action_keys = ("mean", "travel", "largest_step")
    lines = format_statistics(evidence["observations"], logged_evidence["observations"], obs_keys)
    return lines + format_statistics(evidence["actions"], logged_evidence["actions"], action_keys)


def format_verdict(label: str, entry: Row, summary: Row, confidence: float = CONFIDENCE) -> str:
    if entry["verdict"] == "unknown":
        headline = f"Whether {label} beats the logged controller is UNKNOWN: {entry['reason']}."
    else:
        headline = f"{label} is {entry['verdict'].upper()} than the logged controller."
    interval = ""
    if entry.get("gain_interval"):
        low, high = entry["gain_interval"]
        interval = f" ({confidence:.0%} interval {low:+.3g} to {high:+.3g})"
    lines = [f"Value {entry['value']:.4g}, a gain of {entry['gain']:+.3g}{interval}."]
    if entry["verdict"] == "better":
        lines.append(ASSUMPTION)
    if entry.get("termination_rate") is not None:
        lines.append(
            f"About {entry['termination_rate']:.0%} of its episodes terminate within {summary['horizon']} steps, "
            f"against {summary['behaviour_termination_rate']:.0%} in the logs."
        )
    if entry.get("bellman_error") is not None:
        lines.append(f"Its Bellman error is {entry['bellman_error']:.4g}.")
    if entry.get("true_value") is not None:
        lines.append(f"Rollouts in the env give a value of {entry['true_value']:.4g}.")
    if entry.get("evidence"):
        lines += format_evidence(entry["evidence"], summary["behaviour_evidence"])
    return "\n  ".join([headline, *lines])


def format_rare_rewards(evaluator: Evaluator) -> str:
    rare_rewards = evaluator.rare_rewards
    row = rare_rewards.rows[np.abs(rare_rewards.excess).argmax()]
    return (
        f"The models cannot predict {len(rare_rewards.rows):,} of the rewards; the largest error is on "
        f"{evaluator.dataset.transitions.reward[row]:.6g} in transition {row}. "
        "They count for each policy by how often it goes where they occurred."
    )
