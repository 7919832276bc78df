"""Critics that estimate a policy's value, without an interval. Each regresses Q on a target y.

fqe   y = r + gamma Q'(s', pi(s')), with a slow copy Q' of the critic
pvp   fqe plus the prior alpha (Q(s', pi(s') + noise) - mu)^2, scaled by the policy's distance from the data
brm   y = r + gamma Q(s', pi(s')), differentiating through both sides
mc    y = the logged return
"""

import math
from collections.abc import Sequence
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

from algorithms.ope.episodes import compute_returns_to_go
from algorithms.ope.statistics import compute_value_scaling
from algorithms.ope.training import (
    FitSettings,
    Method,
    Metrics,
    apply_dense,
    create_key,
    sample_entries,
    update_average,
)
from envs import runs
from envs.datasets import Dataset
from envs.rollout import AnyPolicy, Episode

CRITIC_STEP_COUNT = 20_000  # Enough for values to propagate over a horizon of 100 steps.
HELD_OUT_SHARE = 0.05  # Of the rows, for the Bellman error: its precision against the training data.
MAX_HELD_OUT_COUNT = 5000
EARLY_STEP_COUNT = 30  # The value is read at the starts of episodes, which few rows hold.
EARLY_ROW_INTERVAL = 4  # One row in this many of a batch comes from those steps.
PSEUDO_ROW_INTERVAL = 4  # One row in this many gets a pseudo-action: the prior's noise against its cost.
NOVELTY_QUERY_COUNT = 256  # Accuracy against start-up time.
NOVELTY_BLOCK_SIZE = 4096  # Rows compared with the queries at a time, to bound memory.


class CriticData(NamedTuple):
    """Each row says that Q(inputs) = reward + discount * Q(next_obs, next_action)."""

    inputs: chex.Array  # The observation and the action, in network units.
    reward: chex.Array
    discount: chex.Array
    next_obs: chex.Array
    next_actions: chex.Array  # (policies, rows, actions)
    early_rows: chex.Array
    novelty: chex.Array  # For each policy.
    return_range: chex.Array  # Targets are clipped to it.


class CriticState(NamedTuple):
    seed: int
    alpha: float
    policy_index: int
    prior_mean: float
    value_offset: float
    value_scale: float
    critic: TrainState
    target: Params
    average: Params  # The network that is reported.


class Critic(nn.Module):
    settings: FitSettings

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        features = inputs
        for index in range(self.settings.depth):
            dtype = self.settings.precision if index else None  # The inputs keep their precision.
            features = apply_dense(features, self.settings.hidden, dtype=dtype).astype(jnp.float32)
            features = nn.relu(jax.nn.standardize(features))
        return apply_dense(features, 1)[:, 0]


# ---- Data ----


def select_held_out_rows(dataset: Dataset) -> np.ndarray:
    count = min(math.ceil(HELD_OUT_SHARE * dataset.row_count), MAX_HELD_OUT_COUNT)
    return np.random.default_rng(0).choice(dataset.row_count, count, replace=False)


def compute_return_range(dataset: Dataset, gamma: float) -> np.ndarray:
    """The least and the greatest discounted return that the logged rewards allow."""
    extreme_rewards = np.quantile(dataset.transitions.reward, [0, 1])
    returns = extreme_rewards / (1 - gamma)
    if dataset.transitions.terminal.any():  # An episode may end after one step.
        returns = np.append(returns, extreme_rewards)
    return np.array([returns.min(), returns.max()])


def compute_novelty(inputs: np.ndarray, queries: np.ndarray, weights: np.ndarray) -> float:
    """The share of a unit GP's variance that the nearest row of `inputs` leaves, averaged over weighted queries."""
    sample = np.random.default_rng(0).choice(len(queries), NOVELTY_QUERY_COUNT)
    queries = queries[sample]
    squared_distance = np.full(len(queries), np.inf)
    for start in range(0, len(inputs), NOVELTY_BLOCK_SIZE):
        block = inputs[start : start + NOVELTY_BLOCK_SIZE]
        nearest = (np.square(block).sum(axis=1) - 2 * queries @ block.T).min(axis=1)
        squared_distance = np.minimum(squared_distance, nearest + np.square(queries).sum(axis=1))
    return float(np.mean(weights[sample] * -np.expm1(-squared_distance.clip(min=0))))


def build_critic_data(dataset: Dataset, method: Method, gamma: float, policies: Sequence[AnyPolicy]) -> CriticData:
    """The method `mc` ignores `policies`."""
    rows = np.delete(np.arange(dataset.row_count), select_held_out_rows(dataset))
    scaled = dataset.scaled
    inputs = np.hstack([scaled.get_obs(rows), scaled.get_action(rows)])
    if method == "mc":
        reward, discount, end_rows = (array[rows] for array in compute_returns_to_go(dataset, gamma))
        next_obs = scaled.get_obs(end_rows)
        next_actions = scaled.get_action(end_rows)[None]
    else:
        reward = dataset.transitions.reward[rows]
        discount = np.float32(gamma) * ~dataset.transitions.terminal[rows]
        next_obs = scaled.get_next_obs(rows)
        next_actions = np.stack([dataset.compute_scaled_actions(policy, rows, at_next_obs=True) for policy in policies])
    novelty = np.zeros(len(next_actions))
    if method == "pvp":
        novelty[:] = [compute_novelty(inputs, np.hstack([next_obs, action]), discount > 0) for action in next_actions]
    early_rows = np.flatnonzero(dataset.step_indices[rows] < EARLY_STEP_COUNT)
    return_range = compute_return_range(dataset, gamma)
    return CriticData(inputs, reward, discount, next_obs, next_actions, early_rows, novelty, return_range)


# ---- Training ----


def predict_value(state: CriticState, params: Params, inputs: Array) -> Array:
    """In the data's reward units."""
    return state.value_offset + state.value_scale * state.critic.apply_fn(params, inputs)


def compute_prior_loss(
    params: Params, settings: FitSettings, state: CriticState, obs: Array, action: Array, key: Array
) -> Array:
    """The noise keeps the critic from lowering Q only at the policy's exact action, however near the data is."""
    pseudo_action = action + settings.pseudo_noise * jax.random.normal(key, action.shape)
    q = predict_value(state, params, jnp.hstack([obs, pseudo_action.clip(-1, 1)]))
    return jnp.square(q - state.prior_mean).mean()


def compute_critic_loss(
    params: Params, settings: FitSettings, state: CriticState, data: CriticData, rows: Array, key: Array
) -> tuple[Array, Metrics]:
    next_obs = jnp.asarray(data.next_obs[rows])
    next_action = jnp.asarray(data.next_actions[state.policy_index, rows])
    target_params = params if settings.method == "brm" else state.target
    next_q = predict_value(state, target_params, jnp.hstack([next_obs, next_action]))
    target = data.reward[rows] + data.discount[rows] * next_q.clip(data.return_range[0], data.return_range[1])
    q = predict_value(state, params, jnp.asarray(data.inputs[rows]))
    chex.assert_equal_shape([q, target])
    loss = jnp.square(q - target).mean()
    metrics = {"td_loss": loss, "q": q.mean()}
    if settings.method == "pvp":
        count = math.ceil(len(rows) / PSEUDO_ROW_INTERVAL)
        prior_loss = compute_prior_loss(params, settings, state, next_obs[:count], next_action[:count], key)
        loss += state.alpha * data.novelty[state.policy_index] * prior_loss
    return loss / state.value_scale**2, metrics


def update_critic(
    settings: FitSettings, data: CriticData, state: CriticState, step: Array
) -> tuple[CriticState, Metrics]:
    entries, key = sample_entries(settings, state.seed, step)
    is_early = (jnp.arange(len(entries)) + 1) % EARLY_ROW_INTERVAL == 0
    rows = jnp.where(is_early, data.early_rows[entries % len(data.early_rows)], entries % len(data.inputs))
    grads, metrics = jax.grad(compute_critic_loss, has_aux=True)(state.critic.params, settings, state, data, rows, key)
    critic = state.critic.apply_gradients(grads=grads)
    target = optax.incremental_update(critic.params, state.target, settings.tau)
    average = update_average(settings, critic, state.average)
    return state._replace(critic=critic, target=target, average=average), metrics


@partial(jax.jit, static_argnums=(0, 1))
def create_critic(settings: FitSettings, input_size: int, seed: int) -> TrainState:
    critic = Critic(settings)
    params = critic.init(create_key(seed, 0), jnp.zeros((1, input_size)))
    return TrainState.create(apply_fn=critic.apply, params=params, tx=optax.flatten(optax.adam(settings.critic_lr)))


def create_critic_state(
    settings: FitSettings,
    dataset: Dataset,
    gamma: float,
    *,
    seed: int,
    alpha: float,
    policy_index: int,
    prior_mean: float,
    init: str | None = None,
) -> CriticState:
    """`init` names a stored run whose critic it starts from."""
    value_offset, value_scale = compute_value_scaling(dataset, gamma)
    critic = jax.device_get(create_critic(settings, dataset.obs_size + dataset.action_size, seed))
    if init:
        critic = critic.replace(params=runs.load_critics(init, dataset, critic.params, value_offset, value_scale))
    state = CriticState(
        seed, alpha, policy_index, prior_mean, value_offset, value_scale, critic, critic.params, critic.params
    )
    return jax.tree.map(lambda leaf: np.asarray(leaf, jnp.result_type(leaf)), state)


# ---- Evaluation ----


def compute_q(state: CriticState, obs: np.ndarray, action: np.ndarray) -> np.ndarray:
    """The reported Q, at inputs in network units."""
    return np.asarray(jax.jit(predict_value)(state, state.average, np.hstack([obs, action])), float)


def estimate_start_value(dataset: Dataset, state: CriticState, policy: AnyPolicy | None) -> float:
    """The mean Q at the logged starts, under the policy's action or, without a policy, the logged one."""
    rows = dataset.start_rows
    action = dataset.scaled.get_action(rows) if policy is None else dataset.compute_scaled_actions(policy, rows)
    return float(compute_q(state, dataset.scaled.get_obs(rows), action).mean())


def compute_bellman_error(dataset: Dataset, state: CriticState, policy: AnyPolicy, gamma: float) -> float:
    """The mean squared TD error on the held-out rows."""
    rows = select_held_out_rows(dataset)
    q = compute_q(state, dataset.scaled.get_obs(rows), dataset.scaled.get_action(rows))
    next_action = dataset.compute_scaled_actions(policy, rows, at_next_obs=True)
    next_q = compute_q(state, dataset.scaled.get_next_obs(rows), next_action)
    target = dataset.transitions.reward[rows] + gamma * ~dataset.transitions.terminal[rows] * next_q
    return float(np.square(q - target).mean())


def compute_value_error(dataset: Dataset, state: CriticState, rollouts: list[Episode], gamma: float) -> float:
    """The mean absolute difference between Q at each rollout's first step and its discounted return."""
    action = dataset.scaling.scale_action(np.array([episode.action[0] for episode in rollouts]))
    q = compute_q(state, dataset.compute_start_obs(rollouts), action)
    return float(np.abs(q - [episode.compute_discounted_return(gamma) for episode in rollouts]).mean())
