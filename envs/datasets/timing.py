"""Refuses transitions whose action or reward fits a neighbouring step far better than its own."""

import numpy as np

from envs.datasets.alignment import get_offsets, get_reward_formula, is_confined_to
from envs.datasets.fields import Field
from envs.datasets.logs import Log
from envs.datasets.segmentation import Segments
from envs.datasets.settings import Settings
from envs.datasets.transitions import Transitions, sample_rows

SAMPLE_SIZE = 2000  # Steps in each regression. More would sharpen it little, and slow every load.
MIN_SAMPLE_SIZE = 60
MAX_FEATURE_COUNT = 64  # Of the observations, and of the actions.
MIN_ROWS_PER_INPUT = 5
RIDGE_PENALTY = 1e-3

# The actions are late if the previous observation explains this share of what the row's own leaves unexplained,
MIN_BACKWARD_SHARE = 0.25
# and the next observation explains under this fraction of that share,
MAX_FORWARD_RATIO = 0.5
# unless the previous action removes this share of the rest, as it does for a controller with an integrator.
MAX_INTEGRATOR_SHARE = 0.5
MIN_RESIDUAL_VARIANCE = 1e-3  # Below this, an action is a function of its own row's observation.
ERROR_FLOOR = 1e-9  # Keeps ratios of exact fits defined.

MAX_NONLINEAR_FEATURE_COUNT = 150
HINGE_KNOTS = (-1.0, 0.0, 1.0)  # In standard deviations.
CLIP_QUANTILE = 0.01  # Rewards are clipped to this quantile at each end, so that a few fines do not decide a fit.
RESIDUAL_CAP_QUANTILE = 0.95  # A few rows on which a fit extrapolates must not decide a comparison.
# Errors of the reward are shares of its variance, each row's capped at 1, so that a fit of noise has about 0.5.
MAX_EXPLAINED_ERROR = 0.15  # A fit with more error is no evidence.
MIN_OWN_ERROR = 5e-4  # A reward that its own step explains better than this is not shifted.
MAX_ERROR_RATIO = 0.35  # A neighbouring step must leave this much less error than the reward's own.
ERROR_TOLERANCE = 0.03  # Fits that differ by less are equally good.
MAX_NEXT_OBS_RATIO = 0.7  # A reward depends on the next observation if that leaves this much less error.
SIMILAR_REWARD_QUANTILE = 0.25  # A first reward of 0 is credible if similar rows' rewards are among these smallest.


def select_inner_rows(transitions: Transitions, episode_ends: np.ndarray) -> np.ndarray:
    """A sample of the transitions that have a non-terminal neighbour on each side, in the same episode."""
    is_inner = ~episode_ends & ~np.roll(episode_ends, 1) & ~np.roll(transitions.terminal, -1)
    return sample_rows(np.flatnonzero(is_inner), SAMPLE_SIZE)


def standardize(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The leading features of those rows, with mean 0 and standard deviation 1."""
    sample = values[rows, :MAX_FEATURE_COUNT].astype(float)
    spread = sample.std(axis=0)
    return (sample - sample.mean(axis=0)) / np.where(spread > 0, spread, 1)


def compute_squared_residuals(targets: np.ndarray, *input_blocks: np.ndarray) -> np.ndarray:
    """The squared leave-one-out residuals of a ridge regression."""
    inputs = np.hstack([np.ones((len(targets), 1)), *input_blocks])
    projected = inputs @ np.linalg.inv(inputs.T @ inputs + RIDGE_PENALTY * np.eye(inputs.shape[1]))
    leverage = np.einsum("ij,ij->i", inputs, projected)
    residuals = targets - projected @ (inputs.T @ targets)
    return np.square(residuals / (1 - leverage[:, None]))


def compute_errors(targets: np.ndarray, *input_blocks: np.ndarray) -> np.ndarray:
    """For each target, the share of its variance that a linear fit leaves on held-out rows."""
    return compute_squared_residuals(targets, *input_blocks).mean(axis=0) + ERROR_FLOOR


def are_actions_late(transitions: Transitions, rows: np.ndarray) -> bool:
    """Whether each row's action explains the change into its observation, and not the change after it."""
    previous_obs = standardize(transitions.obs, rows - 1)
    obs = standardize(transitions.obs, rows)
    next_obs = standardize(transitions.next_obs, rows)
    previous_action = standardize(transitions.action, rows - 1)
    action = standardize(transitions.action, rows)
    if len(rows) < MIN_ROWS_PER_INPUT * (2 * obs.shape[1] + action.shape[1]):
        return False
    own_errors = compute_errors(action, obs)
    is_varied = own_errors > MIN_RESIDUAL_VARIANCE
    if not is_varied.any():
        return False
    action = action[:, is_varied]
    own_errors = own_errors[is_varied]

    backward_errors = compute_errors(action, obs, previous_obs)
    backward_share = np.mean(1 - backward_errors / own_errors)
    forward_share = np.mean(1 - compute_errors(action, obs, next_obs) / own_errors)
    if backward_share < MIN_BACKWARD_SHARE or forward_share > MAX_FORWARD_RATIO * backward_share:
        return False
    integrator_share = np.mean(1 - compute_errors(action, obs, previous_obs, previous_action) / backward_errors)
    if integrator_share > MAX_INTEGRATOR_SHARE:
        return False

    # A controller with a delay also depends on the previous observation, but explains only the steps of its setpoint.
    has_changed = transitions.obs[rows, :MAX_FEATURE_COUNT] != transitions.obs[rows - 1, :MAX_FEATURE_COUNT]
    measurements = obs[:, has_changed.mean(axis=0) > 0.5]
    error_ratios = compute_errors(measurements, previous_obs, action) / compute_errors(measurements, previous_obs)
    return bool(np.any(1 - error_ratios > MIN_BACKWARD_SHARE))


def expand_features(inputs: np.ndarray) -> np.ndarray:
    """The inputs, then hinges of each, then random ReLU features, for as many as the number of rows allows."""
    feature_count = min(len(inputs) // MIN_ROWS_PER_INPUT, MAX_NONLINEAR_FEATURE_COUNT)
    hinges = [np.maximum(inputs - knot, 0) for knot in HINGE_KNOTS]
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(inputs.shape[1], feature_count)) / np.sqrt(inputs.shape[1])
    random_features = np.maximum(inputs @ weights + rng.normal(size=feature_count), 0)
    return np.hstack([inputs, *hinges, random_features])[:, :feature_count]


def compute_reward_error(rewards: np.ndarray, sources: list[np.ndarray], rows: np.ndarray) -> float:
    """The error of `rewards`, as fitted to the rows `rows` of each of `sources`."""
    clipped = rewards.clip(*np.quantile(rewards, [CLIP_QUANTILE, 1 - CLIP_QUANTILE]))
    if not np.ptp(clipped):
        return 1.0
    targets = (clipped - clipped.mean(dtype=float)) / clipped.std(dtype=float)
    inputs = np.hstack([standardize(source, rows) for source in sources])
    squared_residuals = compute_squared_residuals(targets[:, None], expand_features(inputs))
    cap = min(1.0, np.quantile(squared_residuals, RESIDUAL_CAP_QUANTILE))
    return float(squared_residuals.clip(max=cap).mean())


def does_reward_follow_next_obs(transitions: Transitions, rows: np.ndarray) -> bool:
    """If so, a row's observation precedes its step, whatever a controller's derivative term makes it look like."""
    obs, action, reward, next_obs, _ = transitions
    error_with = compute_reward_error(reward[rows], [obs, action, next_obs], rows)
    error_without = compute_reward_error(reward[rows], [obs, action], rows)
    return error_with < MAX_NEXT_OBS_RATIO * error_without


def has_placeholder_first_rewards(segments: Segments) -> bool:
    """Whether each episode's first reward is blank, or is 0 although its observation calls for another."""
    columns = segments.columns
    is_placeholder = (columns.reward == 0) | np.isnan(columns.reward)
    first_rows = np.flatnonzero(np.roll(segments.ends, 1) & columns.is_observed)
    if not is_placeholder[0]:
        first_rows = first_rows[1:]  # The log may start in mid-episode.
    if len(first_rows) < 2 or not is_confined_to(is_placeholder, first_rows):
        return False
    if np.isnan(columns.reward[first_rows]).all():
        return True
    # An episode that starts on its target may truly earn 0. Then the most similar later rows earn nearly 0.
    first_rows = sample_rows(first_rows, MIN_SAMPLE_SIZE)
    later_rows = sample_rows(np.flatnonzero(columns.is_observed & ~is_placeholder), SAMPLE_SIZE)
    first_obs, later_obs = np.split(standardize(columns.obs, np.append(first_rows, later_rows)), [len(first_rows)])
    distances = np.square(first_obs[:, None] - later_obs).sum(axis=2)
    later_rewards = np.abs(columns.reward[later_rows])
    similar_rewards = later_rewards[distances.argmin(axis=1)]
    return bool(np.median(similar_rewards) > np.quantile(later_rewards, SIMILAR_REWARD_QUANTILE))


def detect_reward_offset(transitions: Transitions, rows: np.ndarray, has_placeholders: bool) -> int:
    """1 if the rewards come a row late, -1 if they come a row early, and otherwise 0."""
    obs, action, reward, next_obs, _ = transitions
    rewards = reward[rows]
    errors = {offset: compute_reward_error(rewards, [obs, action, next_obs], rows - offset) for offset in (-1, 0, 1)}
    offset = 1 if errors[1] <= errors[-1] else -1
    if errors[offset] < min(MAX_EXPLAINED_ERROR, MAX_ERROR_RATIO * errors[0]):
        # A reward of the one observation that both steps share fits either, and then differs only by chance.
        own_error = min(errors[0], compute_reward_error(rewards, [obs if offset > 0 else next_obs], rows))
        if own_error > MIN_OWN_ERROR and errors[offset] < MAX_ERROR_RATIO * own_error:
            return offset
    # So a late reward of the next observation equals a timely reward of the current one, except in the first rows.
    return int(has_placeholders and errors[1] < min(MAX_EXPLAINED_ERROR, errors[0] + ERROR_TOLERANCE))


def check_timing(
    transitions: Transitions, episode_ends: np.ndarray, segments: Segments, log: Log, settings: Settings
) -> None:
    """An offset that the settings give, even 0, is taken as confirmed."""
    rows = select_inner_rows(transitions, episode_ends)
    if len(rows) < MIN_SAMPLE_SIZE:
        return
    offsets = settings.row_offsets
    has_reward_column = Field.REWARD in log.raw.selection.names and get_reward_formula(log) is None
    may_be_late = offsets.obs is None and offsets.action is None and are_actions_late(transitions, rows)
    if may_be_late and not (has_reward_column and does_reward_follow_next_obs(transitions, rows)):
        raise ValueError(
            f"{log.format_label(Field.ACTION)} explains the change into each row's observation, not the change after "
            "it. In a TOML file, set row_offsets = { observations = -1 } if each row holds the observation after its "
            "action, or { observations = 0 } if the rows are right"
        )
    if offsets.reward is not None or not has_reward_column:
        return
    has_placeholders = get_offsets(settings)[1] == 0 and has_placeholder_first_rewards(segments)
    offset = detect_reward_offset(transitions, rows, has_placeholders)
    if offset:
        neighbour, timing = ("above", "late") if offset > 0 else ("below", "early")
        raise ValueError(
            f"{log.format_label(Field.REWARD)} fits the step {neighbour} its row. In a TOML file, set row_offsets = "
            f"{{ reward = {offset} }} if it comes a row {timing}, or {{ reward = 0 }} if the rows are right"
        )
