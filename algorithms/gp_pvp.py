"""GP-PVP: a pessimistic value prior with Gaussian-process inference (Valdettaro and Faisal, Algorithm 1).

Q has a GP prior with a low mean mu and an RBF kernel on x = (s, a). With x' = (s', pi(s')), each logged reward observes

    r = Q(x) - gamma Q(x') + noise                                                                               (Eq. 2)

A step (`update`) conditions on all rewards (Eqs. 3-6), and moves the actor up the posterior mean with x' held fixed.

--paper runs Algorithm 1 with exact inference (`condition_exactly`) and a fixed kernel. The default departs from it: it
conditions through inducing points (`condition_on_inducing_points`), fits the lengthscales and the noise
(`update_scales`), starts from a clone of the behaviour policy (`clone_behaviour`), takes several minibatch steps of the
actor for each posterior, and penalises a saturated tanh.

With --policy FILE nothing is trained: it reports that policy's value and 95% interval (`estimate_policy_value`).
"""

import json
import math
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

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
from jax.scipy.linalg import cho_solve, solve_triangular
from optax import Params
from tqdm import tqdm

from envs import datasets, runs
from envs.datasets import Dataset, ScaledData
from envs.policy import Policy, check_export, get_dense_layers

ALGORITHM = "gp_pvp"

Metrics = dict[str, Array]
Sweepable = float | tuple[float, ...]  # Several values run a grid.


# ---- Flags ----


@dataclass(frozen=True)
class Args:
    dataset: str = "toy-maze"  # toy-maze, a file of logs, a Minari id or directory, or a D4RL name
    env: str | None = None  # Gymnasium id to evaluate in, for data that names none
    seed: int | tuple[int, ...] = 0  # Several values run a grid, as for any flag that takes a float
    steps: int | None = None  # Posterior updates; by default from 1,000 on small data to 40 on large
    eval_every: int | None = None  # Steps between evaluations and checkpoints; by default from 100 to 10
    eval_episodes: int = 10  # Episodes in an evaluation; the maze always runs its 100 starts
    out: str | None = None  # The run directory; by default a new one under runs/
    resume: bool = False  # Continue the run in --out
    init: str | None = None  # Start from the actor in this run directory
    track: bool = False  # Log to Weights & Biases
    paper: bool = False  # Use the paper's settings for every flag that is not given
    gamma: Sweepable | None = None  # Discount; by default 0.99 (maze: 0.9)
    prior_mean: Sweepable | None = None  # mu, in the data's reward units; by default the least return they allow
    prior_std: Sweepable | None = None  # The kernel's amplitude; by default the distance from mu to the data's values
    reward_noise: Sweepable | None = None  # sigma_r in Eq. 5; by default fitted
    state_lengthscale: Sweepable | None = None  # By default fitted
    action_lengthscale: Sweepable | None = None  # For actions in [-1, 1]; by default fitted
    standardise: bool = True  # Measure distances between standardised states, or in the data's units
    plain: bool = False  # The paper's observation scaling and prior mean, with no history, cloning or tanh penalty
    inducing: int | None = 400  # Number of inducing points; None makes inference exact
    policy: str | None = None  # Evaluate this policy file, MODULE:FUNCTION or MODULE:CLASS instead of training
    hidden: int = 256  # Width of the hidden layers
    depth: tuple[int, ...] = (2,)  # Hidden layers of the actor; a second number, for a deep run's critics, is ignored
    actor_lr: Sweepable = 1e-3  # Adam's learning rate for the actor

    def __post_init__(self) -> None:
        runs.validate_flags(self, FLAG_RANGES)


FLAG_RANGES = {  # Any other number must be positive.
    "seed": (0, 2**31 - 1),
    "gamma": (0, 0.999999),
    "prior_mean": (-np.inf, np.inf),
}


class Hyperparameters(NamedTuple):
    """One run's value of each flag that a grid can vary."""

    seed: int
    gamma: float
    prior_mean: float | None
    prior_std: float | None
    reward_noise: float | None
    state_lengthscale: float | None
    action_lengthscale: float | None
    actor_lr: float


def paper_args(dataset: str) -> Args:
    """Section 4.1 of the paper. It does not state prior_std, reward_noise or actor_lr."""
    return Args(
        dataset=dataset,
        prior_std=1.0,
        reward_noise=0.1,
        state_lengthscale=0.25,
        action_lengthscale=0.25,
        standardise=False,
        plain=True,
        inducing=None,
        actor_lr=3e-4,
    )


# ---- Constants ----

MAZE_DISCOUNT = 0.9  # Section 4.1.
DEFAULT_DISCOUNT = 0.99  # The paper's, on D4RL.
STEP_RANGE = (40, 1000)  # Of the default: enough policy iterations to converge, and at most the paper's budget.
ROW_BUDGET = 100_000  # Rows times steps in a default run, within that range. A step on more rows does more.
EVAL_COUNT = 10  # Points in a default learning curve.
MIN_EVAL_INTERVAL = 10  # An evaluation costs one more posterior, and its rollouts.

RARE_REWARD_QUANTILE = 1e-3  # Rewards below this quantile count once in the least return, not for ever.

MAX_KERNEL_SIZE = 5000  # Rows of a square kernel matrix. One Cholesky factor of this size takes 200 MB.
BLOCK_SIZE = 2500  # Rows in one kernel matrix or one pass of the actor, to bound memory.
SAMPLE_SIZE = 2500  # Rows from which inducing points, likelihood batches and start states come: coverage against time.
JITTER = 1e-8  # On a unit kernel's diagonal, so that duplicate points have a Cholesky factor.

INITIAL_SCALES = (0.5, 0.5, 0.02)  # Where fitting starts: the two lengthscales, and the noise over the prior's std.
SCALES_LR = 0.05  # Adam's step in their logs: faster fitting against more jitter between steps.
LIKELIHOOD_BATCH_SIZE = 400  # Rows in one likelihood, which costs their cube.
MAX_SCALES_UPDATE_COUNT = 10  # For each posterior. More would fit targets that are out of date.
NEIGHBOUR_COUNT = 24  # Inducing points that the kernel may span on REFERENCE_ROW_COUNT rows. More weaken the prior.
REFERENCE_ROW_COUNT = 100
NEIGHBOUR_GROWTH = 0.065  # The exponent by which that limit grows with the rows, as they leave fewer holes to smooth.
MAX_LOG_ACTION_LENGTHSCALE = 2.0  # Beyond it Q is flat over [-1, 1], and the actor has no gradient.
MIN_LOG_NOISE = -7.0  # Over the prior's std. The targets are the GP's own, so it would trust them without limit.
SCALE_PENALTY = 10.0  # On the squared log excess over these limits, against a log-likelihood for one row.

ROWS_PER_UPDATE = 100  # A posterior's cost grows with the rows, so the actor and the scales get an update for so many.
MAX_ACTOR_UPDATE_COUNT = 100  # For each posterior. More would exploit a posterior that is out of date.
ACTOR_BATCH_SIZE = 256  # As in the deep scripts.
CLONING_UPDATE_COUNT = 300  # Enough to start on the logged action's peak of Q; the posterior does the rest.
CLONING_LR = 1e-3  # Adam's usual rate.
SATURATION_LIMIT = 2.0  # Before the tanh: 96% of the action's range.
SATURATION_PENALTY = 1e-3  # In prior stds. Larger keeps the actor responsive, and further from the action's bounds.

EVALUATION_ROW_BUDGET = 8000  # Rows times fits of the scales for --policy.
EVALUATION_FIT_RANGE = (8, 80)  # Either end allows the scales 80 updates.
ERROR_CLIP_QUANTILE = 0.01  # Bellman errors are clipped at each end, so that a few cannot set the interval.
SYSTEMATIC_ERROR_FACTOR = 3.0  # A policy can dwell where the error is several times its mean over the logs.
INTERVAL_STD_COUNT = 1.96  # 95% of a normal distribution.

MIN_STEP_CHUNK = 25  # In shorter calls, the cost of each call would show.
STEP_CHUNK = 100  # Steps per compiled call. On a CPU, XLA can hold 0.5 MB per step until the call returns.
PRNG = "philox2x32"  # Compiles faster than JAX's default generator.


# ---- Dataset statistics ----


def resolve_defaults(args: Args, dataset: Dataset) -> Args:
    """Fills in the flags whose defaults depend on the data."""
    kernel_size = min(args.inducing, 2 * dataset.row_count) if args.inducing else dataset.row_count
    if kernel_size > MAX_KERNEL_SIZE:
        raise ValueError(
            f"the GP takes at most {MAX_KERNEL_SIZE:,} rows or inducing points, not {kernel_size:,}; see --inducing"
        )
    affordable_steps = round(ROW_BUDGET // dataset.row_count, -1)  # So that the evaluations divide the run evenly.
    default_steps = int(np.clip(affordable_steps, *STEP_RANGE)) if args.inducing else STEP_RANGE[1]
    default_gamma = MAZE_DISCOUNT if dataset.is_maze else DEFAULT_DISCOUNT
    args = replace(
        args,
        dataset=dataset.name,
        gamma=default_gamma if args.gamma is None else args.gamma,
        steps=args.steps or default_steps,
        eval_every=args.eval_every or max(default_steps // EVAL_COUNT, MIN_EVAL_INTERVAL),
    )
    gamma = args.gamma
    if isinstance(gamma, float):  # In a grid of discounts or prior means, each run has its own prior.
        if args.prior_mean is None:
            args = replace(args, prior_mean=compute_least_return(dataset, gamma, args.plain))
        if args.prior_std is None and isinstance(args.prior_mean, float):
            args = replace(args, prior_std=compute_prior_std(dataset, gamma, args.prior_mean))
    return args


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


def compute_prior_std(dataset: Dataset, gamma: float, prior_mean: float) -> float:
    """The constant Q - mu that would explain rewards as far from their prior mean as the logged ones are."""
    value_share = 1 - gamma * ~dataset.transitions.terminal  # By Eq. 2, a constant Q implies the reward value_share Q.
    residual = dataset.transitions.reward - value_share * prior_mean
    return float(np.sqrt(np.square(residual).mean()) / value_share.mean()) or 1.0


# ---- Replay buffer ----


class ReplayBuffer(NamedTuple):
    """The dataset on the device."""

    data: ScaledData
    reward: chex.Array
    terminal: chex.Array
    obs_unit: chex.Array  # The length in the kernel of one unit of each network input.


def build_replay_buffer(args: Args, dataset: Dataset) -> ReplayBuffer:
    obs_unit = np.ones(dataset.obs_size)
    if not args.standardise:  # Encoded lags follow the observations, and have no units of their own.
        obs_unit[: len(dataset.scaling.obs_std)] = dataset.scaling.obs_std
    return ReplayBuffer(dataset.scaled, dataset.transitions.reward, dataset.transitions.terminal, obs_unit)


def get_sample_rows(row_count: int) -> np.ndarray:
    """At most SAMPLE_SIZE evenly spaced rows."""
    return np.arange(0, row_count, math.ceil(row_count / SAMPLE_SIZE))


def split_rows(row_count: int) -> Array:
    """The rows' indices, in equal blocks of at most BLOCK_SIZE. The last block can run past `row_count`."""
    block_count = math.ceil(row_count / BLOCK_SIZE)
    return jnp.arange(block_count * math.ceil(row_count / block_count)).reshape(block_count, -1)


# ---- Networks ----


def apply_dense(x: Array, size: int, kernel_init: Initializer | None = None, **options: Any) -> Array:
    """A dense layer, by default with PyTorch's initialisation, which the paper inherits."""

    def sample_uniform(key: Array, shape: Sequence[int], dtype: Any = float) -> Array:
        return jax.random.uniform(key, shape, dtype, -1, 1) / x.shape[-1] ** 0.5

    options["kernel_init"] = kernel_init or sample_uniform
    options["bias_init"] = nn.initializers.zeros if kernel_init else sample_uniform
    return nn.Dense(size, precision="highest", **options)(x)  # Otherwise a GPU rounds float32 to TF32.


class Actor(nn.Module):
    args: Args
    action_size: int

    @nn.compact
    def __call__(self, obs: Array) -> Array:
        """The action before the tanh."""
        features = obs
        for _ in range(self.args.depth[0]):
            features = nn.relu(apply_dense(features, self.args.hidden))
        return apply_dense(features, self.action_size)


class AgentState(NamedTuple):
    """Everything that differs between the runs of a grid."""

    hyperparameters: Hyperparameters
    prior_mean: float
    prior_std: float
    actor: TrainState
    scales: Array  # Logs of the state's lengthscale, the action's, and the reward noise over prior_std.


def select_action(output: Array) -> Array:
    return jnp.tanh(output)


def compute_next_actions(buffer: ReplayBuffer, state: AgentState) -> Array:
    """pi(s') for every row."""

    def compute_block_actions(rows: Array) -> Array:
        output = state.actor.apply_fn(state.actor.params, buffer.data.get_next_obs(rows))
        return select_action(output).clip(*buffer.data.get_next_action_bounds(rows))

    row_count = len(buffer.reward)
    actions = jax.lax.map(compute_block_actions, split_rows(row_count) % row_count)
    return actions.reshape(-1, actions.shape[-1])[:row_count]


# ---- Inference ----


class RewardModel(NamedTuple):
    """Eq. 2 for each row, less its prior mean: residual = f(x) - discount f(next_x) + noise, where f = Q - mu."""

    x: Array
    next_x: Array
    discount: Array  # gamma_i: gamma, or 0 after a terminal.
    residual: Array


class Posterior(NamedTuple):
    """Functions of a batch of kernel inputs."""

    compute_mean: Callable[[Array], Array]
    compute_covariance: Callable[[Array], Array]


def compute_kernel_inputs(buffer: ReplayBuffer, scales: Array, obs: Array, action: Array) -> Array:
    """x = (s, a), in lengthscales."""
    state_lengthscale, action_lengthscale, _ = jnp.exp(scales)
    return jnp.hstack([obs * buffer.obs_unit / state_lengthscale, action / action_lengthscale])


def compute_kernel(x: Array, y: Array) -> Array:
    """k = k_s k_a with unit variance: an RBF on (s, a) is the product of one on states and one on actions."""
    chex.assert_rank([x, y], 2)
    return jnp.exp(x @ y.T - jnp.square(x).sum(axis=1)[:, None] / 2 - jnp.square(y).sum(axis=1) / 2)


def compute_noise_variance(scales: Array) -> Array:
    """sigma_r^2, over the prior's variance."""
    return jnp.exp(2 * scales[2])


def compute_cholesky(matrix: Array, diagonal: chex.Numeric) -> Array:
    """The lower Cholesky factor of matrix + diagonal I."""
    return jnp.linalg.cholesky(matrix + diagonal * jnp.eye(len(matrix)), symmetrize_input=False)


def build_reward_model(buffer: ReplayBuffer, state: AgentState, next_action: Array) -> RewardModel:
    """Eq. 2 for the policy that takes `next_action`. As in the paper, no gradient passes through it."""
    rows = jnp.arange(len(buffer.reward))
    action = buffer.data.get_action(rows)
    chex.assert_equal_shape([action, next_action])
    next_action = jax.lax.stop_gradient(next_action)
    discount = state.hyperparameters.gamma * (1 - buffer.terminal.astype(float))
    return RewardModel(
        x=compute_kernel_inputs(buffer, state.scales, buffer.data.get_obs(rows), action),
        next_x=compute_kernel_inputs(buffer, state.scales, buffer.data.get_next_obs(rows), next_action),
        discount=discount,
        residual=buffer.reward - (1 - discount) * state.prior_mean,
    )


def compute_reward_covariance(model: RewardModel) -> Array:
    """Eq. 3: K_R, with the entries cov(r_i, r_j)."""
    cross_term = model.discount * compute_kernel(model.x, model.next_x)  # gamma_j k(x_i, x'_j)
    next_term = jnp.outer(model.discount, model.discount) * compute_kernel(model.next_x, model.next_x)
    return compute_kernel(model.x, model.x) - cross_term - cross_term.T + next_term


def compute_value_reward_covariance(model: RewardModel, query: Array) -> Array:
    """Eq. 4: the transpose of K_QR, with the entries cov(Q(s, a), r_i)."""
    covariance = compute_kernel(query, model.x) - model.discount * compute_kernel(query, model.next_x)
    chex.assert_shape(covariance, (len(query), len(model.residual)))
    return covariance


def condition_exactly(model: RewardModel, noise_variance: Array) -> Posterior:
    """Eqs. 5 and 6 for f, under a prior of zero mean and unit variance. The cost is cubic in the rows."""
    factor = compute_cholesky(compute_reward_covariance(model), noise_variance)
    solve = partial(cho_solve, (factor, True))  # Multiplies by (K_R + sigma_r^2 I)^-1.
    weights = solve(model.residual)

    def compute_mean(query: Array) -> Array:  # Eq. 5
        return compute_value_reward_covariance(model, query) @ weights

    def compute_covariance(query: Array) -> Array:  # Eq. 6
        cross_covariance = compute_value_reward_covariance(model, query)
        return compute_kernel(query, query) - cross_covariance @ solve(cross_covariance.T)

    return Posterior(compute_mean, compute_covariance)


def select_inducing_points(model: RewardModel, point_count: int) -> Array:
    """Farthest-point sampling from x and x', so that rare regions are covered too."""
    rows = get_sample_rows(len(model.x))
    candidates = jnp.concatenate([model.x[rows], model.next_x[rows]])

    def select_farthest(squared_distances: Array, _: None) -> tuple[Array, Array]:
        point = candidates[squared_distances.argmax()]
        return jnp.minimum(squared_distances, jnp.square(candidates - point).sum(axis=1)), point

    initial_distances = jnp.full(len(candidates), jnp.inf)
    _, points = jax.lax.scan(select_farthest, initial_distances, length=min(point_count, len(candidates)))
    return points


class FeatureMoments(NamedTuple):
    """Sums over the rows of phi(x) times each of these, for the features phi."""

    features: Array  # phi(x)
    differences: Array  # phi(x) - discount phi(x')
    residual: Array


def sum_feature_moments(model: RewardModel, compute_features: Callable[[Array], Array]) -> FeatureMoments:
    """Works through the rows in equal blocks. The last is filled up with repeated rows of zero weight."""
    row_count = len(model.x)
    blocks = split_rows(row_count)

    def compute_block_moments(rows: Array) -> FeatureMoments:
        block = RewardModel(*(column[rows % row_count] for column in model))
        features = (rows < row_count) * compute_features(block.x)
        differences = features - block.discount * compute_features(block.next_x)
        return FeatureMoments(features @ features.T, features @ differences.T, features @ block.residual)

    def add_block(total: FeatureMoments, rows: Array) -> tuple[FeatureMoments, None]:
        return optax.tree.add(total, compute_block_moments(rows)), None

    zeros = optax.tree.zeros_like(jax.eval_shape(compute_block_moments, blocks[0]))
    return jax.lax.scan(add_block, zeros, blocks)[0]


def condition_on_inducing_points(model: RewardModel, noise_variance: Array, point_count: int) -> Posterior:
    """Approximates f by phi(x) . w with standard normal weights w. The cost is linear in the rows.

    As in least-squares TD, Eq. 2 is first projected on phi(x). That leaves out whatever x does not predict, such as
    noise in x', which would otherwise flatten Q.
    """
    inducing_points = select_inducing_points(model, point_count)
    kernel_factor = compute_cholesky(compute_kernel(inducing_points, inducing_points), JITTER)
    whitening = solve_triangular(kernel_factor, jnp.eye(len(inducing_points)), lower=True)

    def compute_features(x: Array) -> Array:
        """phi, with a column for each row of x. With rows instead, XLA's float64 products on a CPU are far slower."""
        return whitening @ compute_kernel(inducing_points, x)

    # The projected equations are targets = design w + noise: a Bayesian linear regression.
    moments = sum_feature_moments(model, compute_features)
    projector = compute_cholesky(moments.features, noise_variance)
    design = solve_triangular(projector, moments.differences, lower=True)
    targets = solve_triangular(projector, moments.residual, lower=True)
    solve = partial(cho_solve, (compute_cholesky(design.T @ design, noise_variance), True))
    weights = solve(design.T @ targets)
    chex.assert_shape(weights, (len(inducing_points),))
    kernel_weights = weights @ whitening  # Makes the cost of the mean linear in the inducing points.

    def compute_mean(query: Array) -> Array:
        return compute_kernel(query, inducing_points) @ kernel_weights

    def compute_covariance(query: Array) -> Array:
        features = compute_features(query)
        prior_remainder = compute_kernel(query, query) - features.T @ features
        return prior_remainder + noise_variance * features.T @ solve(features)

    return Posterior(compute_mean, compute_covariance)


def compute_posterior(args: Args, buffer: ReplayBuffer, state: AgentState, next_action: Array) -> Posterior:
    """p(Q | D, pi) in reward units, for the policy that takes `next_action` at the logged next states."""
    model = build_reward_model(buffer, state, next_action)
    noise_variance = compute_noise_variance(state.scales)
    if args.inducing:
        posterior = condition_on_inducing_points(model, noise_variance, args.inducing)
    else:
        posterior = condition_exactly(model, noise_variance)
    return Posterior(
        compute_mean=lambda query: state.prior_mean + posterior.compute_mean(query),
        compute_covariance=lambda query: state.prior_std**2 * posterior.compute_covariance(query),
    )


@jax.enable_x64(True)
@partial(jax.jit, static_argnames="args")
def compute_q(args: Args, buffer: ReplayBuffer, state: AgentState, obs: Array, action: Array) -> Array:
    """The posterior mean of the actor's Q, which is reported and plotted, at inputs in the networks' units."""
    posterior = compute_posterior(args, buffer, state, compute_next_actions(buffer, state))
    return posterior.compute_mean(compute_kernel_inputs(buffer, state.scales, obs, action))


@jax.enable_x64(True)
@partial(jax.jit, static_argnames="args")
def compute_q_std(args: Args, buffer: ReplayBuffer, state: AgentState, obs: Array, action: Array) -> Array:
    """Its posterior std."""
    posterior = compute_posterior(args, buffer, state, compute_next_actions(buffer, state))
    query = compute_kernel_inputs(buffer, state.scales, obs, action)
    variance = jax.vmap(posterior.compute_covariance)(query[:, None]).ravel()  # The diagonal alone.
    return jnp.sqrt(variance.clip(min=0))


# ---- Losses ----


def actor_loss(
    actor_params: Params, args: Args, buffer: ReplayBuffer, state: AgentState, posterior: Posterior, rows: Array
) -> tuple[Array, Array]:
    """-J(theta) of Algorithm 1, as a mean over `rows` in prior stds. Also returns the mean Q."""
    obs = buffer.data.get_obs(rows)
    output = state.actor.apply_fn(actor_params, obs)
    action = select_action(output)
    # The gradient passes through the clip, so that an action beyond max_action_change can come back.
    action += jax.lax.stop_gradient(action.clip(*buffer.data.get_action_bounds(rows)) - action)
    q = posterior.compute_mean(compute_kernel_inputs(buffer, state.scales, obs, action))
    chex.assert_shape(q, (len(rows),))
    loss = -q.mean() / state.prior_std
    if not args.plain:  # A saturated tanh could not follow the next posterior.
        loss += SATURATION_PENALTY * jnp.square(nn.relu(jnp.abs(output) - SATURATION_LIMIT)).mean()
    return loss, q.mean()


def compute_td_targets(
    buffer: ReplayBuffer, state: AgentState, posterior: Posterior, next_action: Array
) -> tuple[Array, Array]:
    """y = r + gamma Q(x') under the posterior mean, and the errors y - Q(x), at the sample rows."""
    rows = get_sample_rows(len(buffer.reward))
    model = build_reward_model(buffer, state, next_action)
    targets = buffer.reward[rows] + model.discount[rows] * posterior.compute_mean(model.next_x[rows])
    return targets, targets - posterior.compute_mean(model.x[rows])


def compute_scale_penalty(args: Args, scales: Array, mean_kernel: Array, row_count: int) -> Array:
    """Soft limits on the scales. Fitted freely to its own targets, the GP would smooth the prior away."""
    log_state_lengthscale, log_action_lengthscale, log_noise = scales
    point_count = min(args.inducing or LIKELIHOOD_BATCH_SIZE, LIKELIHOOD_BATCH_SIZE)
    max_neighbour_count = NEIGHBOUR_COUNT * (row_count / REFERENCE_ROW_COUNT) ** NEIGHBOUR_GROWTH
    excesses = [
        jnp.log(point_count * mean_kernel / max_neighbour_count),
        log_state_lengthscale - log_action_lengthscale,  # Else Q could ignore the state, and follow the action alone.
        log_action_lengthscale - MAX_LOG_ACTION_LENGTHSCALE,
        MIN_LOG_NOISE - log_noise,
    ]
    return SCALE_PENALTY * jnp.square(nn.relu(jnp.stack(excesses))).sum()


def scales_loss(
    scales: Array, args: Args, buffer: ReplayBuffer, state: AgentState, rows: Array, targets: Array
) -> Array:
    """The negative log marginal likelihood, per row, of a GP regression on the TD targets of `rows`."""
    x = compute_kernel_inputs(buffer, scales, buffer.data.get_obs(rows), buffer.data.get_action(rows))
    covariance = compute_kernel(x, x) + (compute_noise_variance(scales) + JITTER) * jnp.eye(len(rows))
    scaled_targets = (targets - state.prior_mean) / state.prior_std
    log_likelihood: Any = jax.scipy.stats.multivariate_normal.logpdf(scaled_targets, jnp.zeros(len(rows)), covariance)
    return -log_likelihood / len(rows) + compute_scale_penalty(args, scales, covariance.mean(), len(buffer.reward))


# ---- Update ----


def apply_gradients(network: TrainState, grads: Params, learning_rate: float) -> TrainState:
    """An Adam step. The learning rate is an argument, not a part of the optimiser, so that a grid can vary it."""
    updates, opt_state = network.tx.update(grads, network.opt_state)
    params = optax.tree.add_scale(network.params, learning_rate, updates)
    return network.replace(step=network.step + 1, params=params, opt_state=opt_state)


def get_fitted_scales(hyperparameters: Hyperparameters) -> np.ndarray:
    """For each of the scales, whether it is fitted. One that a flag gives is held fixed."""
    flags = (hyperparameters.state_lengthscale, hyperparameters.action_lengthscale, hyperparameters.reward_noise)
    return np.array([flag is None for flag in flags])


def update_scales(args: Args, buffer: ReplayBuffer, state: AgentState, targets: Array, key: Array) -> Array:
    """Scales under which the sample rows' TD targets are likelier."""
    is_fitted = get_fitted_scales(state.hyperparameters)
    if not is_fitted.any():
        return state.scales
    rows = jnp.asarray(get_sample_rows(len(buffer.reward)))
    optimiser = optax.adam(SCALES_LR)

    def apply_batch(carry: tuple[Array, optax.OptState], key: Array) -> tuple[tuple[Array, optax.OptState], None]:
        scales, opt_state = carry
        batch = jax.random.choice(key, len(rows), [min(len(rows), LIKELIHOOD_BATCH_SIZE)], replace=False)
        grads = jax.grad(scales_loss)(scales, args, buffer, state, rows[batch], targets[batch])
        updates, opt_state = optimiser.update(is_fitted * grads, opt_state)
        return (scales + updates, opt_state), None

    keys = jax.random.split(key, min(math.ceil(len(rows) / ROWS_PER_UPDATE), MAX_SCALES_UPDATE_COUNT))
    (scales, _), _ = jax.lax.scan(apply_batch, (state.scales, optimiser.init(state.scales)), keys)
    return scales


def sample_actor_batches(args: Args, row_count: int, key: Array) -> Array:
    """The rows of each actor update. With exact inference there is one update on all rows, as in Algorithm 1."""
    if not args.inducing:
        return jnp.arange(row_count)[None]
    update_count = min(math.ceil(row_count / ROWS_PER_UPDATE), MAX_ACTOR_UPDATE_COUNT)
    return jax.random.randint(key, (update_count, ACTOR_BATCH_SIZE), 0, row_count)


def update_actor(
    args: Args, buffer: ReplayBuffer, state: AgentState, posterior: Posterior, key: Array
) -> tuple[TrainState, Array]:
    """Gradient ascent on J(theta) under one posterior. Returns the actor, and the mean Q of each batch."""
    learning_rate = jnp.float32(state.hyperparameters.actor_lr)  # Only inference needs float64.

    def apply_batch(actor: TrainState, rows: Array) -> tuple[TrainState, Array]:
        grads, q = jax.grad(actor_loss, has_aux=True)(actor.params, args, buffer, state, posterior, rows)
        return apply_gradients(actor, grads, learning_rate), q

    return jax.lax.scan(apply_batch, state.actor, sample_actor_batches(args, len(buffer.reward), key))


def update(args: Args, buffer: ReplayBuffer, state: AgentState, step: Array) -> tuple[AgentState, Metrics]:
    """One iteration of Algorithm 1. Its random numbers depend only on the seed and `step`, so resuming is exact."""
    key = jax.random.fold_in(jax.random.key(state.hyperparameters.seed, impl=PRNG), step)
    actor_key, scales_key = jax.random.split(key)
    next_action = compute_next_actions(buffer, state)
    posterior = compute_posterior(args, buffer, state, next_action)
    actor, q = update_actor(args, buffer, state, posterior, actor_key)
    targets, td_errors = compute_td_targets(buffer, state, posterior, next_action)
    scales = update_scales(args, buffer, state, targets, scales_key)
    return state._replace(actor=actor, scales=scales), {"td_loss": jnp.square(td_errors).mean(), "q": q.mean()}


@jax.enable_x64(True)  # Cholesky factors of near-duplicate transitions need it. The setting is per thread.
@partial(jax.jit, static_argnames="args", donate_argnames="state")
def run_train_steps(args: Args, buffer: ReplayBuffer, state: AgentState, steps: Array) -> tuple[AgentState, Metrics]:
    """The pure training function of one run."""
    return jax.lax.scan(partial(update, args, buffer), state, steps)


# ---- Initialisation and export ----


@partial(jax.jit, static_argnums=(0, 1, 2), compiler_options={"xla_backend_optimization_level": 0})  # It runs once.
def create_actor(args: Args, obs_size: int, action_size: int, seed: int) -> TrainState:
    actor = Actor(args, action_size)
    params = actor.init(jax.random.key(seed, impl=PRNG), jnp.zeros((1, obs_size), jnp.float32))
    return TrainState.create(apply_fn=actor.apply, params=params, tx=optax.adam(learning_rate=1.0))


def create_scales(hyperparameters: Hyperparameters, prior_std: float) -> Array:
    state_lengthscale, action_lengthscale, relative_noise = INITIAL_SCALES
    if hyperparameters.reward_noise:
        relative_noise = hyperparameters.reward_noise / prior_std
    state_lengthscale = hyperparameters.state_lengthscale or state_lengthscale
    action_lengthscale = hyperparameters.action_lengthscale or action_lengthscale
    return jnp.asarray(np.log([state_lengthscale, action_lengthscale, relative_noise]))


@jax.enable_x64(True)
def create_run_states(args: Args, dataset: Dataset, grid: list[runs.Row], init: str | None = None) -> list[AgentState]:
    """Each run's first state, on the host. `init` names a stored run whose actor they start from."""

    def create_state(hyperparameters: Hyperparameters) -> AgentState:
        prior_mean = hyperparameters.prior_mean
        if prior_mean is None:
            prior_mean = compute_least_return(dataset, hyperparameters.gamma, args.plain)
        prior_std = hyperparameters.prior_std or compute_prior_std(dataset, hyperparameters.gamma, prior_mean)
        actor = jax.device_get(create_actor(args, dataset.obs_size, dataset.action_size, hyperparameters.seed))
        if init:
            actor = actor.replace(params=runs.load_actor(init, dataset, actor.params))
        return AgentState(hyperparameters, prior_mean, prior_std, actor, create_scales(hyperparameters, prior_std))

    states = [create_state(Hyperparameters(**values)) for values in grid]
    return jax.tree.map(lambda leaf: np.asarray(leaf, jnp.result_type(leaf)), states)


@jax.enable_x64(True)
@jax.jit
def clone_behaviour(buffer: ReplayBuffer, state: AgentState) -> AgentState:
    """Regresses the actor on the logged actions, so that policy iteration starts at the behaviour policy.

    Under a random actor x' is out of distribution, so logged actions look worthless until values have propagated. By
    then the actor has settled on peaks of Q that the kernel extrapolates from neighbouring states.
    """

    def compute_loss(actor_params: Params, rows: Array) -> Array:
        action = select_action(state.actor.apply_fn(actor_params, buffer.data.get_obs(rows)))
        return jnp.square(action - buffer.data.get_action(rows)).mean()

    def apply_batch(actor: TrainState, rows: Array) -> tuple[TrainState, None]:
        return apply_gradients(actor, jax.grad(compute_loss)(actor.params, rows), CLONING_LR), None

    key = jax.random.fold_in(jax.random.key(state.hyperparameters.seed, impl=PRNG), 0)  # Training starts at step 1.
    batches = jax.random.randint(key, (CLONING_UPDATE_COUNT, ACTOR_BATCH_SIZE), 0, len(buffer.reward))
    actor, _ = jax.lax.scan(apply_batch, state.actor, batches)
    return state._replace(actor=state.actor.replace(params=actor.params))  # Adam starts afresh on J.


def export(dataset: Dataset, actor_params: Params) -> Policy:
    """The actor as a policy file. A fork that changes `Actor` or `select_action` changes this to match."""
    return Policy(get_dense_layers(actor_params), dataset.scaling, activation="relu")


def check_actor_export(args: Args, dataset: Dataset, actor_params: Params) -> None:
    """Refuses an actor that `export` would save as another function. Random weights expose layers that start at 0."""
    rng = np.random.default_rng(0)

    def sample_like(leaf: np.ndarray) -> np.ndarray:
        std = len(leaf) ** -0.5 if leaf.ndim > 1 else 0.1  # A larger bias would saturate the tanh, and hide errors.
        return rng.normal(0, std, leaf.shape).astype(np.float32)

    params = jax.tree.map(sample_like, actor_params)
    actor = Actor(args, dataset.action_size)
    apply_actor: Callable[..., Any] = actor.apply
    compute_action = jax.jit(lambda params, obs: select_action(apply_actor(params, obs)))
    check_export(partial(export, dataset, params), dataset, partial(compute_action, params))


# ---- The value of a given policy ----


@partial(jax.jit, static_argnames="args")
def fit_scales(args: Args, buffer: ReplayBuffer, state: AgentState, next_action: Array) -> tuple[Array, Array]:
    """Alternates inference and `update_scales` for a fixed policy. Returns the scales and the last TD errors."""

    def apply_fit(scales: Array, key: Array) -> tuple[Array, Array]:
        current_state = state._replace(scales=scales)
        posterior = compute_posterior(args, buffer, current_state, next_action)
        targets, td_errors = compute_td_targets(buffer, current_state, posterior, next_action)
        return update_scales(args, buffer, current_state, targets, key), td_errors

    fit_count = int(np.clip(EVALUATION_ROW_BUDGET // len(next_action), *EVALUATION_FIT_RANGE))
    keys = jax.random.split(jax.random.key(state.hyperparameters.seed, impl=PRNG), fit_count)
    scales, td_errors = jax.lax.scan(apply_fit, state.scales, keys)
    return scales, td_errors[-1]


@jax.jit
def compute_systematic_variance(buffer: ReplayBuffer, scales: Array, td_errors: Array) -> Array:
    """The covariance of each sample row's TD error with its nearest neighbour's. Independent noise has none."""
    rows = get_sample_rows(len(buffer.reward))
    x = compute_kernel_inputs(buffer, scales, buffer.data.get_obs(rows), buffer.data.get_action(rows))
    partial_distances = jnp.square(x).sum(axis=1) - 2 * x @ x.T
    neighbours = jnp.fill_diagonal(partial_distances, jnp.inf, inplace=False).argmin(axis=1)
    limits = jnp.quantile(td_errors, jnp.array([ERROR_CLIP_QUANTILE, 1 - ERROR_CLIP_QUANTILE]))
    td_errors = td_errors.clip(*limits)
    return (td_errors * td_errors[neighbours]).mean().clip(min=0)


@partial(jax.jit, static_argnames="args")
def compute_start_values(
    args: Args, buffer: ReplayBuffer, state: AgentState, next_action: Array, obs: Array, action: Array
) -> tuple[Array, Array]:
    """The posterior mean of Q at each (obs, action), and the posterior variance of their average."""
    posterior = compute_posterior(args, buffer, state, next_action)
    query = compute_kernel_inputs(buffer, state.scales, obs, action)
    return posterior.compute_mean(query), posterior.compute_covariance(query).mean().clip(min=0)


@jax.enable_x64(True)
def estimate_policy_value(args: Args, dataset: Dataset, state: AgentState, policy: Any) -> runs.Row:
    """The policy's mean value over the data's start states, with a 95% interval and, given an env, its returns."""
    buffer = jax.device_put(build_replay_buffer(args, dataset))
    next_action = dataset.compute_scaled_actions(policy, np.arange(dataset.row_count), at_next_obs=True)
    start_rows = dataset.start_rows[get_sample_rows(len(dataset.start_rows))]
    start_obs = dataset.scaled.get_obs(start_rows)
    start_action = dataset.compute_scaled_actions(policy, start_rows)
    gamma = float(state.hyperparameters.gamma)

    is_fitted = get_fitted_scales(state.hyperparameters).any()
    if is_fitted:
        scales, td_errors = fit_scales(args, buffer, state, next_action)
        state = state._replace(scales=scales)
    values, variance = compute_start_values(args, buffer, state, next_action, start_obs, start_action)
    if is_fitted:  # A fitted prior is not calibrated. The starts are a sample, and systematic errors add up.
        systematic_variance = compute_systematic_variance(buffer, scales, td_errors)
        variance += values.var() / len(values) + systematic_variance * (SYSTEMATIC_ERROR_FACTOR / (1 - gamma)) ** 2

    value = float(values.mean())
    std = math.sqrt(variance)
    interval = [value - INTERVAL_STD_COUNT * std, value + INTERVAL_STD_COUNT * std]
    metrics = dataset.evaluate_policy(policy, lambda obs, action: value, args.eval_episodes, gamma)
    return metrics | {"value": value, "std": std, "interval": interval, "diverged": not math.isfinite(value + std)}


def report_policy_value(args: Args, dataset: Dataset, grid: list[runs.Row], source: str) -> runs.Row:
    """The --policy command: one estimate for each run of the grid. Returns the content of summary.json."""
    policy = dataset.load_policy(source)
    with runs.open_run(ALGORITHM, __file__, args, dataset, grid) as run:
        rows = []
        for labels, state in zip(run.labels, create_run_states(args, dataset, grid), strict=True):
            row = labels | {"policy": str(source)} | estimate_policy_value(args, dataset, state, policy)
            low, high = row["interval"]
            print(f"Value {row['value']:.4g}; 95% interval {low:.4g} to {high:.4g}")
            if dataset.simulator:
                print(f"Rollouts give {row['true_value']:.4g}")
            rows.append(row)
        summary = {"transitions": dataset.row_count, "runs": rows}
        run.write_config()
        run.write_file("summary.json", json.dumps(summary, indent=2).encode())
        return summary


# ---- Training ----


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


def evaluate(args: Args, dataset: Dataset, buffer: ReplayBuffer, state: AgentState) -> runs.Row:
    """The policy's returns, where there is an env."""
    policy = export(dataset, state.actor.params)
    gamma = float(state.hyperparameters.gamma)
    return dataset.evaluate_policy(policy, partial(compute_q, args, buffer, state), args.eval_episodes, gamma)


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


@jax.enable_x64(True)
def train(args: Args, dataset: Dataset | None = None) -> runs.Row:
    """Trains every run of the grid, and returns the content of summary.json."""
    if args.paper:
        args = runs.apply_preset(args, paper_args(args.dataset))
    dataset = datasets.load(args.dataset if dataset is None else dataset, args.env, args.plain)
    args = resolve_defaults(args, dataset)
    assert args.steps and args.eval_every
    grid = runs.expand_grid(args, Hyperparameters._fields)
    if args.policy:
        return report_policy_value(args, dataset, grid, args.policy)

    with ExitStack() as stack:
        run = stack.enter_context(runs.open_run(ALGORITHM, __file__, args, dataset, grid))
        dataset = run.dataset
        states = create_run_states(args, dataset, grid, init=None if run.step else args.init)
        check_actor_export(args, dataset, states[0].actor.params)
        states = run.restore_states(states)
        trackers = start_tracking(run, stack) if args.track else []
        run.write_config()
        for index in run.evaluated_indices:  # A policy file may be lost, or be ahead of the checkpoint.
            run.save_policy(index, export(dataset, states[index].actor.params))

        buffer = jax.device_put(build_replay_buffer(args, dataset))
        if not (run.step or args.init or args.plain):
            states = jax.device_get([clone_behaviour(buffer, state) for state in states])
        progress = stack.enter_context(tqdm(initial=run.step, total=args.steps, unit="step"))
        while run.step < args.steps and run.active_indices:
            last_step = min(args.steps, (run.step // args.eval_every + 1) * args.eval_every)
            chunks = split_steps(run.step + 1, last_step)
            indices = run.active_indices
            # No vmap: batched Cholesky factorisations can deadlock XLA's thread pool on a CPU.
            new_states, metrics = train_in_threads(
                args, buffer, [states[index] for index in indices], chunks, progress.update
            )

            for index, state, step_metrics in zip(indices, new_states, metrics, strict=True):
                if all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((state, step_metrics))):
                    states[index] = state
                    means = {name: float(values.mean(dtype=float)) for name, values in step_metrics.items()}
                    policy_file = run.save_policy(index, export(dataset, state.actor.params))
                    row = run.add_row(
                        index, last_step, means | evaluate(args, dataset, buffer, state) | {"policy": policy_file}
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
