"""Trains SAC online until it earns a given return, and writes stand-in Minari datasets.

NAME/medium-v0 holds rollouts of the stopped policy, and NAME/medium-replay-v0 everything that it saw in
training. They go where Minari keeps datasets: $MINARI_DATASETS_PATH, or ~/.minari/datasets.
"""

import math
import sys
import warnings
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import minari
import numpy as np
import tyro
from jax import Array
from minari.data_collector import EpisodeBuffer
from minari.storage.datasets_root_dir import get_dataset_path
from tqdm import tqdm

from algorithms import sac
from envs import runs
from envs.controllers import ArrayFunction
from envs.datasets import Dataset, Transitions
from envs.datasets.dataset import create_dataset
from envs.policy import Policy, Scaling, get_dense_layers
from envs.rollout import DEFAULT_TIME_LIMIT, LOCKSTEP_EPISODE_COUNT, Episode, Simulator

UPDATES_PER_CALL = 50  # Amortises the cost of a call. At most this many updates run ahead of the env.
CHECK_EPISODE_COUNT = 20  # Confirm that one good episode was not chance.
ONLINE_SETTINGS = sac.Args(depth=(2,), lookahead=1, tau=0.005, average_rate=1.0, target_entropy=-1.0)  # Standard SAC's.


@dataclass(frozen=True)
class Args:
    env: str  # Gymnasium id
    stop_return: float  # Training stops when the sampling policy earns this on average
    max_return: float = np.inf  # And no more than this: a policy can jump far past --stop-return
    name: str | None = None  # Minari namespace; by default stand-in/ENV
    transitions: int = 1_000_000  # Size of the medium set, rounded up to a whole episode
    noise: float = 0.0  # In the medium set: the chance of a uniform action, and the std of noise on the others
    warm_up: int = 10_000  # Steps of uniform actions before training
    max_steps: int = 1_000_000  # Give up after this many steps
    seed: int = 0  # Of training and collection


class OnlineResult(NamedTuple):
    sample_action: ArrayFunction  # The stochastic policy.
    policy: Policy  # Its mean.
    episodes: list[Episode]  # Those that it was trained on.


def draw_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**30))


def add_action_noise(policy: ArrayFunction, scaling: Scaling, level: float, rng: np.random.Generator) -> ArrayFunction:
    """With probability `level` a uniform action; otherwise Gaussian noise of that std, on actions in [-1, 1]."""

    def sample_action(obs: np.ndarray) -> np.ndarray:
        action = scaling.scale_action(policy(obs))
        is_uniform = rng.random((len(obs), 1)) < level
        action = np.where(is_uniform, rng.uniform(-1, 1, action.shape), rng.normal(action, level))
        return scaling.unscale_action(action).astype(np.float32)

    return sample_action


def create_sampler(state: sac.AgentState, scaling: Scaling, rng: np.random.Generator) -> ArrayFunction:
    """`sac.sample_action` in NumPy, since a JAX call for each env step would cost more than the step."""
    params = jax.device_get(state.actor.params)
    *hidden_layers, (mean_weight, mean_bias) = get_dense_layers(params)
    std_weight, std_bias = get_dense_layers(params, "std")[0]

    def sample_action(obs: np.ndarray) -> np.ndarray:
        features = obs
        for weight, bias in hidden_layers:
            features = np.maximum(features @ weight + bias, 0)
        mean = features @ mean_weight + mean_bias
        log_std = np.clip(features @ std_weight + std_bias + sac.LOG_STD_OFFSET, *sac.LOG_STD_RANGE)
        action = np.tanh(rng.normal(mean, np.exp(log_std)))
        return scaling.unscale_action(action).astype(np.float32)

    return sample_action


def count_transitions(episodes: list[Episode]) -> int:
    return sum(len(episode.reward) for episode in episodes)


def collect_episodes(simulator: Simulator, policy: ArrayFunction, transition_count: int, seed: int) -> list[Episode]:
    """Whole episodes with at least that many transitions."""
    episodes: list[Episode] = []
    while transition_count > 0:
        needed_count = math.ceil(transition_count / (simulator.time_limit or DEFAULT_TIME_LIMIT))
        new_episodes = simulator.rollout(policy, min(needed_count, LOCKSTEP_EPISODE_COUNT), seed + len(episodes))
        episodes += new_episodes
        transition_count -= count_transitions(new_episodes)
    return episodes


def get_episode_ends(episodes: list[Episode]) -> np.ndarray:
    """Whether each transition is its episode's last."""
    lengths = [len(episode.reward) for episode in episodes]
    return np.concatenate([np.arange(length) == length - 1 for length in lengths])


def join_episodes(episodes: list[Episode]) -> Transitions:
    join = partial(np.concatenate, dtype=np.float32)
    return Transitions(
        obs=join([episode.obs[:-1] for episode in episodes]),
        action=join([episode.action for episode in episodes]),
        reward=join([episode.reward for episode in episodes]),
        next_obs=join([episode.obs[1:] for episode in episodes]),
        terminal=np.concatenate([get_episode_ends([episode]) & episode.terminated for episode in episodes]),
    )


@partial(jax.jit, static_argnames="settings")
def run_online_updates(settings: sac.Args, state: sac.AgentState, samples: Transitions, steps: Array) -> sac.AgentState:
    """SAC's update on batches that are sampled on the host, since the replay buffer grows."""

    def update(state: sac.AgentState, inputs: tuple[Transitions, Array]) -> tuple[sac.AgentState, None]:
        sample, step = inputs
        discount = state.hyperparameters.gamma * ~jax.numpy.asarray(sample.terminal)
        bounds: Any = (-1.0, 1.0)
        obs, action, reward, next_obs, _ = map(jax.numpy.asarray, sample)
        batch = sac.Batch(obs, action, reward, discount, next_obs, bounds, bounds)
        key = jax.random.fold_in(jax.random.key(state.hyperparameters.seed, impl=sac.PRNG), step)
        critic_key, actor_key = jax.random.split(key)
        state, _ = sac.update_critics(settings, state, batch, critic_key)
        update_actor = partial(sac.update_actor, settings, state, batch, actor_key)
        return jax.lax.cond(step % settings.actor_every == 0, update_actor, lambda: state), None

    return jax.lax.scan(update, state, (samples, steps))[0]


def collect_warm_up(args: Args, simulator: Simulator, rng: np.random.Generator) -> tuple[Dataset, list[Episode]]:
    """Episodes of uniform actions, and their dataset, in which observations are not rescaled."""
    obs_size, action_size = simulator.sizes
    space = simulator.action_space
    scaling = Scaling(np.zeros(obs_size, np.float32), np.ones(obs_size, np.float32), space.low, space.high)
    sample_uniform = add_action_noise(lambda obs: np.zeros((len(obs), action_size)), scaling, 1.0, rng)
    episodes = collect_episodes(simulator, sample_uniform, args.warm_up, draw_seed(rng))
    dataset = create_dataset(join_episodes(episodes), get_episode_ends(episodes), simulator=simulator, history=0)
    return dataset.with_scaling(scaling), episodes


def train_online(args: Args, simulator: Simulator, rng: np.random.Generator) -> OnlineResult:
    """Alternates an episode with one update for each of its steps."""
    dataset, episodes = collect_warm_up(args, simulator, rng)
    settings = sac.resolve_defaults(replace(ONLINE_SETTINGS, seed=args.seed), dataset)
    (state,) = sac.create_run_states(settings, dataset, runs.expand_grid(settings, sac.Hyperparameters._fields))
    new_transitions = dataset.transitions
    replay = Transitions._make(np.zeros((args.max_steps, *array.shape[1:]), array.dtype) for array in new_transitions)
    row_count = 0
    step = dataset.row_count

    with tqdm(desc=args.env, unit="step") as progress:
        while row_count + len(new_transitions.reward) <= args.max_steps:
            scaled = new_transitions._replace(action=dataset.scaling.scale_action(new_transitions.action))
            for column, values in zip(replay, scaled, strict=True):
                column[row_count : row_count + len(values)] = values
            row_count += len(scaled.reward)
            while step < row_count:
                rows = rng.integers(row_count, size=(UPDATES_PER_CALL, settings.batch_size))
                samples = Transitions._make(column[rows] for column in replay)
                state = run_online_updates(settings, state, samples, step + np.arange(UPDATES_PER_CALL))
                step += UPDATES_PER_CALL

            sample_action = create_sampler(state, dataset.scaling, rng)
            (episode,) = simulator.rollout(sample_action, 1, draw_seed(rng))
            episodes.append(episode)
            new_transitions = join_episodes([episode])
            progress.set_postfix({"return": episode.reward.sum()}, refresh=False)
            progress.update(len(episode.reward))
            if episode.reward.sum() >= args.stop_return:
                check_episodes = simulator.rollout(sample_action, CHECK_EPISODE_COUNT, draw_seed(rng))
                mean_return = np.mean([episode.reward.sum() for episode in check_episodes])
                if args.stop_return <= mean_return <= args.max_return:
                    return OnlineResult(sample_action, sac.export(dataset, jax.device_get(state.policy)), episodes)
    raise ValueError(f"SAC's return did not reach [{args.stop_return}, {args.max_return}] in {args.max_steps} steps")


def unflatten_obs(space: gym.Space, obs: np.ndarray) -> np.ndarray | dict:
    """Rows of flat observations in the form of their space, which for a Dict is an array for each key."""
    if not isinstance(space, gym.spaces.Dict):
        return obs
    boundaries = np.cumsum([gym.spaces.flatdim(subspace) for subspace in space.values()])
    parts = np.split(obs, boundaries[:-1], axis=1)
    return {key: unflatten_obs(space[key], part) for key, part in zip(space, parts, strict=True)}


def write_dataset(dataset_id: str, episodes: list[Episode], simulator: Simulator, policy: Policy) -> None:
    buffers = []
    for episode in episodes:
        is_last = get_episode_ends([episode])
        columns: dict[str, Any] = {
            "observations": unflatten_obs(simulator.observation_space, episode.obs),
            "actions": episode.action,
            "rewards": episode.reward,
            "terminations": is_last & episode.terminated,
            "truncations": is_last & (not episode.terminated),
        }
        buffers.append(EpisodeBuffer(**columns))
    with warnings.catch_warnings(action="ignore"):  # Minari asks for authors and links.
        minari.create_dataset_from_buffers(dataset_id, buffers, simulator.create_env(), algorithm_name="SAC")
    policy.save(get_dataset_path(dataset_id) / "behaviour.safetensors")
    print(f"{dataset_id}: {count_transitions(episodes):,} transitions, {simulator.compute_metrics(episodes)}")


def collect_datasets(args: Args) -> None:
    if not 0 <= args.noise <= 1 or min(args.transitions, args.warm_up) < 1:
        raise ValueError("--noise must be in [0, 1], and --transitions and --warm-up positive")
    namespace = args.name or f"stand-in/{args.env.split('-')[0].lower()}"
    medium_id = f"{namespace}/medium-v0"
    replay_id = f"{namespace}/medium-replay-v0"
    for dataset_id in (medium_id, replay_id):
        if get_dataset_path(dataset_id).exists():
            raise ValueError(f"{dataset_id} exists; choose another --name")

    simulator = Simulator(args.env)
    rng = np.random.default_rng(args.seed)
    result = train_online(args, simulator, rng)
    write_dataset(replay_id, result.episodes, simulator, result.policy)
    sample_action = add_action_noise(result.sample_action, result.policy.scaling, args.noise, rng)
    episodes = collect_episodes(simulator, sample_action, args.transitions, draw_seed(rng))
    write_dataset(medium_id, episodes, simulator, result.policy)


if __name__ == "__main__":
    try:
        collect_datasets(tyro.cli(Args, description=__doc__))
    except ValueError as error:
        sys.exit(f"error: {error}")
