"""The discount, the prior mean and the scale of values, exactly as the training scripts define them."""

import numpy as np

from envs.datasets import Dataset

MAZE_DISCOUNT = 0.9  # Section 4.1.
MIN_DISCOUNT = 0.99  # A short horizon is easier to learn.
MAX_DISCOUNT = 0.997  # A long horizon sees a late failure.
RARE_REWARD_QUANTILE = 1e-3  # Rewards below this quantile count once in the least return, not for ever.
VALUE_SCALE_FRACTION = 0.1  # States' values spread far less than a reward's spread would if it lasted for ever.
SUFFICIENT_ROW_COUNT = 200_000  # More rows of one policy say no more about other actions.
DENSITY_BANDWIDTH = 0.25  # In stds: the lengthscale of the paper's GP.
DENSITY_QUERY_COUNT = 256  # States at which the density is estimated: accuracy against start-up time.
DENSITY_BLOCK_SIZE = 4096  # Rows compared with them at a time, to bound memory.


def choose_discount(dataset: Dataset, plain: bool = False) -> float:
    """Extends the horizon to the episodes that terminate, so that a policy cannot trade a late failure for speed."""
    shortest = MAZE_DISCOUNT if dataset.is_maze else MIN_DISCOUNT
    if plain:
        return shortest
    lengths = np.diff(dataset.start_rows, append=dataset.row_count)
    terminated = dataset.transitions.terminal[dataset.episode_ends]
    horizon = max(float(np.average(lengths * terminated, weights=lengths)), 1)
    return float(np.clip(round(1 - 1 / horizon, 4), shortest, MAX_DISCOUNT))


def compute_least_return(dataset: Dataset, gamma: float, plain: bool = False) -> float:
    """The least return that the logs allow. A common reward may repeat for ever; a rare or terminal one comes once."""
    reward = dataset.transitions.reward
    terminal = dataset.transitions.terminal
    if plain:  # The paper's shift of the least reward to 0, without the survival bonus that a shift would pay.
        least_reward = float(reward.min())
        return min(least_reward / (1 - gamma), least_reward if terminal.any() else np.inf)
    if terminal.all():
        return float(reward.min())
    common_reward = float(np.quantile(reward[~terminal], RARE_REWARD_QUANTILE, method="higher"))
    least_return = gamma * common_reward / (1 - gamma) + float(reward[~terminal].min())
    if not terminal.any():
        return least_return
    terminal_reward = float(reward[terminal].min())
    return min(least_return, terminal_reward, least_return + terminal_reward)


def compute_value_scaling(dataset: Dataset, gamma: float, plain: bool = False) -> tuple[float, float]:
    """The offset and scale that turn a critic's output into a return in the data's reward units."""
    if plain:
        return compute_least_return(dataset, gamma, plain), 1.0
    reward = dataset.transitions.reward.astype(float)
    terminal = dataset.transitions.terminal
    mean_value = reward.mean() / (1 - gamma * (1 - terminal.mean()))
    step_reward = np.zeros(1) if terminal.all() else reward[~terminal]
    reward_spread = step_reward.std() / (1 - gamma)
    termination_spread = abs(mean_value - step_reward.mean() / (1 - gamma))
    # A terminal reward counts once. Otherwise the scale, and so the critics' noise, would hide the actions' effects.
    terminal_spread = np.sqrt(np.square(reward[terminal] - step_reward.mean()).mean()) if terminal.any() else 0.0
    value_scale = VALUE_SCALE_FRACTION * (reward_spread + termination_spread + terminal_spread)
    return float(mean_value), float(value_scale) or 1.0


def estimate_state_density(dataset: Dataset, gamma: float) -> float:
    """The median kernel count of rows around a logged state, without the rows within one horizon of it."""
    query_rows = np.random.default_rng(0).integers(dataset.row_count, size=DENSITY_QUERY_COUNT)
    queries = dataset.scaled.get_obs(query_rows)
    stride = -(-dataset.row_count // SUFFICIENT_ROW_COUNT)
    sample_rows = np.arange(0, dataset.row_count, stride)
    counts = np.zeros(len(queries))
    for start in range(0, len(sample_rows), DENSITY_BLOCK_SIZE):
        rows = sample_rows[start : start + DENSITY_BLOCK_SIZE]
        obs = dataset.scaled.get_obs(rows)
        squared_distance = np.square(queries).sum(axis=1)[:, None] + np.square(obs).sum(axis=1) - 2 * queries @ obs.T
        log_kernel = -squared_distance / (2 * DENSITY_BANDWIDTH**2)
        is_independent = np.abs(query_rows[:, None] - rows) > 1 / (1 - gamma)
        counts += (np.exp(log_kernel.clip(np.log(np.finfo(np.float32).tiny), 0)) * is_independent).sum(axis=1)
    return stride * min(SUFFICIENT_ROW_COUNT / dataset.row_count, 1) * float(np.median(counts))
