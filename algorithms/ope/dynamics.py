"""An ensemble of neural models of one step. Each member is trained without one fold of the episodes.

A model reads the observation, the action and, on data with history, their changes over the last few steps. It predicts
the change of the observation, the reward, and the probability of termination. Lags are shifted, never predicted.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState
from jax import Array
from optax import Params

from algorithms.ope.episodes import split_episodes
from algorithms.ope.training import (
    FitSettings,
    Metrics,
    apply_dense,
    create_key,
    sample_entries,
    train_networks,
    update_average,
)
from envs.datasets import Dataset
from envs.datasets.transitions import has_variation

MEMBER_COUNT = 4  # More members estimate their spread better, and each costs a fit and a replay.
MODEL_STEP_COUNT = 5000  # Updates of each member: accuracy against time.
MAX_MODEL_LAG_COUNT = 2  # Enough for a velocity or a cost on moves. With more, a model learns the logged feedback law.
MAX_TRAINING_ROW_COUNT = 2**21  # More than a fit of the default length draws.
PREDICTION_BLOCK_SIZE = 2048  # Rows for each member in one call: speed against memory.

# A column that never varied has no std. Its unit is then a change that the models may overlook.
CONSTANT_OBS_UNIT = 1e-3  # In the data's units.
CONSTANT_ACTION_UNIT = 0.1  # In network units, plus CONSTANT_ACTION_TOLERANCE of the action's magnitude.
CONSTANT_ACTION_TOLERANCE = 1e-5
MAX_INPUT = 1e4  # In stds. It keeps a runaway replay finite.
# Rewards far outside the range of the bulk would leave no resolution for the rest. `rare_rewards` counts their excess.
BULK_REWARD_QUANTILES = (0.01, 0.99)
REWARD_RANGE_MULTIPLE = 10

MIN_NOISE_SCALE = 1e-3  # In stds of a target. It bounds the weight of a row that is predicted exactly.
OUTPUT_INIT_STD = 0.01  # Each model starts near the targets' mean.
TERMINATION_LOSS_WEIGHT = 3.0  # Terminations are rare, and otherwise the dynamics take the models' capacity.
MIN_TERMINATION_RATE = 1e-12  # Keeps the log odds finite where no episode terminates.
PEAK_RATE_FACTOR = 8  # Of critic_lr. Supervised learning tolerates a higher rate than bootstrapping does.
FINAL_RATE_DIVISOR = 20  # Of critic_lr. A low final rate removes the gradient noise from the weights.
WARMUP_STEP_COUNT = 100  # Until Adam's second moments are reliable.
MAX_GRADIENT_NORM = 1.0  # Bounds the effect of an outlier.
WEIGHT_DECAY = 0.02  # More decay smooths the models off the data, and blurs them on it.

REWARD = -2  # Target columns, after those of the observation's change.
TERMINAL_REWARD = -1


class Standardization(NamedTuple):
    mean: np.ndarray
    std: np.ndarray


class Regression(NamedTuple):
    """The logs as a supervised problem, with standardised inputs and targets."""

    inputs: np.ndarray  # The observation, the action, and the change of both since each lag.
    targets: np.ndarray  # The observation's change, the reward, and a terminal step's reward.
    terminal: np.ndarray
    folds: np.ndarray  # For each row, the member that does not train on it.
    input_units: Standardization  # Relative to the dataset's scaling.
    target_units: Standardization
    is_constant: np.ndarray  # For each input.
    lag_count: int

    def compute_inputs(self, columns: np.ndarray, lags: np.ndarray) -> np.ndarray:
        """`columns` are the scaled observation and action, and `lags` their earlier values, as (..., lags, columns)."""
        inputs = (join_lags(columns, lags) - self.input_units.mean) / self.input_units.std
        inputs = inputs.clip(-MAX_INPUT, MAX_INPUT)
        return np.where(self.is_constant, np.trunc(inputs), inputs)

    def unscale_targets(self, targets: np.ndarray) -> np.ndarray:
        return self.target_units.mean + self.target_units.std * targets


class TrainingData(NamedTuple):
    inputs: chex.Array
    targets: chex.Array
    terminal: chex.Array
    training_rows: chex.Array  # (members, rows)


class Prediction(NamedTuple):
    """Each array's first axis is the member."""

    mean: np.ndarray  # Of the standardised targets.
    noise_scale: np.ndarray
    termination_probability: np.ndarray


class Ensemble(NamedTuple):
    regression: Regression
    predict: Callable[[np.ndarray], Prediction]  # Takes each member's inputs, as (members, rows, inputs).

    def predict_shared(self, inputs: np.ndarray) -> Prediction:
        """Every member's prediction for the same rows."""
        return self.predict(np.stack([inputs] * MEMBER_COUNT))

    def predict_held_out(self, inputs: np.ndarray, folds: np.ndarray) -> np.ndarray:
        """Each row's standardised targets, as predicted by the member that `folds` names."""
        rows_by_member = [np.flatnonzero(folds == member) for member in range(MEMBER_COUNT)]
        means = np.empty((len(inputs), self.regression.targets.shape[1]), np.float32)
        for start in range(0, max(map(len, rows_by_member)), PREDICTION_BLOCK_SIZE):
            blocks = [rows[start : start + PREDICTION_BLOCK_SIZE] for rows in rows_by_member]
            padded_rows = np.stack([np.resize(rows, PREDICTION_BLOCK_SIZE) for rows in blocks])
            for rows, mean in zip(blocks, self.predict(inputs[padded_rows]).mean, strict=True):
                means[rows] = mean[: len(rows)]
        return means


class MemberState(NamedTuple):
    seed: int
    fold: int
    base_log_odds: float  # Of termination, over all rows.
    network: TrainState
    average: Params  # The network that is used.


# ---- Data ----


def get_scaled_columns(dataset: Dataset, rows: np.ndarray | slice) -> np.ndarray:
    obs = dataset.scaling.scale_obs(dataset.transitions.obs[rows])
    return np.concatenate([obs, dataset.scaling.scale_action(dataset.transitions.action[rows])], axis=-1)


def get_scaled_lags(dataset: Dataset, rows: np.ndarray, lag_count: int) -> np.ndarray:
    """The columns of the rows before `rows`, newest first. An episode's first row stands for those before it."""
    offsets = np.minimum(np.arange(1, lag_count + 1), dataset.step_indices[rows, None])
    return get_scaled_columns(dataset, rows[:, None] - offsets)


def join_lags(columns: np.ndarray, lags: np.ndarray) -> np.ndarray:
    changes = [columns - lags[..., index, :] for index in range(lags.shape[-2])]
    return np.concatenate([columns, *changes], axis=-1)


def get_target_mask(terminal: chex.Array, target_size: int) -> chex.Array:
    """Which targets each row has: a terminal row has only its reward."""
    return terminal[:, None] == (np.arange(target_size) == target_size + TERMINAL_REWARD)


def compute_model_rewards(dataset: Dataset) -> np.ndarray:
    """The part of each reward that the models are fitted to."""
    reward = dataset.transitions.reward
    low, high = np.quantile(reward, BULK_REWARD_QUANTILES)
    margin = REWARD_RANGE_MULTIPLE * (high - low) if high > low else np.inf
    bulk_reward = reward.clip(np.float32(low - margin), np.float32(high + margin))
    return np.where(dataset.transitions.terminal, reward, bulk_reward)


def standardize_inputs(dataset: Dataset, inputs: np.ndarray, lag_count: int) -> tuple[Standardization, np.ndarray]:
    """The inputs' units, and which inputs are constant."""
    low = dataset.scaling.action_low
    action_range = dataset.scaling.action_high - low
    action_units = CONSTANT_ACTION_UNIT + CONSTANT_ACTION_TOLERANCE * np.abs(low).clip(min=1) / action_range
    constant_units = np.append(np.full(len(dataset.scaling.obs_mean), CONSTANT_OBS_UNIT), action_units)
    is_constant = ~has_variation(inputs.min(axis=0), inputs.max(axis=0))
    std = np.where(is_constant, np.tile(constant_units, 1 + lag_count), inputs.std(axis=0, dtype=float))
    return Standardization(inputs.mean(axis=0, dtype=float).astype(np.float32), std.astype(np.float32)), is_constant


def standardize_targets(targets: np.ndarray, mask: np.ndarray) -> Standardization:
    units = Standardization(*np.zeros((2, targets.shape[1]), np.float32))
    for index in np.flatnonzero(mask.any(axis=0)):
        values = targets[mask[:, index], index]
        units.mean[index] = values.mean(dtype=float)
        units.std[index] = values.std(dtype=float)
    return units


def build_regression(dataset: Dataset, gamma: float) -> Regression:
    obs, _, _, next_obs, terminal = dataset.transitions
    rows = np.arange(dataset.row_count)
    lag_count = min(dataset.scaling.obs_lag_count, MAX_MODEL_LAG_COUNT)
    inputs = join_lags(get_scaled_columns(dataset, slice(None)), get_scaled_lags(dataset, rows, lag_count))
    input_units, is_constant = standardize_inputs(dataset, inputs, lag_count)
    inputs -= input_units.mean
    inputs /= input_units.std

    reward = compute_model_rewards(dataset)
    targets = np.column_stack([dataset.scaling.scale_obs(next_obs) - dataset.scaling.scale_obs(obs), reward, reward])
    mask = np.asarray(get_target_mask(terminal, targets.shape[1]))
    target_units = standardize_targets(targets, mask)
    targets -= target_units.mean
    targets /= np.where(target_units.std > 0, target_units.std, 1)
    targets *= mask

    folds = np.searchsorted(split_episodes(dataset, gamma).start_rows, rows, side="right") % MEMBER_COUNT
    return Regression(inputs, targets, terminal, folds, input_units, target_units, is_constant, lag_count)


def build_training_data(regression: Regression) -> TrainingData:
    rows = np.random.default_rng(0).permutation(len(regression.folds))[:MAX_TRAINING_ROW_COUNT]
    training_rows = np.empty((MEMBER_COUNT, len(rows)), np.int32)
    for member in range(MEMBER_COUNT):
        is_trained_on = regression.folds[rows] != member
        member_rows = rows[is_trained_on] if is_trained_on.any() else rows
        training_rows[member] = np.resize(np.random.default_rng(member).permutation(member_rows), len(rows))
    return TrainingData(regression.inputs, regression.targets, regression.terminal, training_rows)


# ---- Model ----


class DynamicsModel(nn.Module):
    settings: FitSettings
    target_size: int

    @nn.compact
    def __call__(self, inputs: Array) -> tuple[Array, Array, Array]:
        """The targets' mean and noise scale, and the log odds of termination less their base value."""
        features = inputs
        for _ in range(self.settings.depth):
            features = nn.silu(apply_dense(features, self.settings.hidden, nn.initializers.he_normal()))
        features = jnp.hstack([features, inputs])  # A linear path, as dynamics are mostly linear.
        outputs = apply_dense(features, 2 * self.target_size + 1, nn.initializers.normal(OUTPUT_INIT_STD))
        mean, raw_scale, log_odds = jnp.split(outputs, [self.target_size, 2 * self.target_size], axis=1)
        return mean, MIN_NOISE_SCALE + nn.softplus(raw_scale), log_odds[:, 0]


def compute_model_loss(params: Params, state: MemberState, data: TrainingData, rows: Array) -> Array:
    """The negative log likelihood under long-tailed noise, plus the cross-entropy of termination."""
    targets = data.targets[rows]
    terminal = data.terminal[rows]
    mean, noise_scale, log_odds = state.network.apply_fn(params, data.inputs[rows])
    chex.assert_equal_shape([mean, noise_scale, targets])
    negative_log_likelihood = jnp.log(noise_scale) + jnp.hypot(1, (mean - targets) / noise_scale)
    # Without these weights the likelihood neglects the steps that are hard to predict (Seitzer et al., 2022).
    weights = jax.lax.stop_gradient(noise_scale**0.5) * get_target_mask(terminal, targets.shape[1])
    termination_loss = optax.sigmoid_binary_cross_entropy(log_odds + state.base_log_odds, terminal).mean()
    return (weights * negative_log_likelihood).sum() / weights.sum() + TERMINATION_LOSS_WEIGHT * termination_loss


def update_member(
    settings: FitSettings, data: TrainingData, state: MemberState, step: Array
) -> tuple[MemberState, Metrics]:
    entries, _ = sample_entries(settings, state.seed, step)
    rows = data.training_rows[state.fold, entries % data.training_rows.shape[1]]
    loss, grads = jax.value_and_grad(compute_model_loss)(state.network.params, state, data, rows)
    network = state.network.apply_gradients(grads=grads)
    average = update_average(settings, network, state.average)
    return state._replace(network=network, average=average), {"model_loss": loss}


@partial(jax.jit, static_argnums=(0, 1, 2))
def create_network(settings: FitSettings, input_size: int, target_size: int, seed: int, fold: int) -> TrainState:
    model = DynamicsModel(settings, target_size)
    schedule = optax.warmup_cosine_decay_schedule(
        init_value=0,
        peak_value=PEAK_RATE_FACTOR * settings.critic_lr,
        warmup_steps=WARMUP_STEP_COUNT,
        decay_steps=MODEL_STEP_COUNT,
        end_value=settings.critic_lr / FINAL_RATE_DIVISOR,
    )
    optimiser = optax.chain(
        optax.clip_by_global_norm(MAX_GRADIENT_NORM), optax.adamw(schedule, weight_decay=WEIGHT_DECAY)
    )
    params = model.init(create_key(seed, fold), jnp.zeros((1, input_size)))
    return TrainState.create(apply_fn=model.apply, params=params, tx=optax.flatten(optimiser))


def create_member_states(settings: FitSettings, regression: Regression, seed: int) -> list[MemberState]:
    base_log_odds = float(np.log(regression.terminal.mean() + MIN_TERMINATION_RATE))
    states = []
    for fold in range(MEMBER_COUNT):
        network = create_network(settings, regression.inputs.shape[1], regression.targets.shape[1], seed, fold)
        states.append(MemberState(seed, fold, base_log_odds, network, network.params))
    return jax.tree.map(lambda leaf: np.asarray(leaf, jnp.result_type(leaf)), states)


@jax.enable_x64(False)
@jax.jit
def apply_members(states: list[MemberState], inputs: Array) -> tuple[Array, Array, Array]:
    outputs = [state.network.apply_fn(state.average, rows) for state, rows in zip(states, inputs, strict=True)]
    mean, noise_scale, log_odds = map(jnp.stack, zip(*outputs, strict=True))
    return mean, noise_scale, nn.sigmoid(log_odds + states[0].base_log_odds)


def create_ensemble(regression: Regression, states: list[MemberState]) -> Ensemble:
    device_states = jax.device_put(states)
    return Ensemble(regression, lambda inputs: Prediction(*map(np.asarray, apply_members(device_states, inputs))))


@jax.enable_x64(False)
def fit_ensemble(
    dataset: Dataset,
    gamma: float,
    seed: int = 0,
    settings: FitSettings | None = None,
    step_count: int = MODEL_STEP_COUNT,
    on_chunk: Callable[[int], object] | None = None,
) -> Ensemble:
    """Fit the members in parallel threads. `on_chunk` is called with each number of steps completed."""
    settings = settings or FitSettings()
    regression = build_regression(dataset, gamma)
    states = create_member_states(settings, regression, seed)
    data = build_training_data(regression)
    states, _ = train_networks(update_member, settings, data, states, range(1, step_count + 1), on_chunk)
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(states)):
        raise ValueError("the dynamics models went non-finite")
    return create_ensemble(regression, states)
