"""A table's datasets, each with how to train and score on it."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from envs import datasets
from envs.rollout import D4RL_RETURNS

SUITE_STEPS = 40_000
SMALL_SUITE_STEPS = 10_000  # For sets whose names end in -10k.
EPISODE_COUNT = 10  # As in the paper. Locomotion episodes are long.
SHORT_EPISODE_COUNT = 50  # For a suite's other envs, whose returns vary more with the start.


@dataclass(frozen=True)
class Task:
    name: str
    dataset: str  # As --dataset takes it.
    env: str | None
    steps: int
    fingerprint: str  # Of the data and its scaling.
    byte_count: int
    has_env: bool
    episode_count: int = EPISODE_COUNT
    reference_returns: tuple[float, float] | None = None  # Those that score 0 and 100, in place of the env's own.
    data_score: float | None = None

    def get_metric(self, row: dict[str, Any]) -> str:
        """The entry of a row of metrics.jsonl that the table shows."""
        if not self.has_env:
            return "q"
        return "return" if self.reference_returns or row["score"] is None else "score"

    def compute_score(self, row: dict[str, Any]) -> float | None:
        value = row.get(self.get_metric(row))
        if value is None or self.reference_returns is None:
            return value
        low, high = self.reference_returns
        return 100 * (value - low) / (high - low)


def load_task(name: str, source: str, env: str | None, steps: int) -> Task:
    dataset = datasets.load(source, env)
    return Task(
        name=name,
        dataset=source,
        env=env,
        steps=steps,
        fingerprint=f"{dataset.compute_fingerprint()}-{dataset.lag_count}",
        byte_count=sum(column.nbytes for column in dataset.transitions),
        has_env=dataset.simulator is not None,
    )


def parse_task(text: str, steps: int) -> Task:
    """From DATASET or DATASET@ENV."""
    source = text
    env = None
    if "@" in text and not Path(text).exists():
        source, env = text.rsplit("@", 1)
    name = Path(source).stem if Path(source).exists() else source
    return load_task(name, source, env, steps)


def load_suite_task(directory: Path, name: str, steps: int | None) -> Task:
    """From NAME.json, and NAME.toml or else NAME.npz."""
    path = directory / f"{name}.json"
    try:
        description = json.loads(path.read_bytes())
        env = description["env"]
        low, high = description["ref"]
        data_score = description["score"]
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} must hold `env`, `ref` (two returns) and `score`: {error!r}") from error
    source = path.with_suffix(".toml")
    if not source.exists():
        source = path.with_suffix(".npz")
    default_steps = SMALL_SUITE_STEPS if name.endswith("-10k") else SUITE_STEPS
    task = load_task(name, str(source), env, steps or default_steps)
    episode_count = EPISODE_COUNT if env.split("-")[0] in D4RL_RETURNS else SHORT_EPISODE_COUNT
    return replace(task, episode_count=episode_count, reference_returns=(low, high), data_score=data_score)
