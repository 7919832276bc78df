"""TD3 on logged data: pvp_td3.py without the prior.

Twin critics f regress on y = r + gamma min f'(s', pi(s') + noise), and a deterministic actor maximises the first.

Other departures from the paper, which --paper turns off: two-step returns, LayerNorm, critics scaled to the data's
values, weighted sampling, a discount that follows the episodes, smaller networks and an averaged policy.
"""

import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from typing import Any, Literal, NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import tyro
from flax.training.train_state import TrainState
from jax import Array
from jax.nn.initializers import Initializer
from optax import Params
from tqdm import tqdm

from envs import datasets, runs
from envs.datasets import Dataset, ScaledData
from envs.policy import Policy, check_export, get_dense_layers

ALGORITHM = "td3"

Metrics = dict[str, Array]
Sweepable = float | tuple[float, ...]  # Several values run a grid.


# ---- Flags ----


@dataclass(frozen=True)
class Args:
    dataset: str = "toy-maze"  # toy-maze, a file of logs, a Minari id or directory, or a D4RL name
    env: str | None = None  # Gymnasium id to evaluate in, for data that names none
    seed: int | tuple[int, ...] = 0  # Several values run a grid, as for any flag that takes a float
    steps: int | None = None  # Critic updates; by default half the transitions, from 10k (less on tiny data) to 500k
    eval_every: int | None = None  # Steps between evaluations and checkpoints; by default 10k, or less on small data
    eval_episodes: int = 10  # Episodes in an evaluation; the maze always runs its 100 starts
    out: str | None = None  # The run directory; by default a new one under runs/
    resume: bool = False  # Continue the run in --out
    init: str | None = None  # Start from the networks in this run directory
    track: bool = False  # Log to Weights & Biases
    paper: bool = False  # Use the paper's settings for every flag that is not given
    gamma: Sweepable | None = None  # Discount; by default 0.99 (maze: 0.9), up to 0.997 where episodes terminate late
    lookahead: int = 2  # Logged rewards in each n-step return
    batch_size: int = 256  # Transitions in each update
    hidden: int = 128  # Width of the hidden layers
    depth: tuple[int, ...] = (3, 2)  # Hidden layers of the actor and of the critics; one number sets both
    plain: bool = False  # The paper's base algorithm: no LayerNorm, value scaling, weighted sampling or history
    precision: Literal["bfloat16", "float32"] = "float32"  # Of hidden matrix products; all else is float32
    critic_lr: Sweepable = 1e-3  # Adam's learning rate for the critics
    actor_lr: Sweepable | None = None  # Adam's learning rate for the actor; by default 1e-3, up to 3e-3 on small data
    actor_every: int = 2  # Steps between updates of the actor and the target networks
    tau: Sweepable = 0.02  # Polyak rate of the target networks
    average_rate: Sweepable = 5e-5  # Polyak rate of the saved policy
    target_noise: Sweepable = 0.01  # Std of the noise on the target action

    def __post_init__(self) -> None:
        runs.validate_flags(self, FLAG_RANGES)
        if len(self.depth) not in (1, 2):
            raise ValueError("--depth takes one number, or the actor's and the critics'")


FLAG_RANGES = {  # Any other number must be positive.
    "seed": (0, 2**31 - 1),
    "gamma": (0, 0.999999),
    "tau": (0, 1),
    "average_rate": (0, 1),
    "target_noise": (0, np.inf),
}


class Hyperparameters(NamedTuple):
    """One run's value of each flag that a grid can vary."""

    seed: int
    gamma: float
    critic_lr: float
    actor_lr: float
    tau: float
    average_rate: float
    target_noise: float


def paper_args(dataset: str) -> Args:
    """Section 4 of the paper, and the settings that it inherits from CORL's TD3+BC."""
    return Args(
        dataset=dataset,
        lookahead=1,
        hidden=256,
        depth=(2,),
        plain=True,
        critic_lr=3e-4,
        actor_lr=3e-4,
        tau=0.005,
        average_rate=1.0,
    )


# ---- Constants ----

CRITIC_COUNT = 2
TARGET_NOISE_CLIP = 0.5  # As in TD3.
AVERAGE_WARMUP = 4  # The saved policy mostly averages the last 1 / (1 + this) of a run, to forget the initial weights.

MAZE_DISCOUNT = 0.9  # Section 4.1.
MIN_DISCOUNT = 0.99  # A short horizon is easier to learn.
MAX_DISCOUNT = 0.997  # A long horizon sees a late failure.
STEP_RANGE = (10_000, 500_000)  # Of the default: enough for values to propagate, and at most the paper's budget.
MAX_STEPS_PER_ROW = 25  # At the default batch size, 6,400 passes over the data. More only memorise it.
MIN_STEP_COUNT = 2500  # The target networks need this many to carry a reward back over about 25 steps.
ACTOR_LR_RANGE = (1e-3, 3e-3)  # Of the default. A faster actor outruns its critics in a long run.
MIN_ACTOR_LR_SUM = 30.0  # Over the default steps. With less, the actor underfits a logged controller's feedback gains.
MAX_EVAL_INTERVAL = 10_000  # The paper's interval.
MIN_EVAL_COUNT = 4  # Enough points for a learning curve.

RARE_REWARD_QUANTILE = 1e-3  # Rewards below this quantile count once in the least return, not for ever.
VALUE_SCALE_FRACTION = 0.1  # States' values spread far less than a reward's spread would if it lasted for ever.

START_STEP_COUNT = 100  # Every rollout passes through its first steps, but few rows hold them.
START_BATCH_SHARE = 0.25  # The share of a batch that is reserved for those steps.
BEST_EPISODE_QUANTILE = 0.9  # Episodes above it have full weight in the actor's batch.
RETURN_GAP_DECAY = 2.0  # Per std of return. Larger follows the best episodes more closely, on fewer rows.
MIN_RETURN_STD = 0.05  # As a share of the distance to the least return, so that near-equal episodes weigh the same.
START_RIDGE_PENALTY = 10.0  # In episodes. With fewer than this, little of a return is attributed to its start.
SAMPLING_RESOLUTION = 4  # Entries per row in a sampling table: finer weights cost memory.

METRIC_ROW_COUNT = 1024  # Logged rows over which the metric `q` is averaged.
MIN_STEP_CHUNK = 25  # In shorter calls, the cost of each call would show.
STEP_CHUNK = 100  # Steps per compiled call. On a CPU, XLA can hold 0.5 MB per step until the call returns.
COMPILER_OPTIONS = {  # For speed on a CPU. Other devices ignore them.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE",  # Eigen is faster on small matrix products.
    "xla_cpu_prefer_vector_width": 512,
}
PRNG = "philox2x32"  # Compiles faster than JAX's default generator.


# ---- Dataset statistics ----


def choose_discount(dataset: Dataset, plain: bool = False) -> float:
    """Extends the horizon to the episodes that terminate, so that a policy cannot trade a late failure for speed."""
    shortest = MAZE_DISCOUNT if dataset.is_maze else MIN_DISCOUNT
    if plain:
        return shortest
    lengths = np.diff(dataset.start_rows, append=dataset.row_count)
    terminated = dataset.transitions.terminal[dataset.episode_ends]
    horizon = max(float(np.average(lengths * terminated, weights=lengths)), 1)
    return float(np.clip(round(1 - 1 / horizon, 4), shortest, MAX_DISCOUNT))


def choose_step_count(dataset: Dataset, plain: bool = False) -> int:
    """Half the transitions, within STEP_RANGE, and fewer on data so small that every batch holds most of it."""
    step_count = int(np.clip(round(dataset.row_count // 2, -4), *STEP_RANGE))
    if plain:  # The paper's lower learning rates need every step.
        return step_count
    return min(step_count, max(round(MAX_STEPS_PER_ROW * dataset.row_count, -2), MIN_STEP_COUNT))


def resolve_defaults(args: Args, dataset: Dataset) -> Args:
    """Fills in the flags whose defaults depend on the data."""
    default_steps = choose_step_count(dataset, args.plain)
    if args.actor_lr is None:
        args = replace(args, actor_lr=float(np.clip(MIN_ACTOR_LR_SUM / default_steps, *ACTOR_LR_RANGE)))
    gamma = choose_discount(dataset, args.plain) if args.gamma is None else args.gamma
    return replace(
        args,
        dataset=dataset.name,
        gamma=gamma,
        steps=args.steps or default_steps,
        eval_every=args.eval_every or min(default_steps // MIN_EVAL_COUNT, MAX_EVAL_INTERVAL),
    )


def list_discounts(args: Args) -> list[float]:
    assert args.gamma is not None, "resolve_defaults sets it"
    return list(args.gamma) if isinstance(args.gamma, tuple) else [args.gamma]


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


def compute_return_gap(dataset: Dataset, gamma: float) -> np.ndarray:
    """For each row, how far its episode's value is below the best episodes', in stds."""
    episode_of_row = np.cumsum(dataset.episode_ends) - dataset.episode_ends
    terminated = dataset.transitions.terminal[dataset.episode_ends]
    horizon_count = (1 - gamma) * np.bincount(episode_of_row) + gamma * terminated
    value = np.bincount(episode_of_row, dataset.transitions.reward) / horizon_count
    reliability = np.minimum(horizon_count, 1)  # An episode shorter than the horizon says little about its policy.

    # A ridge regression removes the part of the value that the start state predicts.
    start_obs = dataset.scaled.get_obs(dataset.start_rows).astype(float)
    start_obs -= np.average(start_obs, axis=0, weights=reliability)
    weighted_obs = start_obs.T * reliability
    gram = weighted_obs @ start_obs + START_RIDGE_PENALTY * np.eye(dataset.obs_size)
    start_value = start_obs @ np.linalg.solve(gram, weighted_obs @ value)
    advantage = (value - start_value)[episode_of_row]

    mean_value, value_scale = compute_value_scaling(dataset, gamma)
    value_range = max(mean_value - compute_least_return(dataset, gamma), value_scale)
    value_std = value[episode_of_row].std() + MIN_RETURN_STD * value_range
    gap = np.maximum(np.quantile(advantage, BEST_EPISODE_QUANTILE) - advantage, 0)
    return reliability[episode_of_row] * gap / value_std


# ---- Replay buffer ----


class ReplayBuffer(NamedTuple):
    """The dataset on the device. In a sampling table, each row's index occurs in proportion to its weight."""

    data: ScaledData
    reward: chex.Array
    terminal: chex.Array
    remaining_steps: chex.Array  # In each row's episode, counting that row.
    critic_table: chex.Array
    actor_tables: chex.Array  # One for each discount of the grid.


class Batch(NamedTuple):
    """In the networks' units, except for rewards. `next_obs` is n steps after `obs`."""

    obs: Array
    action: Array
    reward: Array  # The discounted sum of those n rewards.
    discount: Array  # gamma^n, or 0 after a terminal.
    next_obs: Array
    action_bounds: tuple[Array, Array]  # -1 and 1, unless max_action_change narrows them.
    next_action_bounds: tuple[Array, Array]


def build_sampling_table(weights: np.ndarray) -> np.ndarray:
    boundaries = np.rint(SAMPLING_RESOLUTION * len(weights) * weights.cumsum() / weights.sum())
    entry_counts = np.diff(boundaries, prepend=0).astype(np.int32)
    return np.arange(len(weights), dtype=np.int32).repeat(entry_counts)


def build_replay_buffer(args: Args, dataset: Dataset) -> ReplayBuffer:
    """Both batches favour the starts of episodes, and the actor's also favours episodes of high return."""
    gammas = list_discounts(args)
    weights = np.ones(dataset.row_count)
    if not args.plain:
        start_weights = (dataset.step_indices < START_STEP_COUNT) / (1 + dataset.step_indices)
        weights = 1 - START_BATCH_SHARE + START_BATCH_SHARE * start_weights / start_weights.mean()
    return_gaps = (0.0 if args.plain else compute_return_gap(dataset, gamma) for gamma in gammas)
    actor_tables = np.stack([build_sampling_table(weights * np.exp(-RETURN_GAP_DECAY * gap)) for gap in return_gaps])
    lengths = np.diff(dataset.start_rows, append=dataset.row_count)
    return ReplayBuffer(
        data=dataset.scaled,
        reward=dataset.transitions.reward,
        terminal=dataset.transitions.terminal,
        remaining_steps=(lengths.repeat(lengths) - dataset.step_indices).astype(np.int32),
        critic_table=build_sampling_table(weights),
        actor_tables=actor_tables,
    )


def gather_batch(args: Args, buffer: ReplayBuffer, gamma: float, rows: Array) -> Batch:
    """The n-step transitions that start at `rows`. They stop early at the end of an episode."""
    offsets = jnp.arange(args.lookahead)
    step_counts = jnp.minimum(args.lookahead, buffer.remaining_steps[rows])
    last_rows = rows + step_counts - 1
    rewards = jnp.where(offsets < step_counts[:, None], buffer.reward[rows[:, None] + offsets], 0)
    chex.assert_shape(rewards, (len(rows), args.lookahead))
    return Batch(
        obs=buffer.data.get_obs(rows),
        action=buffer.data.get_action(rows),
        reward=(gamma**offsets * rewards).sum(axis=1),
        discount=gamma**step_counts * ~buffer.terminal[last_rows],
        next_obs=buffer.data.get_next_obs(last_rows),
        action_bounds=buffer.data.get_action_bounds(rows),
        next_action_bounds=buffer.data.get_next_action_bounds(last_rows),
    )


def sample_batches(args: Args, buffer: ReplayBuffer, state: "AgentState", key: Array) -> tuple[Batch, Batch]:
    """A batch for the critics, and one for the actor."""
    entries = jax.random.randint(key, (args.batch_size,), 0, len(buffer.critic_table))
    gamma = state.hyperparameters.gamma
    critic_batch = gather_batch(args, buffer, gamma, buffer.critic_table[entries])
    actor_batch = gather_batch(args, buffer, gamma, buffer.actor_tables[state.gamma_index, entries])
    return critic_batch, actor_batch


# ---- Networks ----


def apply_dense(x: Array, size: int, kernel_init: Initializer | None = None, **options: Any) -> Array:
    """A dense layer, by default with PyTorch's initialisation, which the paper inherits."""

    def sample_uniform(key: Array, shape: Sequence[int], dtype: Any = float) -> Array:
        return jax.random.uniform(key, shape, dtype, -1, 1) / x.shape[-1] ** 0.5

    options["kernel_init"] = kernel_init or sample_uniform
    options["bias_init"] = nn.initializers.zeros if kernel_init else sample_uniform
    return nn.Dense(size, precision="highest", **options)(x)  # Otherwise a GPU rounds float32 to TF32.


def apply_hidden_layers(
    args: Args, x: Array, depth: int, layer_norm: bool = False, kernel_init: Initializer | None = None
) -> Array:
    for index in range(depth):
        dtype = args.precision if index else None  # The inputs keep their precision.
        x = apply_dense(x, args.hidden, kernel_init, dtype=dtype).astype(jnp.float32)
        if layer_norm:
            x = jax.nn.standardize(x)
        x = nn.relu(x)
    return x


class ActorOutput(NamedTuple):
    mean: Array  # Before the tanh.


class Actor(nn.Module):
    args: Args
    action_size: int

    @nn.compact
    def __call__(self, obs: Array) -> ActorOutput:
        features = apply_hidden_layers(self.args, obs, self.args.depth[0])
        mean = apply_dense(features, self.action_size)
        return ActorOutput(
            mean=mean,
        )


class Critics(nn.Module):
    args: Args

    @nn.compact
    def __call__(self, obs: Array, action: Array) -> list[Array]:
        """Each critic's output, in units of value_scale around value_offset."""
        inputs = jnp.concatenate([obs, action], axis=-1)
        outputs = []
        for _ in range(CRITIC_COUNT):
            features = apply_hidden_layers(self.args, inputs, self.args.depth[-1], not self.args.plain)
            outputs.append(apply_dense(features, 1)[:, 0])
        return outputs


class AgentState(NamedTuple):
    """Everything that differs between the runs of a grid."""

    hyperparameters: Hyperparameters
    gamma_index: int  # Selects the actor's sampling table.
    value_offset: float
    value_scale: float
    actor: TrainState
    critics: TrainState
    target_actor: Params
    target_critics: Params
    policy: Params  # The averaged actor, which is evaluated and saved.


def select_action(output: ActorOutput) -> Array:
    return jnp.tanh(output.mean)


def predict_values(state: AgentState, critic_params: Params, obs: Array, action: Array) -> list[Array]:
    """Each critic's value, in the data's reward units. They are not stacked, so that XLA skips an unused critic."""
    outputs = state.critics.apply_fn(critic_params, obs, action)
    chex.assert_shape(outputs, (len(obs),))
    return [state.value_offset + state.value_scale * output for output in outputs]


# ---- Losses ----


def compute_td_errors(state: AgentState, critic_params: Params, batch: Batch, key: Array) -> Array:
    """Q(s, a) - y for each critic, with the clipped double-Q target y."""
    noise = state.hyperparameters.target_noise * jax.random.normal(key, batch.action.shape)
    next_action = select_action(state.actor.apply_fn(state.target_actor, batch.next_obs))
    next_action += noise.clip(-TARGET_NOISE_CLIP, TARGET_NOISE_CLIP)
    next_action = next_action.clip(*batch.next_action_bounds)
    next_q = jnp.stack(predict_values(state, state.target_critics, batch.next_obs, next_action)).min(axis=0)
    chex.assert_equal_shape([batch.reward, batch.discount, next_q])
    target = batch.reward + batch.discount * next_q
    return jnp.stack(predict_values(state, critic_params, batch.obs, batch.action)) - target


def critic_loss(
    critic_params: Params, args: Args, state: AgentState, batch: Batch, key: Array
) -> tuple[Array, Metrics]:
    """The Bellman loss L_B, summed over the critics."""
    td_errors = compute_td_errors(state, critic_params, batch, key)
    loss = jnp.square(td_errors).mean(axis=1).sum()  # L_B
    metrics = {"td_loss": loss / CRITIC_COUNT}
    return loss / state.value_scale**2, metrics


def actor_loss(actor_params: Params, args: Args, state: AgentState, batch: Batch) -> Array:
    """-Q(s, pi(s)) under the first critic."""
    output = state.actor.apply_fn(actor_params, batch.obs)
    action = select_action(output).clip(*batch.action_bounds)
    loss = -predict_values(state, state.critics.params, batch.obs, action)[0].mean()
    return loss / state.value_scale


@partial(jax.jit, static_argnames="args")
def compute_q(args: Args, state: AgentState, obs: Array, action: Array) -> Array:
    """The Q that is reported and plotted, in reward units, at inputs in the networks' units."""
    q = jnp.stack(predict_values(state, state.critics.params, obs, action)).min(axis=0)
    return q


# ---- Update ----


def apply_gradients(network: TrainState, grads: Params, learning_rate: float) -> TrainState:
    """An Adam step. The learning rate is an argument, not a part of the optimiser, so that a grid can vary it."""
    updates, opt_state = network.tx.update(grads, network.opt_state)
    params = optax.tree.add_scale(network.params, learning_rate, updates)
    return network.replace(step=network.step + 1, params=params, opt_state=opt_state)


def update_critics(args: Args, state: AgentState, batch: Batch, key: Array) -> tuple[AgentState, Metrics]:
    grads, metrics = jax.grad(critic_loss, has_aux=True)(state.critics.params, args, state, batch, key)
    state = state._replace(critics=apply_gradients(state.critics, grads, state.hyperparameters.critic_lr))
    return state, metrics


def update_actor(args: Args, state: AgentState, batch: Batch) -> AgentState:
    """Updates the actor, and the networks that follow it and the critics."""
    hyperparameters = state.hyperparameters
    grads = jax.grad(actor_loss)(state.actor.params, args, state, batch)
    actor = apply_gradients(state.actor, grads, hyperparameters.actor_lr)
    target_actor_rate = hyperparameters.tau if args.plain else 1.0
    average_rate = jnp.maximum(hyperparameters.average_rate, AVERAGE_WARMUP / (AVERAGE_WARMUP + state.actor.step))
    return state._replace(
        actor=actor,
        target_actor=optax.incremental_update(actor.params, state.target_actor, target_actor_rate),
        target_critics=optax.incremental_update(state.critics.params, state.target_critics, hyperparameters.tau),
        policy=optax.incremental_update(actor.params, state.policy, average_rate),
    )


def update(args: Args, buffer: ReplayBuffer, state: AgentState, step: Array) -> tuple[AgentState, Metrics]:
    """One training step. Its random numbers depend only on the seed and `step`, so a resumed run is exact."""
    key = jax.random.fold_in(jax.random.key(state.hyperparameters.seed, impl=PRNG), step)
    batch_key, critic_key = jax.random.split(key)
    critic_batch, actor_batch = sample_batches(args, buffer, state, batch_key)
    state, metrics = update_critics(args, state, critic_batch, critic_key)
    # All runs of a grid share `step`, so this stays a real branch under vmap.
    is_actor_step = step % args.actor_every == 0
    state = jax.lax.cond(is_actor_step, lambda: update_actor(args, state, actor_batch), lambda: state)
    return state, metrics


@jax.enable_x64(False)  # The setting is per thread.
@partial(jax.jit, static_argnames="args", donate_argnames="state", compiler_options=COMPILER_OPTIONS)
def run_train_steps(args: Args, buffer: ReplayBuffer, state: AgentState, steps: Array) -> tuple[AgentState, Metrics]:
    """The pure training function of one run."""
    return jax.lax.scan(partial(update, args, buffer), state, steps)


@partial(jax.jit, static_argnames="args", donate_argnames="states")
def run_grid_steps(args: Args, buffer: ReplayBuffer, states: AgentState, steps: Array) -> tuple[AgentState, Metrics]:
    """The same for states that are stacked along a leading axis."""
    return jax.vmap(lambda state: jax.lax.scan(partial(update, args, buffer), state, steps))(states)


# ---- Initialisation and export ----


@partial(jax.jit, static_argnums=(0, 1, 2), compiler_options={"xla_backend_optimization_level": 0})  # It runs once.
def create_networks(args: Args, obs_size: int, action_size: int, seed: int) -> tuple[TrainState, ...]:
    actor_key, critic_key = jax.random.split(jax.random.key(seed, impl=PRNG))
    obs = jnp.zeros((1, obs_size))
    action = jnp.zeros((1, action_size))
    actor = Actor(args, action_size)
    critics = Critics(args)
    optimiser = optax.flatten(optax.adam(learning_rate=1.0))
    return (
        TrainState.create(apply_fn=actor.apply, params=actor.init(actor_key, obs), tx=optimiser),
        TrainState.create(apply_fn=critics.apply, params=critics.init(critic_key, obs, action), tx=optimiser),
    )


def create_run_states(args: Args, dataset: Dataset, grid: list[runs.Row], init: str | None = None) -> list[AgentState]:
    """Each run's first state, on the host. `init` names a stored run whose networks they start from."""
    gammas = list_discounts(args)
    value_scalings = {gamma: compute_value_scaling(dataset, gamma, args.plain) for gamma in gammas}

    def create_state(hyperparameters: Hyperparameters) -> AgentState:
        gamma = hyperparameters.gamma
        value_offset, value_scale = value_scalings[gamma]
        networks = create_networks(args, dataset.obs_size, dataset.action_size, hyperparameters.seed)
        actor, critics = jax.device_get(networks)
        if init:
            actor = actor.replace(params=runs.load_actor(init, dataset, actor.params))
            critic_params = runs.load_critics(init, dataset, critics.params, value_offset, value_scale)
            critics = critics.replace(params=critic_params)
        return AgentState(
            hyperparameters=hyperparameters,
            gamma_index=gammas.index(gamma),
            value_offset=value_offset,
            value_scale=value_scale,
            actor=actor,
            critics=critics,
            target_actor=actor.params,
            target_critics=critics.params,
            policy=actor.params,
        )

    states = [create_state(Hyperparameters(**values)) for values in grid]
    return jax.tree.map(lambda leaf: np.asarray(leaf, jnp.result_type(leaf)), states)


def export(dataset: Dataset, actor_params: Params) -> Policy:
    """The actor as a policy file. A fork that changes `Actor` or `select_action` changes this to match."""
    layers = get_dense_layers(actor_params)
    return Policy(layers, dataset.scaling, activation="relu")


def check_actor_export(args: Args, dataset: Dataset, actor_params: Params) -> None:
    """Refuses an actor that `export` would save as another function. Random weights expose layers that start at 0."""
    rng = np.random.default_rng(0)

    def sample_like(leaf: np.ndarray) -> np.ndarray:
        std = len(leaf) ** -0.5 if leaf.ndim > 1 else 0.1  # A larger bias would saturate the tanh, and hide errors.
        return rng.normal(0, std, leaf.shape).astype(np.float32)

    params = jax.tree.map(sample_like, actor_params)
    actor = Actor(replace(args, precision="float32"), dataset.action_size)
    apply_actor: Callable[..., Any] = actor.apply
    compute_action = jax.jit(lambda params, obs: select_action(apply_actor(params, obs)))
    check_export(partial(export, dataset, params), dataset, partial(compute_action, params))


# ---- Training ----


def is_vectorised(run_count: int) -> bool:
    """On one CPU device a thread per run is faster than vmap."""
    return run_count > 1 and (jax.default_backend() != "cpu" or jax.local_device_count() > 1)


def split_steps(first_step: int, last_step: int) -> list[np.ndarray]:
    """Each length of chunk is compiled separately, so the chunks are equal where a length divides the steps."""
    steps = np.arange(first_step, last_step + 1, dtype=np.int32)
    divisors = [length for length in range(MIN_STEP_CHUNK, STEP_CHUNK + 1) if len(steps) % length == 0]
    length = max(divisors, default=STEP_CHUNK)
    return np.split(steps, range(length, len(steps), length))


def train_in_threads(
    args: Args, buffer: ReplayBuffer, states: list[AgentState], chunks: list[np.ndarray], on_chunk: Callable[[int], Any]
) -> tuple[list[AgentState], list[Metrics]]:
    states = jax.device_put(states, may_alias=False)
    chunk_metrics = []
    with ThreadPoolExecutor() as pool:

        def run_chunk(state: AgentState, steps: np.ndarray) -> tuple[AgentState, Metrics]:
            return jax.block_until_ready(run_train_steps(args, buffer, state, jax.device_put(steps)))

        for steps in chunks:
            results = list(pool.map(run_chunk, states, cycle([steps])))
            states = [state for state, _ in results]
            chunk_metrics.append([metrics for _, metrics in results])
            on_chunk(len(steps))
    states, chunk_metrics = jax.device_get((states, chunk_metrics))
    return states, jax.tree.map(lambda *parts: np.concatenate(parts), *chunk_metrics)


def train_vectorised(
    args: Args, buffer: ReplayBuffer, states: list[AgentState], chunks: list[np.ndarray], on_chunk: Callable[[int], Any]
) -> tuple[list[AgentState], list[Metrics]]:
    """One vectorised program on each device. JAX's partitioner fails on the Philox generator, so this splits runs."""
    devices = jax.local_devices()[: len(states)]
    groups = [[states[index] for index in indices] for indices in np.array_split(range(len(states)), len(devices))]
    grids = jax.device_put([jax.tree.map(lambda *leaves: np.stack(leaves), *group) for group in groups], devices)
    buffers = [jax.device_put(buffer, device) for device in devices]
    chunk_metrics = []
    for steps in chunks:
        device_steps = [jax.device_put(steps, device) for device in devices]
        results = jax.block_until_ready(list(map(partial(run_grid_steps, args), buffers, grids, device_steps)))
        grids = [grid for grid, _ in results]
        chunk_metrics.append([metrics for _, metrics in results])
        on_chunk(len(steps))
    grids, chunk_metrics = jax.device_get((grids, chunk_metrics))
    grid_metrics = jax.tree.map(lambda *parts: np.concatenate(parts, axis=1), *chunk_metrics)
    return unstack(grids), unstack(grid_metrics)


def unstack(grids: list[Any]) -> list[Any]:
    """One tree for each run, from trees whose leaves have a leading axis of runs."""
    tree = jax.tree.map(lambda *leaves: np.concatenate(leaves), *grids)
    run_count = len(jax.tree.leaves(tree)[0])
    return [jax.tree.map(partial(np.take, indices=index, axis=0), tree) for index in range(run_count)]


def evaluate(args: Args, dataset: Dataset, state: AgentState) -> runs.Row:
    """The mean Q of logged rows and, where there is an env, the policy's returns."""
    compute_run_q = partial(compute_q, args, state)
    rows = np.linspace(0, dataset.row_count - 1, METRIC_ROW_COUNT).astype(int)
    q = np.asarray(compute_run_q(dataset.scaled.get_obs(rows), dataset.scaled.get_action(rows)))
    policy = export(dataset, state.policy)
    gamma = float(state.hyperparameters.gamma)
    return {"q": float(q.mean())} | dataset.evaluate_policy(policy, compute_run_q, args.eval_episodes, gamma)


def start_tracking(run: runs.RunDirectory, stack: ExitStack) -> list[Any]:
    """One Weights & Biases run for each run of the grid."""
    import wandb  # It takes over a second to import.

    group = f"{ALGORITHM}-{run.config['id']}"
    project = os.environ.get("WANDB_PROJECT", "pvp")
    start = partial(wandb.init, project=project, group=group, dir=run.path, resume="allow", reinit="create_new")
    try:
        return [
            stack.enter_context(start(id=f"{group}-{index}", config=run.config | labels))
            for index, labels in enumerate(run.labels)
        ]
    except wandb.Error as error:
        raise ValueError(f"--track: {error} (WANDB_MODE=offline needs no account; a sweep takes no grid)") from error


@jax.enable_x64(False)
def train(args: Args, dataset: Dataset | None = None) -> runs.Row:
    """Trains every run of the grid, and returns the content of summary.json."""
    if args.paper:
        args = runs.apply_preset(args, paper_args(args.dataset))
    dataset = datasets.load(args.dataset if dataset is None else dataset, args.env, args.plain)
    args = resolve_defaults(args, dataset)
    assert args.steps and args.eval_every
    grid = runs.expand_grid(args, Hyperparameters._fields)

    with ExitStack() as stack:
        run = stack.enter_context(runs.open_run(ALGORITHM, __file__, args, dataset, grid))
        dataset = run.dataset
        states = create_run_states(args, dataset, grid, init=None if run.step else args.init)
        check_actor_export(args, dataset, states[0].policy)
        states = run.restore_states(states)
        trackers = start_tracking(run, stack) if args.track else []
        run.write_config()
        for index in run.evaluated_indices:  # A policy file may be lost, or be ahead of the checkpoint.
            run.save_policy(index, export(dataset, states[index].policy))

        buffer = jax.device_put(build_replay_buffer(args, dataset))
        progress = stack.enter_context(tqdm(initial=run.step, total=args.steps, unit="step"))
        while run.step < args.steps and run.active_indices:
            last_step = min(args.steps, (run.step // args.eval_every + 1) * args.eval_every)
            chunks = split_steps(run.step + 1, last_step)
            indices = run.active_indices
            train_runs = train_vectorised if is_vectorised(len(indices)) else train_in_threads
            new_states, metrics = train_runs(
                args, buffer, [states[index] for index in indices], chunks, progress.update
            )

            for index, state, step_metrics in zip(indices, new_states, metrics, strict=True):
                if all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((state, step_metrics))):
                    states[index] = state
                    means = {name: float(values.mean(dtype=float)) for name, values in step_metrics.items()}
                    policy_file = run.save_policy(index, export(dataset, state.policy))
                    row = run.add_row(
                        index, last_step, means | evaluate(args, dataset, state) | {"policy": policy_file}
                    )
                    progress.set_postfix(runs.select_headline_metrics(row))
                else:
                    run.add_row(index, last_step, {"diverged": True})
            run.save_checkpoint(states)
            for row in run.rows[-len(indices) :] if trackers else []:
                trackers[row["run"]].log(row, step=last_step)
        progress.close()
        return run.finish()


def parse_args(argv: Sequence[str]) -> Args:
    """Flags override a stored run's settings, which override --paper's, which override the defaults."""
    parse = partial(tyro.cli, Args, args=runs.expand_boolean_flags(Args, argv), description=__doc__)
    given = parse()
    stored = runs.read_stored_flags(given, argv)
    defaults = Args(**stored)
    if given.paper:
        defaults = replace(paper_args(parse(default=defaults).dataset), **stored)
    return replace(parse(default=defaults), paper=False)  # The preset has been applied.


def main() -> None:
    runs.enable_compilation_cache()
    with runs.exit_on_error():
        runs.check_convergence(train(parse_args(sys.argv[1:])))


if __name__ == "__main__":
    main()
