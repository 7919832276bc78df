"""How often a policy's `outside` flag fires on held-out episodes of each dataset of a suite, and on shifted ones."""

from pathlib import Path

import numpy as np
import tyro

from algorithms.table.reports import format_table
from envs import datasets
from envs.datasets import Transitions
from envs.datasets.dataset import create_dataset

FOLD_COUNT = 5
HELD_OUT_FOLD = 2
SAMPLE_SIZE = 5000  # Resolves a rate to about half a percent.


def compute_outside_rates(path: Path) -> dict[str, float]:
    dataset = datasets.load(path, history=0)
    episode_of_row = np.cumsum(dataset.episode_ends) - dataset.episode_ends
    is_held_out = episode_of_row % FOLD_COUNT == HELD_OUT_FOLD
    transitions = Transitions._make(column[~is_held_out] for column in dataset.transitions)
    training_data = create_dataset(transitions, dataset.episode_ends[~is_held_out], history=0)

    rng = np.random.default_rng(0)
    obs = training_data.scaling.scale_obs(rng.choice(dataset.transitions.obs[is_held_out], SAMPLE_SIZE))
    shifted_features = rng.integers(dataset.obs_size, size=SAMPLE_SIZE)
    shift = np.eye(dataset.obs_size)[shifted_features] * rng.choice([-1, 1], (SAMPLE_SIZE, 1))
    cases = {
        "Held-out episodes": obs,
        "One feature off by 1 std": obs + shift,
        "One feature off by 3 stds": obs + 3 * shift,
        "Every feature off by 1 std": obs + 1,
    }
    return {name: 1 - training_data.support.contains(case_obs).mean() for name, case_obs in cases.items()}


def main(suite: Path) -> None:
    results = [compute_outside_rates(path) for path in sorted(suite.glob("*.npz"))]
    rows = []
    for name in results[0]:
        rates = [result[name] for result in results]
        rows.append([name, f"{np.median(rates):.1%}", f"{min(rates):.1%}", f"{max(rates):.1%}"])
    print(format_table(["Observations", "Median", "Lowest", "Highest"], rows))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
