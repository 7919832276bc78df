"""Model-based PVP: an actor-critic on rollouts of a dynamics ensemble, with a pessimistic prior over states.

The paper's deep methods put no prior on unseen states, where its GP does. Here an ensemble learns one step of the logs,
and the actor maximises the lambda-return G of short rollouts from logged states, by its gradient through the models.
Where the models disagree more than on the logs, or a step is far from them, it falls back to the prior mean mu:

    G_t = mu + w_t (r_t + gamma ((1 - lambda) V(s_t+1) + lambda G_t+1) - mu)

The weight w is 1 on the logs and falls to 0 away from them (`compute_state_weight`). The critic V regresses on G, as in
SHAC. Models can agree and still be wrong, so PVP-TD3's closed-form prior over actions applies too,
and --alpha sets its strength. The default is ten times PVP-TD3's, as a model's action gradients exceed a critic's.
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
from envs.datasets import Dataset, ScaledData, Window, fit_support
from envs.policy import Policy, check_export, get_dense_layers

ALGORITHM = "mb_pvp"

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
    gamma: Sweepable | None = None  # Discount; by default 0.99 (maze: 0.9), up to 0.997 where episodes terminate late
    alpha: Sweepable = 1e-2  # The strength of the prior over actions: a larger value keeps the policy nearer the data
    prior_mean: Sweepable | None = None  # mu, in the data's reward units; by default the least return they allow
    lookahead: int = 16  # Model steps in each rollout
    trace_decay: Sweepable = 0.95  # lambda: a larger value relies on the models more, and on the critic less
    batch_size: int = 256  # Transitions in each update, and model steps in each set of rollouts
    hidden: int = 128  # Width of the hidden layers
    model_hidden: int = 64  # The same in each member of the ensemble
    depth: tuple[int, ...] = (3, 2)  # Hidden layers of the actor, and of the critic and models; one number sets all
    precision: Literal["bfloat16", "float32"] = "float32"  # Of hidden matrix products; all else is float32
    model_lr: Sweepable = 2e-3  # Adam's learning rate for the models
    critic_lr: Sweepable = 1e-3  # Adam's learning rate for the critic
    actor_lr: Sweepable = 1e-3  # Adam's learning rate for the actor
    actor_every: int = 2  # Model updates between updates of the actor and the critic
    tau: Sweepable = 0.02  # Polyak rate of the critic and the models that rollouts use
    average_rate: Sweepable = 5e-5  # Polyak rate of the saved policy

    def __post_init__(self) -> None:
        runs.validate_flags(self, FLAG_RANGES)
        if len(self.depth) not in (1, 2):
            raise ValueError("--depth takes one number, or the actor's and the critics'")


FLAG_RANGES = {  # Any other number must be positive.
    "seed": (0, 2**31 - 1),
    "gamma": (0, 0.999999),
    "alpha": (0, np.inf),
    "prior_mean": (-np.inf, np.inf),
    "trace_decay": (0, 1),
    "tau": (0, 1),
    "average_rate": (0, 1),
}


class Hyperparameters(NamedTuple):
    """One run's value of each flag that a grid can vary."""

    seed: int
    gamma: float
    alpha: float
    prior_mean: float | None
    trace_decay: float
    model_lr: float
    critic_lr: float
    actor_lr: float
    tau: float
    average_rate: float


# ---- Constants ----

MEMBER_COUNT = 4  # Of the ensemble. Each omits one part of the rows. More estimate disagreement better, but slower.
FOLD_LENGTH = 16  # Consecutive rows in one part, since a row's neighbours would reveal it to the model that omits it.
MIN_MODEL_ERROR = 0.05  # In stds. Keeps an output that is easy to predict from taking over the models' loss.
DISAGREEMENT_RATE = 0.01  # Of the running mean of the largest disagreement in a logged batch: about 100 batches.
OUTPUT_INIT_STD = 0.01  # The members start near the mean change, and differ in the directions that no row constrains.
MIN_DISAGREEMENT = 1e-8  # A variance. Keeps w defined where the members agree exactly.
KERNEL_OFFSET = 4.0  # In squared radii. A smaller one makes w fall nearer the logs, and a loop's policy gain less.
MAX_LOG_SPARSITY = 20.0  # Keeps the inverse kernel finite. Here w is 0 to within rounding.
MIN_PROBABILITY = 1e-9  # Keeps the log-odds of terminating finite on logs where no step does, or every step.
MAX_CHANGE = 10.0  # In stds of the observation, in one step. It only keeps a runaway rollout finite.
WARMUP_STEPS = 200  # The time constant with which a weak prior takes effect, while the models learn.
ADAM_B2 = 0.99  # Gradients shrink by orders of magnitude as the prior weakens, and Adam's scale must follow.
AVERAGE_WARMUP = 4  # The saved policy mostly averages the last 1 / (1 + this) of a run, to forget the initial weights.

MAZE_DISCOUNT = 0.9  # Section 4.1.
MIN_DISCOUNT = 0.99  # A short horizon is easier to learn.
MAX_DISCOUNT = 0.997  # A long horizon sees a late failure.
STEP_RANGE = (10_000, 500_000)  # Of the default: enough for values to propagate, and at most the paper's budget.
MAX_STEPS_PER_ROW = 25  # At the default batch size, 6,400 passes over the data. More only memorise it.
MIN_STEP_COUNT = 2500  # The target networks need this many to carry a reward back over about 25 steps.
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

REFERENCE_ALPHA = 1e-3  # The paper's alpha. The closed form multiplies log w by alpha over this.
SUPPORT_WIDTH = 3.0  # The unit of z, in stds of the logged actions.
MIN_BEHAVIOUR_STD = 0.01  # Keeps z finite on logs of a deterministic controller.
BEHAVIOUR_STD_OFFSET = -1.0  # The behaviour model starts at a std of 0.3, typical of actions in [-1, 1].
TD_ERROR_RATE = 0.01  # Of the running mean of the TD error: about 100 batches.
SUFFICIENT_ROW_COUNT = 200_000  # More rows of one policy say no more about other actions.
PRIOR_STRENGTH_GAIN = 0.7  # Fitted. Larger is safer on narrow data, and gains less on broad data.
DENSITY_BANDWIDTH = 0.25  # In stds: the lengthscale of the paper's GP.
DENSITY_QUERY_COUNT = 256  # States at which the density is estimated: accuracy against start-up time.
DENSITY_BLOCK_SIZE = 4096  # Rows compared with them at a time, to bound memory.

METRIC_ROW_COUNT = 1024  # Logged rows over which the metric `q` is averaged.
MIN_STEP_CHUNK = 25  # In shorter calls, the cost of each call would show.
STEP_CHUNK = 100  # Steps per compiled call. On a CPU, XLA can hold 0.5 MB per step until the call returns.
COMPILER_OPTIONS: dict[str, Any] = {}  # Those of the other scripts slow down the ensemble's batched matrix products.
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
    default_steps = choose_step_count(dataset)
    gamma = choose_discount(dataset) if args.gamma is None else args.gamma
    if args.prior_mean is None and isinstance(gamma, float):  # In a grid of discounts, each run has its own.
        args = replace(args, prior_mean=compute_least_return(dataset, gamma))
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


def compute_prior_strength(dataset: Dataset, gamma: float) -> float:
    """The value gain, in TD errors, that justifies leaving the logged actions. As in the GP, data lowers it."""
    scarcity = max(SUFFICIENT_ROW_COUNT / dataset.row_count, 1) / (1 + estimate_state_density(dataset, gamma))
    standard_error = scarcity**0.5
    return PRIOR_STRENGTH_GAIN * float(2 * standard_error + scarcity)


def fit_step_support(dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """A matrix and centres, such that each logged observation and action, times the matrix, is within 1 of a centre."""
    steps = np.hstack([dataset.scaled.obs_table[: dataset.row_count], dataset.scaled.action])
    sample = steps[:: -(-dataset.row_count // SUFFICIENT_ROW_COUNT)]
    mean = sample.mean(axis=0, dtype=float)
    std = sample.std(axis=0, dtype=float).clip(min=MIN_BEHAVIOUR_STD)
    support = fit_support(steps, dataset.start_rows, lambda rows: (rows - mean) / std)
    whitening = support.whitening / std[:, None]
    return whitening, support.centres + mean @ whitening


# ---- Replay buffer ----


class ReplayBuffer(NamedTuple):
    """The dataset on the device. In a sampling table, each row's index occurs in proportion to its weight."""

    data: ScaledData
    reward: chex.Array
    terminal: chex.Array
    actor_tables: chex.Array  # One for each discount of the grid.
    change_mean: chex.Array  # Of the scaled observation in one step.
    change_std: chex.Array
    reward_mean: chex.Array  # This and the next two have two entries: for ordinary steps, and for terminal ones.
    reward_std: chex.Array
    reward_max: chex.Array
    termination_log_odds: chex.Numeric
    reward_formula: Callable[[Array, Array, Array], Array] | None  # Of scaled obs, action and next_obs, if it is known.


class Batch(NamedTuple):
    """Logged steps, in the networks' units."""

    rows: Array
    obs: Array  # With its encoded history.
    action: Array
    next_obs: Array  # Without it: the history follows exactly from the step, so it is not predicted.
    change: Array  # Of the observation, standardised.
    reward: Array  # Standardised.
    terminal: Array


def build_sampling_table(weights: np.ndarray) -> np.ndarray:
    boundaries = np.rint(SAMPLING_RESOLUTION * len(weights) * weights.cumsum() / weights.sum())
    entry_counts = np.diff(boundaries, prepend=0).astype(np.int32)
    return np.arange(len(weights), dtype=np.int32).repeat(entry_counts)


def scale_reward_formula(dataset: Dataset) -> Callable[[Array, Array, Array], Array] | None:
    """The user's formula on inputs in the networks' units, as a pytree."""
    formula = dataset.reward_function
    if formula is None:
        return None

    def compute_reward(obs: Any, action: Any, next_obs: Any) -> Array:
        scaling = dataset.scaling
        return formula(scaling.unscale_obs(obs), scaling.unscale_action(action), scaling.unscale_obs(next_obs))

    return jax.tree_util.Partial(compute_reward)


def build_replay_buffer(args: Args, dataset: Dataset) -> ReplayBuffer:
    """The actor's batch favours the starts of episodes, and episodes of high return."""
    start_weights = (dataset.step_indices < START_STEP_COUNT) / (1 + dataset.step_indices)
    weights = 1 - START_BATCH_SHARE + START_BATCH_SHARE * start_weights / start_weights.mean()
    return_gaps = (compute_return_gap(dataset, gamma) for gamma in list_discounts(args))
    actor_tables = np.stack([build_sampling_table(weights * np.exp(-RETURN_GAP_DECAY * gap)) for gap in return_gaps])

    rows = np.arange(0, dataset.row_count, -(-dataset.row_count // SUFFICIENT_ROW_COUNT))
    obs_change = dataset.scaled.obs_table[dataset.scaled.next_obs_indices[rows]] - dataset.scaled.obs_table[rows]
    reward = dataset.transitions.reward
    terminal = dataset.transitions.terminal
    reward_groups = [reward[mask] if mask.any() else reward for mask in (~terminal, terminal)]
    return ReplayBuffer(
        data=dataset.scaled,
        reward=reward,
        terminal=terminal,
        actor_tables=actor_tables,
        change_mean=obs_change.mean(axis=0),
        change_std=obs_change.std(axis=0),
        reward_mean=np.array([group.mean() for group in reward_groups]),
        reward_std=np.array([group.std() for group in reward_groups]),
        reward_max=np.array([group.max() for group in reward_groups]),
        termination_log_odds=np.log((terminal.mean() + MIN_PROBABILITY) / (1 - terminal.mean() + MIN_PROBABILITY)),
        reward_formula=scale_reward_formula(dataset),
    )


def standardise(value: Array, mean: chex.Array, std: chex.Array) -> Array:
    return (value - mean) / jnp.where(std > 0, std, 1)


def gather_batch(buffer: ReplayBuffer, rows: Array) -> Batch:
    window = buffer.data.get_window(rows)
    next_obs = buffer.data.get_next_window(rows).obs
    terminal = buffer.terminal[rows].astype(int)
    return Batch(
        rows=rows,
        obs=buffer.data.encode_window(window),
        action=buffer.data.get_action(rows),
        next_obs=next_obs,
        change=standardise(next_obs - window.obs, buffer.change_mean, buffer.change_std),
        reward=standardise(buffer.reward[rows], buffer.reward_mean[terminal], buffer.reward_std[terminal]),
        terminal=terminal,
    )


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
    feedback_mean: Array  # The same value, with its whole gradient, as a rollout's closed loop needs it.
    behaviour_mean: Array  # A Gaussian model of the logged actions.
    behaviour_std: Array


class Actor(nn.Module):
    args: Args
    action_size: int

    @nn.compact
    def __call__(self, obs: Array) -> ActorOutput:
        features = apply_hidden_layers(self.args, obs, self.args.depth[0])
        mean = apply_dense(features, self.action_size)
        logged_mean = apply_dense(features, self.action_size, nn.initializers.zeros, name="logged_mean")
        logged_std = apply_dense(features, self.action_size, nn.initializers.zeros, name="logged_std")
        return ActorOutput(
            mean=mean + jax.lax.stop_gradient(logged_mean),  # The policy learns a departure from the logged actions.
            feedback_mean=mean + logged_mean,
            behaviour_mean=jnp.tanh(logged_mean),
            behaviour_std=MIN_BEHAVIOUR_STD + nn.softplus(logged_std + BEHAVIOUR_STD_OFFSET),
        )


class Critic(nn.Module):
    args: Args

    @nn.compact
    def __call__(self, obs: Array) -> Array:
        """V(s), in units of value_scale around value_offset."""
        features = apply_hidden_layers(self.args, obs, self.args.depth[-1], layer_norm=True)
        return apply_dense(features, 1)[..., 0]


class Prediction(NamedTuple):
    change: Array  # Of the observation, standardised.
    termination: Array  # Log-odds, relative to the logs'.


class DynamicsModel(nn.Module):
    args: Args
    change_size: int

    @nn.compact
    def __call__(self, obs: Array, action: Array) -> Prediction:
        """The network is smooth and has a linear path, as dynamics mostly are."""
        inputs = jnp.concatenate([obs, action], axis=-1)
        features = inputs
        for _ in range(self.args.depth[-1]):
            features = nn.silu(apply_dense(features, self.args.model_hidden, nn.initializers.he_normal()))
        features = jnp.concatenate([features, inputs], axis=-1)
        outputs = apply_dense(features, self.change_size + 1, nn.initializers.normal(OUTPUT_INIT_STD))
        return Prediction(change=outputs[:, :-1], termination=outputs[:, -1])


# The predictions of all members, stacked along a leading axis.
Ensemble = nn.vmap(
    DynamicsModel, variable_axes={"params": 0}, split_rngs={"params": True}, in_axes=None, axis_size=MEMBER_COUNT
)


class RewardModel(nn.Module):
    args: Args

    @nn.compact
    def __call__(self, obs: Array, action: Array, next_obs: Array) -> Array:
        """The standardised reward of an ordinary step, and of a terminal one. ReLUs fit a cost's sharp minimum."""
        inputs = jnp.concatenate([obs, action, next_obs], axis=-1)
        return apply_dense(apply_hidden_layers(self.args, inputs, self.args.depth[-1]), 2)


class AgentState(NamedTuple):
    """Everything that differs between the runs of a grid."""

    hyperparameters: Hyperparameters
    gamma_index: int  # Selects the actor's sampling table.
    value_offset: float
    value_scale: float
    actor: TrainState
    value_critic: TrainState
    ensemble: TrainState
    reward_model: TrainState
    target_critic: Params
    target_ensemble: Params  # Rollouts use this and the next, as averaging removes the noise of single updates.
    target_reward_model: Params
    policy: Params  # The averaged actor, which is evaluated and saved.
    prior_mean: float
    prior_strength: float  # In TD errors.
    td_error: chex.Numeric  # The running mean of its absolute value, in reward units.
    logged_disagreement: chex.Numeric  # The running mean of the largest disagreement in a logged batch.
    support_whitening: chex.Array  # This and the next are from `fit_step_support`.
    support_centres: chex.Array


def select_action(output: ActorOutput) -> Array:
    return jnp.tanh(output.mean)


def predict_value(state: AgentState, critic_params: Params, obs: Array) -> Array:
    """V(s), in the data's reward units."""
    return state.value_offset + state.value_scale * state.value_critic.apply_fn(critic_params, obs)


# ---- Rollouts ----


class Rollout(NamedTuple):
    """Each field has the leading axes (steps, starts), and `obs` has one more step."""

    obs: Array
    reward: Array  # The expectation over terminating or not.
    discount: Array  # gamma times the probability of not terminating.
    weight: Array  # w


def compute_disagreement(predictions: Prediction) -> Array:
    """The variance of the members' standardised predictions, averaged over the observation's features."""
    chex.assert_axis_dimension(predictions.change, 0, MEMBER_COUNT)
    return predictions.change.var(axis=0).mean(axis=-1)


def compute_support_distance(state: AgentState, obs: Array, action: Array) -> Array:
    """The squared distance from a step, without its history, to the nearest centre. It is at most 1 on the logs."""
    centres = state.support_centres
    current_obs = obs[..., : len(state.support_whitening) - action.shape[-1]]
    whitened = jnp.matmul(jnp.concatenate([current_obs, action], axis=-1), state.support_whitening, precision="highest")
    partial_distances = jnp.square(centres).sum(axis=1) - 2 * jnp.matmul(whitened, centres.T, precision="highest")
    return jnp.square(whitened).sum(axis=-1) + partial_distances.min(axis=-1)


def compute_state_weight(state: AgentState, obs: Array, action: Array, predictions: Prediction) -> Array:
    """w: each multiple of the logs' largest uncertainty, beyond the first, counts like one more step of discount.

    Members that have all learnt a linear law agree far from the data. So the inverse of the GP's kernel counts too.
    """
    disagreement = compute_disagreement(predictions) / (state.logged_disagreement + MIN_DISAGREEMENT)
    squared_distance = compute_support_distance(state, obs, action)
    inverse_kernel = jnp.exp(jnp.minimum(squared_distance - KERNEL_OFFSET, MAX_LOG_SPARSITY))
    sparsity = jnp.maximum(squared_distance, inverse_kernel)
    excess = nn.relu(jnp.maximum(disagreement, sparsity) - 1)
    return 1 / (1 + (1 - state.hyperparameters.gamma) * excess)


def predict_reward(
    buffer: ReplayBuffer, state: AgentState, obs: Array, action: Array, next_obs: Array, termination: Array
) -> Array:
    """The expected reward, where `termination` is the probability that the step terminates."""
    if buffer.reward_formula is not None:
        return buffer.reward_formula(obs, action, next_obs)
    outputs = state.reward_model.apply_fn(state.target_reward_model, obs, action, next_obs)
    rewards = jnp.minimum(buffer.reward_mean + buffer.reward_std * outputs, buffer.reward_max)
    return (1 - termination) * rewards[..., 0] + termination * rewards[..., 1]


def run_rollouts(
    buffer: ReplayBuffer, state: AgentState, start: Window, noise: Array, action_offsets: Array
) -> Rollout:
    """Steps the ensemble's mean under the policy.

    For each step and start, `noise` holds a standardised disturbance, and `action_offsets` a change to the action.
    """

    def step_ensemble(window: Window, inputs: tuple[Array, Array]) -> tuple[Window, tuple[Window, Array, Prediction]]:
        step_noise, action_offset = inputs
        obs = buffer.data.encode_window(window)
        action = jnp.tanh(state.actor.apply_fn(state.actor.params, obs).feedback_mean) + action_offset
        action = action.clip(*buffer.data.get_window_action_bounds(window))
        predictions = state.ensemble.apply_fn(state.target_ensemble, obs, action)
        change = buffer.change_mean + buffer.change_std * (predictions.change.mean(axis=0) + step_noise)
        next_obs = window.obs + change.clip(-MAX_CHANGE, MAX_CHANGE)
        return window.advance(action, next_obs), (window, action, predictions)

    last_window, steps = jax.lax.scan(step_ensemble, start, (noise, action_offsets))
    windows, actions, predictions = steps
    windows = jax.tree.map(lambda steps, last: jnp.concatenate([steps, last[None]]), windows, last_window)
    predictions = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), predictions)  # The members' axis comes first.
    termination = nn.sigmoid(buffer.termination_log_odds + predictions.termination).mean(axis=0)
    obs = buffer.data.encode_window(windows)
    return Rollout(
        obs=obs,
        reward=predict_reward(buffer, state, windows.obs[:-1], actions, windows.obs[1:], termination),
        discount=state.hyperparameters.gamma * (1 - termination),
        weight=compute_state_weight(state, obs[:-1], actions, predictions),
    )


def compute_lambda_returns(state: AgentState, rollout: Rollout, values: Array) -> Array:
    """G_t for each step. `values` holds V(s_t) for each of rollout.obs."""
    trace_decay = state.hyperparameters.trace_decay

    def step_back(next_return: Array, step: tuple[Array, ...]) -> tuple[Array, Array]:
        reward, discount, weight, next_value = step
        data_return = reward + discount * ((1 - trace_decay) * next_value + trace_decay * next_return)
        posterior_return = state.prior_mean + weight * (data_return - state.prior_mean)
        return posterior_return, posterior_return

    steps = (rollout.reward, rollout.discount, rollout.weight, values[1:])
    return jax.lax.scan(step_back, values[-1], steps, reverse=True)[1]


def compute_action_gradients(
    buffer: ReplayBuffer, state: AgentState, start: Window, noise: Array
) -> tuple[Array, tuple[Rollout, Array, Array]]:
    """dG_0/da_t for each step and start, which takes the role of a critic's dQ/da; then the rollouts, V and G."""

    def compute_total_return(action_offsets: Array) -> tuple[Array, tuple[Rollout, Array, Array]]:
        rollout = run_rollouts(buffer, state, start, noise, action_offsets)
        values = predict_value(state, state.target_critic, rollout.obs)
        returns = compute_lambda_returns(state, rollout, values)
        return returns[0].sum(), (rollout, values, returns)

    action_size = buffer.data.action.shape[1]
    return jax.grad(compute_total_return, has_aux=True)(jnp.zeros((*noise.shape[:2], action_size)))


# ---- Losses ----


def ensemble_loss(ensemble_params: Params, buffer: ReplayBuffer, state: AgentState, batch: Batch) -> Array:
    """The members' negative log-likelihood, with each feature's noise scale profiled out.

    The noise is Laplace, so that a rare jump, such as a new setpoint, does not dominate.
    """
    predictions = state.ensemble.apply_fn(ensemble_params, batch.obs, batch.action)
    is_used = batch.rows // FOLD_LENGTH % MEMBER_COUNT != jnp.arange(MEMBER_COUNT)[:, None]
    mean_errors = (is_used[..., None] * jnp.abs(predictions.change - batch.change)).mean(axis=1)
    log_odds = buffer.termination_log_odds + predictions.termination
    termination_losses = (is_used * optax.sigmoid_binary_cross_entropy(log_odds, batch.terminal)).mean(axis=1)
    return (jnp.log(MIN_MODEL_ERROR + mean_errors).sum() + termination_losses.sum()) / MEMBER_COUNT


def reward_loss(reward_params: Params, state: AgentState, batch: Batch) -> Array:
    """The squared error, so that the model predicts the mean and a rare cost counts in full."""
    current_obs = batch.obs[:, : batch.next_obs.shape[1]]
    outputs = state.reward_model.apply_fn(reward_params, current_obs, batch.action, batch.next_obs)
    return jnp.square(jnp.where(batch.terminal, outputs[:, 1], outputs[:, 0]) - batch.reward).mean()


def critic_loss(critic_params: Params, state: AgentState, obs: Array, returns: Array) -> Array:
    errors = predict_value(state, critic_params, obs) - returns
    return jnp.square(errors / state.value_scale).mean()


def compute_value_margin(state: AgentState) -> Array:
    """f - mu at the data's mean value, in reward units."""
    return jnp.maximum(state.value_offset - state.prior_mean, state.value_scale)


def compute_log_weight(state: AgentState, output: ActorOutput, action: Array) -> Array:
    """log w: the log of the data's share in the posterior at `action`. It is 0 at the mean logged action.

    c is set so that, for small c, a departure of one std costs prior_strength / 2 TD errors.
    """
    mean = jax.lax.stop_gradient(output.behaviour_mean)
    std = jax.lax.stop_gradient(output.behaviour_std)
    z_squared = jnp.square((action - mean) / (SUPPORT_WIDTH * std)).sum(axis=1)
    log_c = jnp.log(SUPPORT_WIDTH**2 * state.prior_strength * state.td_error / compute_value_margin(state))
    log_weight = nn.softplus(log_c) - nn.softplus(log_c + z_squared / 2)
    return state.hyperparameters.alpha / REFERENCE_ALPHA * log_weight


def compute_behaviour_loss(state: AgentState, output: ActorOutput, logged_action: Array) -> Array:
    """Fits the Gaussian model of the logged actions. It shares layers with the policy, so it scales with the prior."""
    negative_log_likelihood = -jax.scipy.stats.norm.logpdf(logged_action, output.behaviour_mean, output.behaviour_std)
    variance = jnp.square(jax.lax.stop_gradient(output.behaviour_std))
    row_weights = variance / variance.mean()  # Otherwise the mean is fitted poorly wherever the std is large.
    strength = state.hyperparameters.alpha / REFERENCE_ALPHA * state.prior_strength * state.td_error
    return strength * (row_weights * negative_log_likelihood).sum(axis=1).mean()


def actor_loss(actor_params: Params, state: AgentState, batch: Batch, rollout_obs: Array, action_grads: Array) -> Array:
    """-G_0 to first order in the rollouts' actions, plus PVP-TD3's prior over actions at logged states."""
    step_count, start_count, _ = action_grads.shape
    # The gradient at step t carries (gamma lambda)^t. Dividing by their sum gives a mean over actions, like the prior.
    step_weights = (state.hyperparameters.gamma * state.hyperparameters.trace_decay) ** jnp.arange(step_count)
    actions = select_action(state.actor.apply_fn(actor_params, rollout_obs))
    loss = -(action_grads * actions).sum() / (start_count * step_weights.sum())

    output = state.actor.apply_fn(actor_params, batch.obs)
    support_penalty = -compute_value_margin(state) * compute_log_weight(state, output, select_action(output))
    loss += support_penalty.mean() + compute_behaviour_loss(state, output, batch.action)
    return loss / state.value_scale


@partial(jax.jit, static_argnames="args")
def compute_q(args: Args, state: AgentState, obs: Array, action: Array) -> Array:
    """The value that is reported and plotted: V(s), which is Q at the policy's action, under the prior at `action`."""
    weight = compute_state_weight(state, obs, action, state.ensemble.apply_fn(state.target_ensemble, obs, action))
    return state.prior_mean + weight * (predict_value(state, state.value_critic.params, obs) - state.prior_mean)


# ---- Update ----


def apply_gradients(network: TrainState, grads: Params, learning_rate: float) -> TrainState:
    """An Adam step. The learning rate is an argument, not a part of the optimiser, so that a grid can vary it."""
    updates, opt_state = network.tx.update(grads, network.opt_state)
    params = optax.tree.add_scale(network.params, learning_rate, updates)
    return network.replace(step=network.step + 1, params=params, opt_state=opt_state)


def update_models(args: Args, buffer: ReplayBuffer, state: AgentState, key: Array) -> tuple[AgentState, Metrics]:
    hyperparameters = state.hyperparameters
    batch = gather_batch(buffer, jax.random.randint(key, (args.batch_size,), 0, len(buffer.reward)))
    dynamics_loss, ensemble_grads = jax.value_and_grad(ensemble_loss)(state.ensemble.params, buffer, state, batch)
    ensemble = apply_gradients(state.ensemble, ensemble_grads, hyperparameters.model_lr)
    target_ensemble = optax.incremental_update(ensemble.params, state.target_ensemble, hyperparameters.tau)
    state = state._replace(ensemble=ensemble, target_ensemble=target_ensemble)
    if buffer.reward_formula is not None:
        return state, {"model_loss": dynamics_loss}

    reward_error, reward_grads = jax.value_and_grad(reward_loss)(state.reward_model.params, state, batch)
    reward_model = apply_gradients(state.reward_model, reward_grads, hyperparameters.model_lr)
    target_reward_model = optax.incremental_update(reward_model.params, state.target_reward_model, hyperparameters.tau)
    state = state._replace(reward_model=reward_model, target_reward_model=target_reward_model)
    return state, {"model_loss": dynamics_loss, "reward_loss": reward_error}


def compute_logged_residuals(
    args: Args, buffer: ReplayBuffer, state: AgentState, start_rows: Array
) -> tuple[Array, Array]:
    """The ensemble's errors on the logged steps that follow each start, and its largest disagreement on those steps.

    As disturbances, the errors keep their logged order, so that a drifting load persists and a setpoint stays in range.
    """
    rows = (start_rows + jnp.arange(args.lookahead)[:, None]) % len(buffer.reward)
    batch = gather_batch(buffer, rows.ravel())
    predictions = state.ensemble.apply_fn(state.target_ensemble, batch.obs, batch.action)
    residuals = batch.change - predictions.change.mean(axis=0)
    return residuals.reshape(*rows.shape, -1), compute_disagreement(predictions).max()


def apply_warmup(state: AgentState) -> AgentState:
    """The state with at least the reference alpha at first, so that the policy starts near the logged one."""
    floor = REFERENCE_ALPHA * jnp.exp(-state.ensemble.step / WARMUP_STEPS)
    alpha: Any = jnp.maximum(state.hyperparameters.alpha, floor)
    return state._replace(hyperparameters=state.hyperparameters._replace(alpha=alpha))


def update_actor(args: Args, buffer: ReplayBuffer, state: AgentState, key: Array) -> AgentState:
    """Updates the actor and the critic on one set of rollouts."""
    hyperparameters = state.hyperparameters
    entries = jax.random.randint(key, (args.batch_size,), 0, buffer.actor_tables.shape[1])
    batch = gather_batch(buffer, buffer.actor_tables[state.gamma_index, entries])
    start_rows = batch.rows[: -(-args.batch_size // args.lookahead)]
    noise, disagreement = compute_logged_residuals(args, buffer, state, start_rows)
    start = buffer.data.get_window(start_rows)
    action_grads, (rollout, values, returns) = compute_action_gradients(buffer, state, start, noise)

    actor_grads = jax.grad(actor_loss)(state.actor.params, apply_warmup(state), batch, rollout.obs[:-1], action_grads)
    critic_grads = jax.grad(critic_loss)(state.value_critic.params, state, rollout.obs[:-1], returns)
    actor = apply_gradients(state.actor, actor_grads, hyperparameters.actor_lr)
    critic = apply_gradients(state.value_critic, critic_grads, hyperparameters.critic_lr)

    td_error = jnp.abs(rollout.reward + rollout.discount * values[1:] - values[:-1]).mean()
    average_rate = jnp.maximum(hyperparameters.average_rate, AVERAGE_WARMUP / (AVERAGE_WARMUP + state.actor.step))
    return state._replace(
        actor=actor,
        value_critic=critic,
        target_critic=optax.incremental_update(critic.params, state.target_critic, hyperparameters.tau),
        policy=optax.incremental_update(actor.params, state.policy, average_rate),
        td_error=optax.incremental_update(td_error, state.td_error, TD_ERROR_RATE),
        logged_disagreement=optax.incremental_update(disagreement, state.logged_disagreement, DISAGREEMENT_RATE),
    )


def update(args: Args, buffer: ReplayBuffer, state: AgentState, step: Array) -> tuple[AgentState, Metrics]:
    """One training step. Its random numbers depend only on the seed and `step`, so a resumed run is exact."""
    key = jax.random.fold_in(jax.random.key(state.hyperparameters.seed, impl=PRNG), step)
    model_key, actor_key = jax.random.split(key)
    state, metrics = update_models(args, buffer, state, model_key)
    # All runs of a grid share `step`, so this stays a real branch under vmap.
    is_actor_step = step % args.actor_every == 0
    state = jax.lax.cond(is_actor_step, lambda: update_actor(args, buffer, state, actor_key), lambda: state)
    return state, metrics | {"td_error": state.td_error}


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


@partial(jax.jit, static_argnums=(0, 1, 2, 3), compiler_options={"xla_backend_optimization_level": 0})  # It runs once.
def create_networks(args: Args, obs_size: int, action_size: int, change_size: int, seed: int) -> tuple[TrainState, ...]:
    actor_key, critic_key, ensemble_key, reward_key = jax.random.split(jax.random.key(seed, impl=PRNG), 4)
    obs = jnp.zeros((1, obs_size))
    action = jnp.zeros((1, action_size))
    actor = Actor(args, action_size)
    critic = Critic(args)
    ensemble = Ensemble(args, change_size)
    reward_model = RewardModel(args)
    current_obs = obs[:, :change_size]
    reward_params = reward_model.init(reward_key, current_obs, action, current_obs)
    optimiser = optax.flatten(optax.adam(learning_rate=1.0, b2=ADAM_B2))
    return (
        TrainState.create(apply_fn=actor.apply, params=actor.init(actor_key, obs), tx=optimiser),
        TrainState.create(apply_fn=critic.apply, params=critic.init(critic_key, obs), tx=optimiser),
        TrainState.create(apply_fn=ensemble.apply, params=ensemble.init(ensemble_key, obs, action), tx=optimiser),
        TrainState.create(apply_fn=reward_model.apply, params=reward_params, tx=optimiser),
    )


def start_behaviour_model_at_policy(args: Args, actor_params: Any) -> Params:
    """The same policy, as a departure of 0. Otherwise it would be added twice once the behaviour model has learnt."""
    layers = actor_params["params"]
    output_name = f"Dense_{args.depth[0]}"
    return {"params": layers | {"logged_mean": layers[output_name], output_name: layers["logged_mean"]}}


def create_run_states(args: Args, dataset: Dataset, grid: list[runs.Row], init: str | None = None) -> list[AgentState]:
    """Each run's first state, on the host. `init` names a stored run whose policy they start from."""
    gammas = list_discounts(args)
    value_scalings = {gamma: compute_value_scaling(dataset, gamma) for gamma in gammas}
    least_returns = {gamma: compute_least_return(dataset, gamma) for gamma in gammas}
    prior_strengths = {gamma: compute_prior_strength(dataset, gamma) for gamma in gammas}
    support_whitening, support_centres = fit_step_support(dataset)
    sizes = (dataset.obs_size, dataset.action_size, dataset.transitions.obs.shape[1])

    def create_state(hyperparameters: Hyperparameters) -> AgentState:
        gamma = hyperparameters.gamma
        value_offset, value_scale = value_scalings[gamma]
        actor, critic, ensemble, reward_model = jax.device_get(create_networks(args, *sizes, hyperparameters.seed))
        if init:
            actor = actor.replace(params=runs.load_actor(init, dataset, actor.params))
            actor = actor.replace(params=start_behaviour_model_at_policy(args, actor.params))
        return AgentState(
            hyperparameters=hyperparameters,
            gamma_index=gammas.index(gamma),
            value_offset=value_offset,
            value_scale=value_scale,
            actor=actor,
            value_critic=critic,
            ensemble=ensemble,
            reward_model=reward_model,
            target_critic=critic.params,
            target_ensemble=ensemble.params,
            target_reward_model=reward_model.params,
            policy=actor.params,
            prior_mean=least_returns[gamma] if hyperparameters.prior_mean is None else hyperparameters.prior_mean,
            prior_strength=prior_strengths[gamma],
            td_error=value_scale,
            logged_disagreement=1.0,
            support_whitening=support_whitening,
            support_centres=support_centres,
        )

    states = [create_state(Hyperparameters(**values)) for values in grid]
    return jax.tree.map(lambda leaf: np.asarray(leaf, jnp.result_type(leaf)), states)


def export(dataset: Dataset, actor_params: Params) -> Policy:
    """The actor as a policy file. A fork that changes `Actor` or `select_action` changes this to match."""
    layers = get_dense_layers(actor_params)
    weight, bias = layers[-1]
    logged_weight, logged_bias = get_dense_layers(actor_params, "logged_mean")[0]
    layers[-1] = (weight + logged_weight, bias + logged_bias)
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
    dataset = datasets.load(args.dataset if dataset is None else dataset, args.env)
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
    """Flags override a stored run's settings, which override the defaults."""
    parse = partial(tyro.cli, Args, args=runs.expand_boolean_flags(Args, argv), description=__doc__)
    return parse(default=Args(**runs.read_stored_flags(parse(), argv)))


def main() -> None:
    runs.enable_compilation_cache()
    with runs.exit_on_error():
        runs.check_convergence(train(parse_args(sys.argv[1:])))


if __name__ == "__main__":
    main()
