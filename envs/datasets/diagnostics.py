"""Measures what is in a dataset: its episodes, and how much its actions vary given the state."""

import math
from typing import NamedTuple

import numpy as np

from envs.datasets.dataset import Dataset
from envs.datasets.history import fit_ridge, gather_scaled_history

# Larger values of these four tighten the bound on the variation, and lengthen every load.
TRAIN_ROW_COUNT = 6000
TEST_ROW_COUNT = 1000
RANDOM_FEATURE_COUNT = 300
MAX_INPUT_SIZE = 128  # Wider observations are projected to this size.

COLUMN_SAMPLE_SIZE = 100_000  # For a column's quantiles and histogram: more are more exact, and slower.
MIN_ROW_COUNT = 200  # With fewer, the held-out error is too noisy to report.
FOLD_COUNT = 5  # One fold is held out.
PERIOD_COUNT = 20  # Where episodes are few: more periods mix the folds better, and have more boundaries that leak.
RIDGE_PENALTIES = (1e-7, 1e-3)  # The weak one recovers an exact law, and the strong one suits few rows.
MIN_UNSATURATED_ROW_COUNT = 10  # For a separate fit to the rows where an action is off its limits.
# An on-off controller is mispredicted by its whole range next to the switch, so the largest errors are trimmed.
TRIMMED_FRACTION = 0.02
TRIMMED_GAUSSIAN_VARIANCE = 0.873  # Of a standard normal, so trimmed.
DETERMINISTIC_SHARE = 0.05  # An action whose share is below this is as good as fixed by the state.
# Unless it is dithered: a slow drift can make a controller's std far larger than a useful dither. Dither makes up
# much of each step, and exceeds both the log's resolution and the noise of a rounded measurement times a gain.
MIN_DITHER_STEP_SHARE = 0.3
MIN_DITHER_SHARE = 0.02


class ActionVariation(NamedTuple):
    logged: np.ndarray  # The actions of held-out rows.
    predicted: np.ndarray  # From their states alone.
    share: np.ndarray  # For each action, the std that the state leaves unexplained, over the whole std.
    is_fixed: np.ndarray  # For each action, whether the state as good as determines it.

    @property
    def is_deterministic(self) -> bool:
        return bool(self.is_fixed.all())


class Column(NamedTuple):
    name: str
    values: np.ndarray


def name_columns(matrix: np.ndarray, names: tuple[str, ...], prefix: str) -> list[Column]:
    return [Column(names[index] if names else f"{prefix}_{index}", values) for index, values in enumerate(matrix.T)]


def get_action_columns(dataset: Dataset) -> list[Column]:
    return name_columns(dataset.transitions.action, dataset.scaling.action_names, "action")


def get_columns(dataset: Dataset) -> list[Column]:
    """The observations, then the actions, then the reward if there is one."""
    columns = name_columns(dataset.transitions.obs, dataset.scaling.obs_names, "obs") + get_action_columns(dataset)
    reward = dataset.transitions.reward
    return [*columns, Column("reward", reward)] if reward.any() else columns


def sample_values(values: np.ndarray) -> np.ndarray:
    if len(values) <= COLUMN_SAMPLE_SIZE:
        return values
    return values[np.random.default_rng(0).integers(len(values), size=COLUMN_SAMPLE_SIZE)]


def sum_by_episode(values: np.ndarray, episode_ends: np.ndarray) -> np.ndarray:
    return np.diff(np.cumsum(values, dtype=float)[episode_ends], prepend=0)


def split_train_test(dataset: Dataset, rows: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Rows from different episodes or periods, as a row's neighbours in time would give its action away."""
    rows = rng.choice(rows, min(len(rows), 2 * TRAIN_ROW_COUNT), replace=False)
    test_fold = FOLD_COUNT // 2
    episode_indices = np.searchsorted(dataset.start_rows, rows, side="right") - 1
    is_test = episode_indices % FOLD_COUNT == test_fold
    is_balanced = 0.5 < FOLD_COUNT * is_test.mean() < 2
    if len(dataset.start_rows) < 2 * FOLD_COUNT or not is_balanced:
        period_indices = rows.argsort().argsort() * PERIOD_COUNT // len(rows)
        is_test = period_indices % FOLD_COUNT == test_fold
    return rows[~is_test][:TRAIN_ROW_COUNT], rows[is_test][:TEST_ROW_COUNT]


def predict_ridge(inputs: np.ndarray, targets: np.ndarray, queries: np.ndarray, penalty: float) -> np.ndarray:
    input_mean = inputs.mean(axis=0)
    target_mean = targets.mean(axis=0)
    return target_mean + (queries - input_mean) @ fit_ridge(inputs - input_mean, targets - target_mean, penalty)


def predict_unsaturated(inputs: np.ndarray, action: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """One action's linear fit to the rows at which it is off its limits, as a clipped controller is linear there."""
    is_unsaturated = (action > action.min()) & (action < action.max())
    # With no saturation, one row holds each extreme, and the plain linear fit serves.
    if not MIN_UNSATURATED_ROW_COUNT < is_unsaturated.sum() < len(action) - 2:
        return np.full(len(queries), action.mean())
    return predict_ridge(inputs[is_unsaturated], action[is_unsaturated], queries, min(RIDGE_PENALTIES))


def predict_actions(
    inputs: np.ndarray, actions: np.ndarray, queries: np.ndarray, rng: np.random.Generator
) -> list[np.ndarray]:
    """The predictions of linear, clipped linear, random-feature and nearest-neighbour models."""
    input_size = inputs.shape[1]
    weight = rng.normal(0, input_size**-0.5, (input_size, RANDOM_FEATURE_COUNT))
    bias = rng.normal(size=RANDOM_FEATURE_COUNT)
    features = np.hstack([inputs, np.maximum(inputs @ weight + bias, 0)])
    query_features = np.hstack([queries, np.maximum(queries @ weight + bias, 0)])
    nearest_rows = (queries @ inputs.T - np.square(inputs).sum(axis=1) / 2).argmax(axis=1)
    return [
        *(predict_ridge(inputs, actions, queries, penalty) for penalty in RIDGE_PENALTIES),
        np.transpose([predict_unsaturated(inputs, action, queries) for action in actions.T]),
        *(predict_ridge(features, actions, query_features, penalty) for penalty in RIDGE_PENALTIES),
        actions[nearest_rows],
    ]


def compute_state_inputs(dataset: Dataset, rows: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """The standardised observations, and also the same with their lags where the dataset has a history."""
    obs = dataset.transitions.obs[rows].astype(float)
    obs = (obs - obs.mean(axis=0)) / np.where(np.ptp(obs, axis=0) > 0, obs.std(axis=0), 1)
    if obs.shape[1] > MAX_INPUT_SIZE:
        obs = obs @ rng.normal(0, obs.shape[1] ** -0.5, (obs.shape[1], MAX_INPUT_SIZE))
    lag_count = dataset.scaling.obs_lag_count
    if not lag_count:
        return [obs]
    history = gather_scaled_history(dataset.transitions, dataset.step_indices, dataset.scaling, rows, lag_count)
    return [obs, np.hstack([obs, history.reshape(len(rows), -1)])]


def has_dither(dataset: Dataset, rows: np.ndarray, error_std: np.ndarray) -> np.ndarray:
    """For each action, whether its unexplained part is too large to come from rounding. `rows` start no episode."""
    action = dataset.transitions.action[rows]
    step_std = (action - dataset.transitions.action[rows - 1]).std(axis=0)
    gaps = np.diff(np.sort(action, axis=0), axis=0)
    resolution = gaps.min(axis=0, where=gaps > 0, initial=np.inf)
    noise_floor = np.maximum(resolution, MIN_DITHER_SHARE * action.std(axis=0))
    return (error_std > MIN_DITHER_STEP_SHARE * step_std) & (error_std > noise_floor)


def compute_action_variation(dataset: Dataset) -> ActionVariation | None:
    """Predict held-out actions from their states, which include the history. None if there are too few rows.

    The error of the best of a few simple models is an upper bound on the behaviour policy's noise.
    """
    has_history = dataset.scaling.obs_lag_count > 0
    # An episode's first row has no history, so its action would look random whatever the controller.
    usable_rows = np.flatnonzero(dataset.step_indices) if has_history else np.arange(dataset.row_count)
    if len(usable_rows) < MIN_ROW_COUNT:
        return None
    rng = np.random.default_rng(0)
    train_rows, test_rows = split_train_test(dataset, usable_rows, rng)
    rows = np.append(train_rows, test_rows)
    train_actions = dataset.transitions.action[train_rows].astype(float)
    test_actions = dataset.transitions.action[test_rows]
    predictions = []
    for inputs in compute_state_inputs(dataset, rows, rng):
        train_inputs, test_inputs = np.split(inputs, [len(train_rows)])
        predictions += predict_actions(train_inputs, train_actions, test_inputs, rng)

    actions = np.vstack([train_actions, test_actions])
    candidates = np.clip(predictions, actions.min(axis=0), actions.max(axis=0))
    squared_errors = np.sort(np.square(candidates - test_actions), axis=1)
    trimmed_errors = squared_errors[:, : -math.ceil(TRIMMED_FRACTION * len(test_rows))]
    error_stds = np.sqrt(trimmed_errors.mean(axis=1) / TRIMMED_GAUSSIAN_VARIANCE)  # (models, actions)
    error_std = error_stds.min(axis=0)
    best_predictions = candidates[error_stds.argmin(axis=0), :, np.arange(dataset.action_size)].T

    action_std = actions.std(axis=0)
    share = np.divide(error_std, action_std, out=np.zeros_like(action_std), where=action_std > 0)
    is_fixed = share < DETERMINISTIC_SHARE
    if has_history:
        is_fixed &= ~has_dither(dataset, rows, error_std)
    return ActionVariation(test_actions, best_predictions, share.clip(max=1), is_fixed)


def format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def describe_action_variation(variation: ActionVariation | None) -> str:
    if variation is None:
        return "too few rows to tell how much the actions vary"
    if variation.is_deterministic:
        return "the state fixes the actions: logs from a deterministic controller cannot support an improvement"
    return f"given the state, actions keep up to {variation.share.mean():.0%} of their spread"


def describe_history(dataset: Dataset) -> str:
    lag_count = dataset.scaling.obs_lag_count
    if not lag_count:
        return "no history"
    return f"the state includes a history of {format_count(lag_count, 'step')}"


def format_summary_line(dataset: Dataset) -> str:
    episode_count = len(dataset.start_rows)
    reward = dataset.transitions.reward
    terminal_count = dataset.transitions.terminal.sum()
    size = (
        f"{dataset.row_count:,} transitions in {format_count(episode_count, 'episode')} ({terminal_count:,} terminal)"
    )
    returns = f"mean return {reward.sum(dtype=float) / episode_count:.5g}" if reward.any() else "no reward"
    variation = describe_action_variation(compute_action_variation(dataset))
    return "; ".join([f"{size}, {returns}", describe_history(dataset), variation, *dataset.notes])
