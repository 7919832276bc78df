"""Scores a saved policy in an env. It can also record a video, or write its rollouts as a log to train on."""

import math
import sys
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np
import tyro

from envs.commands.recording import NoisyPolicy, write_log
from envs.datasets import load
from envs.optional_imports import import_optional
from envs.policy import Policy
from envs.rollout import AnyPolicy, Observation, Simulator
from envs.simulators import create_simulator

DEFAULT_FRAME_RATE = 30  # For an env that states none.


@dataclass(frozen=True)
class Args:
    policy: tyro.conf.Positional[Path]  # A policy's safetensors file
    env: str | None = None  # Gymnasium id
    dataset: str | None = None  # Take the env and the score's scale from this dataset
    episodes: int = 10  # Episodes to average; the maze always runs its 100 starts
    seed: int = 0  # Of the first episode's reset, and of the noise
    video: Path | None = None  # Record the first episode to this new .mp4 file
    record: Path | None = None  # Write the episodes to this new .parquet file, as a log to train on
    noise: float = 0.0  # Std of Gaussian noise added to each action, in the action's own units


def check_args(args: Args) -> None:
    if args.episodes < 1 or args.seed < 0:
        raise ValueError("--episodes must be positive, and --seed 0 or more")
    if not 0 <= args.noise < math.inf:
        raise ValueError(f"--noise must be finite and 0 or more, not {args.noise}")
    for flag, path, suffix in (("--video", args.video, ".mp4"), ("--record", args.record, ".parquet")):
        if path is not None and (path.exists() or path.suffix != suffix):
            raise ValueError(f"{flag} must name a new {suffix} file, not {path}")


def load_simulator(args: Args, policy: Policy) -> Simulator:
    """The env that the flags name, checked against the policy."""
    simulator = None
    if args.dataset:
        dataset = load(args.dataset, args.env)
        policy.check_columns(dataset.scaling, args.policy)
        simulator = dataset.simulator
    elif args.env:
        simulator = create_simulator(args.env)
    if simulator is None:
        raise ValueError("pass --env, or a --dataset that names its env")
    policy.check_sizes(*simulator.sizes, args.policy)
    return simulator


def record_video(simulator: Simulator, policy: AnyPolicy, path: Path, seed: int) -> None:
    metadata = simulator.envs[0].metadata
    if "rgb_array" not in metadata.get("render_modes", ()):
        raise ValueError(f"{simulator.env_id} cannot draw frames")
    imageio = import_optional("imageio.v2", "--video")
    frame_rate = metadata.get("render_fps", DEFAULT_FRAME_RATE)
    try:
        with (
            simulator.create_env(render_mode="rgb_array") as env,
            imageio.get_writer(path, fps=frame_rate, macro_block_size=2) as writer,
        ):

            def append_frame(obs: Observation) -> Observation:
                writer.append_data(np.asarray(env.render()))
                return obs

            recorded_env: gym.Env = gym.wrappers.TransformObservation(env, append_frame, None)
            simulator.run_episodes(policy, [recorded_env], [recorded_env.reset(seed=seed)])
    except Exception as error:  # Each renderer raises its own type.
        raise ValueError(
            f"cannot record {path} ({error}); without a screen, MuJoCo needs MUJOCO_GL=egl or osmesa"
        ) from error


def score_policy(args: Args) -> dict[str, float | None]:
    check_args(args)
    policy = Policy.load(args.policy)
    simulator = load_simulator(args, policy)
    behaviour_policy = NoisyPolicy(policy, args.noise, np.random.default_rng(args.seed)) if args.noise else policy
    episodes = simulator.rollout(behaviour_policy, args.episodes, args.seed)
    metrics = simulator.compute_metrics(episodes)
    for name, value in metrics.items():
        if value is not None:
            print(f"{name} {value:.6g}")
    if args.record:
        write_log(args.record, episodes, policy.scaling)
    if args.video:
        record_video(simulator, behaviour_policy, args.video.resolve(), args.seed)
    return metrics


def main() -> None:
    try:
        score_policy(tyro.cli(Args, description=__doc__))
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
