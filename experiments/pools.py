"""Makes a pool of policies for a dataset, with their true values. Half lie next to the logged controller's value."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType

import numpy as np

from algorithms import mb_pvp, pvp_td3
from algorithms.table.cloning import train_clone
from envs.controllers import ArrayFunction
from envs.datasets import Dataset
from envs.files import open_atomic
from envs.policy import Policy
from envs.rollout import D4RL_RETURNS, AnyPolicy, Simulator
from experiments.controllers import CONTROLLERS_BY_TASK

POOL_SIZE = 16
ALPHAS = (0.0, 1e-4, 1e-3, 1e-2)  # At 0, training mostly collapses.
CHECKPOINT_STEPS = (500, 2000, 6000)
MODEL_EXPLOITING_ALPHA = 1e-4  # On narrow data, such a policy earns far more in its own ensemble than in the env.
MODEL_EXPLOITING_STEPS = (1000, 3000)
MODEL_EXPLOITING_PREFIX = "model-based-"
EARLY_CLONE_STEPS = 400
CLONE_STEPS = 8000
CLONE_DETUNINGS = ((0.6, 0), (0.85, 0), (1.25, 0), (1, 0.1), (1, -0.1))  # A gain and an offset before the tanh.
ROLLOUT_HORIZON_MULTIPLE = 5  # Of 1 / (1 - gamma). Later steps hold under 1% of a discounted return.
# Rollouts for a true value: more where they are cheap.
LOCOMOTION_EPISODE_COUNT = 40
WIDE_TASK_EPISODE_COUNT = 60
NARROW_TASK_EPISODE_COUNT = 200
WIDE_OBS_SIZE = 10


def train_checkpoints(
    dataset: Dataset,
    seed: int,
    alphas: tuple[float, ...],
    checkpoint_steps: Sequence[int],
    script: ModuleType = pvp_td3,
) -> Iterator[tuple[str, Policy]]:
    """The script's policies for each alpha, after each number of steps."""
    with tempfile.TemporaryDirectory() as directory:
        args = script.Args(seed=seed, alpha=alphas, eval_every=checkpoint_steps[-1], out=directory, resume=True)
        for steps in checkpoint_steps:
            for run in script.train(replace(args, steps=steps), replace(dataset, simulator=None))["runs"]:
                if not run["diverged"]:
                    yield f"alpha-{run['alpha']:g}-{steps}", Policy.load(Path(directory, run["policy"]))


def train_clones(dataset: Dataset, seed: int) -> Iterator[tuple[str, Policy]]:
    """Behaviour clones: early, finished and detuned."""
    yield "clone-early", train_clone(dataset, EARLY_CLONE_STEPS, seed)
    clone = train_clone(dataset, CLONE_STEPS, seed)
    yield "clone", clone
    *hidden_layers, (weight, bias) = clone.layers
    for gain, offset in CLONE_DETUNINGS:
        detuned_layers = [*hidden_layers, (gain * weight, gain * bias + offset)]
        yield f"clone-times-{gain}{offset:+}", replace(clone, layers=detuned_layers)


def compute_external_action(weights: dict[str, np.ndarray], is_dapg: bool, obs: np.ndarray) -> np.ndarray:
    """The mean action of a Gaussian actor with two hidden layers."""
    features = obs
    for layer in range(2):
        features = features @ weights[f"w{layer}"] + weights[f"b{layer}"]
        features = np.tanh(features) if is_dapg else np.maximum(features, 0)
    mean, _ = np.split(features @ weights["w2"] + weights["b2"], 2, axis=-1)
    return mean.clip(-1, 1) if is_dapg else np.tanh(mean)


def load_external_policies(dataset_name: str, actor_directory: Path) -> dict[str, ArrayFunction]:
    """Actors that were trained elsewhere, and hand-tuned controllers."""
    task = dataset_name.partition("-")[0]
    actors: dict[str, ArrayFunction] = {
        path.stem: partial(compute_external_action, dict(np.load(path)), "dapg" in path.stem)
        for path in sorted(actor_directory.glob(f"{task}_*.npz"))
    }
    return actors | CONTROLLERS_BY_TASK.get(task, {})


def measure_true_value(dataset: Dataset, policy: AnyPolicy, gamma: float) -> dict[str, float]:
    """The mean discounted return of rollouts, and its standard error."""
    simulator = dataset.simulator
    assert simulator and simulator.time_limit
    episode_count = NARROW_TASK_EPISODE_COUNT if simulator.sizes[0] < WIDE_OBS_SIZE else WIDE_TASK_EPISODE_COUNT
    if simulator.env_id.partition("-")[0] in D4RL_RETURNS:
        episode_count = LOCOMOTION_EPISODE_COUNT
    time_limit = min(simulator.time_limit, round(ROLLOUT_HORIZON_MULTIPLE / (1 - gamma)))
    episodes = Simulator(simulator.env_id, simulator.kwargs, time_limit).rollout(policy, episode_count)
    returns = np.array([episode.compute_discounted_return(gamma) for episode in episodes])
    return {"value": float(returns.mean()), "error": float(returns.std(ddof=1) / np.sqrt(episode_count))}


def create_candidates(
    dataset: Dataset, external_policies: dict[str, ArrayFunction], gamma: float, output_directory: Path
) -> dict[str, float]:
    """Each candidate's true value. Trained ones are saved in `output_directory`, which is reused once complete."""
    truth_path = output_directory / "truth.json"
    if not truth_path.exists():
        output_directory.mkdir(parents=True, exist_ok=True)
        trained = dict(train_checkpoints(dataset, 0, ALPHAS, CHECKPOINT_STEPS)) | dict(train_clones(dataset, 0))
        for name, policy in train_checkpoints(dataset, 0, (MODEL_EXPLOITING_ALPHA,), MODEL_EXPLOITING_STEPS, mb_pvp):
            trained[MODEL_EXPLOITING_PREFIX + name] = policy
        for name, policy in trained.items():
            policy.save(output_directory / f"{name}.safetensors")
        candidates: dict[str, AnyPolicy] = {**external_policies, **trained}
        truths = {name: measure_true_value(dataset, policy, gamma) for name, policy in candidates.items()}
        with open_atomic(truth_path) as file:
            file.write(json.dumps(truths, indent=2).encode())
    return {name: truth["value"] for name, truth in json.loads(truth_path.read_bytes()).items()}


def select_pool(true_values: dict[str, float], behaviour_value: float, required: list[str]) -> list[str]:
    """`required`, the four nearest `behaviour_value` on each side, and then whichever is farthest from those chosen."""
    by_distance = sorted(true_values, key=lambda name: abs(true_values[name] - behaviour_value))
    below = [name for name in by_distance if true_values[name] <= behaviour_value]
    above = [name for name in by_distance if true_values[name] > behaviour_value]
    pool = list(dict.fromkeys([*required, *below[: POOL_SIZE // 4], *above[: POOL_SIZE // 4]]))
    while len(pool) < POOL_SIZE:
        gaps = [
            (min(abs(true_values[name] - true_values[other]) for other in pool), name)
            for name in true_values.keys() - pool
        ]
        pool.append(max(gaps)[1])
    return sorted(pool, key=true_values.__getitem__)
