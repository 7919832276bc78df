"""What a baseline needs to be a table's algorithm: the training scripts' flags, and their metrics.jsonl."""

from dataclasses import dataclass
from pathlib import Path

from envs.datasets import Dataset
from envs.files import open_atomic
from envs.policy import Policy
from envs.runs import Row
from envs.runs.checkpoint import format_rows


@dataclass(frozen=True)
class Args:
    dataset: str  # As the training scripts take it
    out: Path  # Receives metrics.jsonl and the last policy
    env: str | None = None  # Gymnasium id to evaluate in, for data that names none
    seed: int = 0  # Of the initial weights and the batches
    steps: int = 40_000  # The number of critic updates that the baseline is compared with
    eval_every: int = 10_000  # Steps between evaluations
    eval_episodes: int = 10  # Episodes in an evaluation


def evaluate_policy(args: Args, dataset: Dataset, policy: Policy) -> Row:
    if dataset.simulator is None:
        return {"return": None, "score": None}
    episodes = dataset.simulator.rollout(policy, args.eval_episodes)
    return dataset.simulator.compute_metrics(episodes)


def save_results(args: Args, dataset: Dataset, rows: list[Row], policies: list[Policy]) -> None:
    """Writes each row, which holds at least `step`, with the metrics of its policy."""
    evaluated_rows = [
        row | {"diverged": False} | evaluate_policy(args, dataset, policy)
        for row, policy in zip(rows, policies, strict=True)
    ]
    args.out.mkdir(parents=True, exist_ok=True)
    policies[-1].save(args.out / "policy-0.safetensors")
    with open_atomic(args.out / "metrics.jsonl") as file:
        file.write(format_rows(evaluated_rows).encode())
