"""Decides whether the state needs earlier observations and actions, and how many.

Regressions predict the observation's change and the action from random ReLU features of the current observation, and
linearly from a growing number of lags. A lower error for the change is no evidence alone: on a fully observed robot,
lags also make up for what the random features miss.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg

from envs.datasets.history import MAX_HISTORY_SIZE, gather_scaled_history
from envs.datasets.transitions import Transitions
from envs.scaling import Scaling

# Larger values of these four find weaker and later effects, and lengthen every load.
SAMPLE_SIZE = 6000
MAX_LAG_COUNT = 48
MAX_LAG_INPUT_COUNT = 640  # Lags times columns.
MAX_RANDOM_FEATURE_COUNT = 100

MIN_SAMPLE_SIZE = 200  # With fewer rows, the errors are too noisy to compare.
ROWS_PER_LAG_INPUT = 5  # These two keep a regression on few rows from fitting their noise.
ROWS_PER_RANDOM_FEATURE = 40
RIDGE_PENALTY = 1e-7  # Just enough to factorise exactly collinear lags.
MIN_STD = 1e-5  # In network units. A column that varies less is constant.
ERROR_FLOOR = 0.01  # Of a target's variance. Removing an error that is this small is no gain.

# A ratio is an error with some inputs over the error without them. Higher thresholds give history to more datasets.
SLIGHT_GAIN_RATIO = 0.9
MODERATE_GAIN_RATIO = 0.75  # Lags that average out dominant sensor noise give about 0.5.
LARGE_GAIN_RATIO = 0.5
MEMORY_RATIO = 0.4  # For an action. PI controllers give under 0.3, and smooth memoryless policies over 0.6.
SIGNIFICANT_T_VALUE = 6  # Far beyond chance, as thousands of weights are tested and the errors have heavy tails.
DEAD_TIME_FACTOR = 3  # How much clearer a lagged action's effect must be than the current action's.

EXPLAINED_GAIN_SHARE = 0.95  # The lags kept give this share of the gain of all lags; the rest would mostly add noise.
EXTRA_LAG_COUNT = 2  # A margin, since too few lags lose control of the plant and too many only slow learning.
MIN_LAG_COUNT = 8  # Enough to average sensor noise out of a slope.


class LagEvidence(NamedTuple):
    """Errors are shares of their target's variance, plus ERROR_FLOOR. Index 0 of a lag axis is the current row."""

    change_error_without_action: np.ndarray  # (obs_size,)
    change_errors: np.ndarray  # (lags + 1, obs_size)
    action_errors: np.ndarray  # (lags + 1, action_size)
    action_t_values: np.ndarray  # (lags + 1, action_size): the largest over the observations.

    @property
    def change_ratios(self) -> np.ndarray:
        return self.change_errors.min(axis=0) / self.change_errors[0]

    @property
    def immediate_effect_ratio(self) -> float:
        """For the observation on which the current action has the clearest effect."""
        return float((self.change_errors[0] / self.change_error_without_action).min())

    def has_confounding(self) -> bool:
        """The controller has memory, such as an integrator, and the current row does not show the plant's response."""
        has_memory = (self.action_errors.min(axis=0) < MEMORY_RATIO * self.action_errors[0]).any()
        do_lags_help = self.change_ratios.min() < SLIGHT_GAIN_RATIO
        return bool(has_memory and (do_lags_help or self.immediate_effect_ratio > LARGE_GAIN_RATIO))

    def has_dead_time(self) -> bool:
        """Some action has a clear effect later, and little at once."""
        threshold = np.maximum(SIGNIFICANT_T_VALUE, DEAD_TIME_FACTOR * self.action_t_values[0])
        return bool((self.action_t_values[1:] > threshold).any())

    def has_slow_response(self) -> bool:
        """One step shows no effect of any action, as under sensor noise, yet lags predict the observations."""
        return bool(self.immediate_effect_ratio > SLIGHT_GAIN_RATIO and self.change_ratios.min() < MODERATE_GAIN_RATIO)

    def has_hidden_state(self) -> bool:
        """Lags greatly improve the prediction of every observation that can be predicted at all."""
        is_predictable = self.change_errors.min(axis=0) < LARGE_GAIN_RATIO
        return bool(is_predictable.any() and (self.change_ratios[is_predictable] < LARGE_GAIN_RATIO).all())

    def needs_history(self) -> bool:
        return self.has_confounding() or self.has_dead_time() or self.has_slow_response() or self.has_hidden_state()

    def count_useful_lags(self) -> int:
        gains = np.log(self.change_errors[0] / self.change_errors).sum(axis=1)
        sufficient_lag = np.argmax(gains >= EXPLAINED_GAIN_SHARE * gains.max())
        significant_lags = np.flatnonzero((self.action_t_values > SIGNIFICANT_T_VALUE).any(axis=1))
        return int(significant_lags.max(initial=sufficient_lag))


def standardise(values: np.ndarray) -> np.ndarray:
    """A constant column becomes zero."""
    std = values.std(axis=0, dtype=float)
    return (values - values.mean(axis=0, dtype=float)) / np.where(std > MIN_STD, std, np.inf)


def add_random_features(inputs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    row_count, input_size = inputs.shape
    feature_count = min(MAX_RANDOM_FEATURE_COUNT, row_count // ROWS_PER_RANDOM_FEATURE)
    weight = rng.normal(0, input_size**-0.5, (input_size, feature_count))
    features = np.maximum(inputs @ weight + rng.normal(size=feature_count), 0)
    return np.hstack([inputs, features - features.mean(axis=0)])


class NestedRegression:
    """Least squares on every prefix of the inputs at once, from one Cholesky factorisation."""

    def __init__(self, covariance: np.ndarray, inputs: np.ndarray, targets: np.ndarray, row_count: int) -> None:
        """`inputs` and `targets` are indices into `covariance`. Targets have a variance of 1, or are constant."""
        self.row_count = row_count
        self.factor = np.linalg.cholesky(covariance[np.ix_(inputs, inputs)] + RIDGE_PENALTY * np.eye(len(inputs)))
        self.projections = scipy.linalg.solve_triangular(self.factor, covariance[np.ix_(inputs, targets)], lower=True)

    def compute_errors(self) -> np.ndarray:
        """Row i holds each target's residual variance given inputs 0 to i, corrected for the degrees of freedom."""
        is_independent = np.square(self.factor.diagonal()) > MIN_STD
        free_share = 1 - np.cumsum(is_independent) / self.row_count
        residual_variance = 1 - np.cumsum(np.square(self.projections), axis=0)
        return residual_variance / free_share[:, None] + ERROR_FLOOR

    def compute_t_values(self, positions: np.ndarray) -> np.ndarray:
        """The weights of the inputs at `positions`, given all inputs, in standard errors."""
        inverse_columns = scipy.linalg.solve_triangular(self.factor, np.eye(len(self.factor))[:, positions], lower=True)
        weights = inverse_columns.T @ self.projections
        variances = np.outer(np.square(inverse_columns).sum(axis=0), self.compute_errors()[-1]) / self.row_count
        return np.abs(weights) / np.sqrt(variances)


def compute_lag_evidence(
    transitions: Transitions, step_indices: np.ndarray, scaling: Scaling, rows: np.ndarray, lag_count: int
) -> LagEvidence:
    rng = np.random.default_rng(0)
    obs = scaling.scale_obs(transitions.obs[rows])
    change = standardise(scaling.scale_obs(transitions.next_obs[rows]) - obs)
    obs = standardise(obs)
    action = standardise(scaling.scale_action(transitions.action[rows]))
    history = gather_scaled_history(transitions, step_indices, scaling, rows, lag_count)
    blocks = [
        add_random_features(obs, rng),
        action,
        standardise(history[:, ::-1].reshape(len(rows), -1)),  # Newest first, so that a prefix is a shorter history.
        change,
    ]
    columns = np.hstack(blocks)
    covariance = columns.T @ columns / len(rows)
    block_ends = np.cumsum([block.shape[1] for block in blocks])
    obs_inputs, action_inputs, lag_inputs, change_targets = np.split(np.arange(block_ends[-1]), block_ends[:-1])

    dynamics = NestedRegression(covariance, np.arange(change_targets[0]), change_targets, len(rows))
    behaviour = NestedRegression(covariance, np.hstack([obs_inputs, lag_inputs]), action_inputs, len(rows))
    row_size = history.shape[-1]
    lagged_actions = lag_inputs.reshape(lag_count, row_size)[:, obs.shape[1] :]
    t_values = dynamics.compute_t_values(np.append(action_inputs, lagged_actions))
    dynamics_errors = dynamics.compute_errors()
    return LagEvidence(
        change_error_without_action=dynamics_errors[obs_inputs[-1]],
        change_errors=dynamics_errors[action_inputs[-1] :: row_size],
        action_errors=behaviour.compute_errors()[obs_inputs[-1] :: row_size],
        action_t_values=t_values.max(axis=1).reshape(lag_count + 1, -1),
    )


def detect_lag_count(transitions: Transitions, step_indices: np.ndarray, scaling: Scaling) -> int:
    """0 where the current observation is enough, or where the data is too small or too wide to tell."""
    rows = np.flatnonzero(
        (step_indices > 0) & ~transitions.terminal
    )  # A terminal row's next observation may be filler.
    rows = np.random.default_rng(0).choice(rows, min(len(rows), SAMPLE_SIZE), replace=False)
    row_size = transitions.obs.shape[1] + transitions.action.shape[1]
    longest_history = int(step_indices.max())
    input_count = min(MAX_LAG_INPUT_COUNT, len(rows) // ROWS_PER_LAG_INPUT)
    tested_lag_count = min(MAX_LAG_COUNT, input_count // row_size, longest_history)
    if len(rows) < MIN_SAMPLE_SIZE or tested_lag_count == 0:
        return 0
    evidence = compute_lag_evidence(transitions, step_indices, scaling, rows, tested_lag_count)
    if not evidence.needs_history():
        return 0
    lag_count = max(evidence.count_useful_lags() + EXTRA_LAG_COUNT, MIN_LAG_COUNT)
    return min(lag_count, longest_history, MAX_HISTORY_SIZE // row_size)
