"""Fits the encoder that whitens a dataset's lags."""

import numpy as np

from envs.datasets.transitions import Transitions
from envs.history import HistoryEncoder
from envs.scaling import Scaling

MAX_HISTORY_SIZE = 2048  # Lags times columns. The encoder's size grows with its square.
FIT_SIZE = 2**22  # Numbers in the sample that fits the encoder: more cover rarer events, and take longer.
REGRESSION_PENALTY = 1e-4  # Keeps nearly collinear observations from getting large, opposite weights.
MIN_ACTION_STD = 1e-4  # In network units. An action that varies less is constant.
# Both in units of a column's std. A combination of lags that varies less than the first is an exact relation, such as
# a PI law, plus rounding error. The second caps the gain of the others: a lower cap resolves finer detail, and
# magnifies a departure from the logs more.
MIN_COMPONENT_STD = 0.003
WHITENING_FLOOR = 0.01


def gather_scaled_history(
    transitions: Transitions, step_indices: np.ndarray, scaling: Scaling, rows: np.ndarray, lag_count: int
) -> np.ndarray:
    """The `lag_count` rows before each of `rows`, oldest first, repeating an episode's first row as padding."""
    lag_rows = rows[:, None] - np.minimum(np.arange(lag_count, 0, -1), step_indices[rows, None])
    past_obs = scaling.scale_obs(transitions.obs[lag_rows])
    past_actions = scaling.scale_action(transitions.action[lag_rows])
    return np.concatenate([past_obs, past_actions], axis=-1, dtype=float)


def fit_history_encoder(
    transitions: Transitions, step_indices: np.ndarray, scaling: Scaling, lag_count: int
) -> HistoryEncoder:
    """With a `lag_count` of 0 it encodes only the previous action, which `max_action_change` needs."""
    obs_size = transitions.obs.shape[1]
    action_size = transitions.action.shape[1]
    row_size = obs_size + action_size
    if lag_count * row_size > MAX_HISTORY_SIZE:
        raise ValueError(
            f"history = {lag_count} on {row_size} columns gives {lag_count * row_size:,} inputs, and the limit is "
            f"{MAX_HISTORY_SIZE:,}; set `history` to at most {MAX_HISTORY_SIZE // row_size}"
        )
    rows = np.flatnonzero(step_indices)
    if not len(rows):
        raise ValueError("`history` and `max_action_change` need consecutive rows, but every episode has only one")
    column_count = row_size if lag_count else action_size
    lag_count = max(lag_count, 1)
    sample_size = min(len(rows), FIT_SIZE // (lag_count * row_size))
    rows = np.random.default_rng(0).choice(rows, sample_size, replace=False)
    obs = scaling.scale_obs(transitions.obs[rows]).astype(float)
    history = gather_scaled_history(transitions, step_indices, scaling, rows, lag_count)[..., -column_count:]

    std = np.ones(column_count)  # The observations are standardised already.
    action_std = history[:, -1, -action_size:].std(axis=0)
    std[-action_size:] = np.where(action_std > MIN_ACTION_STD, action_std, 1)

    lags = history.reshape(sample_size, -1)
    regression = fit_ridge(obs - obs.mean(axis=0), lags - lags.mean(axis=0), REGRESSION_PENALTY)
    residual = lags - obs @ regression
    mean = residual.mean(axis=0)
    standardised = (residual - mean) / np.tile(std, lag_count)
    variances, directions = np.linalg.eigh(standardised.T @ standardised / sample_size)
    is_kept = variances > MIN_COMPONENT_STD**2
    whitening = directions[:, is_kept] / np.sqrt(variances[is_kept] + WHITENING_FLOOR**2)
    arrays = (mean.reshape(lag_count, column_count), regression, std, whitening)
    return HistoryEncoder(*(np.ascontiguousarray(array, np.float32) for array in arrays))


def fit_ridge(inputs: np.ndarray, targets: np.ndarray, penalty: float) -> np.ndarray:
    """The weights for centred data. The system solved is the smaller of the primal and the dual."""
    row_count, input_size = inputs.shape
    if input_size <= row_count:
        return np.linalg.solve(inputs.T @ inputs + penalty * row_count * np.eye(input_size), inputs.T @ targets)
    return inputs.T @ np.linalg.solve(inputs @ inputs.T + penalty * row_count * np.eye(row_count), targets)
