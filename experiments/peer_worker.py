"""Runs one d3rlpy job for peer.py. It runs in d3rlpy's own environment, so it imports nothing of ours."""

import json
import sys
import time
from pathlib import Path
from typing import NamedTuple

import d3rlpy
import numpy as np
import torch
from d3rlpy.dataset import MDPDataset

BATCH_SIZE = 256  # Ours.
FQE_LEARNING_RATE = 1e-3  # Ours.
FQE_TARGET_INTERVAL = 10  # Its default of 100 steps would propagate rewards only a few steps in a short fit.
QUIET_OPTIONS = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}


class Job(NamedTuple):
    algorithm: str
    steps: int
    epoch_steps: int
    layers: list[int]
    seed: int


def estimate_value(job: Job, dataset: MDPDataset, obs: np.ndarray, actions: np.ndarray, start_obs: np.ndarray) -> float:
    """FQE. The policy is a table of its `actions` at the logged `obs`, which are all that FQE asks about."""
    action_by_obs = {row.tobytes(): action for row, action in zip(obs, actions, strict=True)}

    def look_up_actions(batch: torch.Tensor) -> torch.Tensor:
        # The observation after a terminal row is not logged, and its action does not count.
        return torch.tensor(np.array([action_by_obs.get(row.tobytes(), actions[0]) for row in np.asarray(batch)]))

    policy = d3rlpy.algos.TD3Config().create()
    policy.build_with_dataset(dataset)
    policy.impl.predict_best_action = look_up_actions
    config = d3rlpy.ope.FQEConfig(
        encoder_factory=d3rlpy.models.VectorEncoderFactory(job.layers),
        batch_size=BATCH_SIZE,
        learning_rate=FQE_LEARNING_RATE,
        target_update_interval=FQE_TARGET_INTERVAL,
    )
    estimator = d3rlpy.ope.FQE(policy, config)
    estimator.fit(dataset, job.steps, job.epoch_steps, **QUIET_OPTIONS)
    return float(estimator.predict_value(start_obs, look_up_actions(start_obs).numpy()).mean())


def train_policy(job: Job, dataset: MDPDataset, directory: Path) -> list[float]:
    """Saves the policy after each epoch. Returns the time of the first update and of each epoch's end."""
    encoder = d3rlpy.models.VectorEncoderFactory(job.layers)
    config_type = d3rlpy.algos.CQLConfig if job.algorithm == "cql" else d3rlpy.algos.TD3PlusBCConfig
    config = config_type(actor_encoder_factory=encoder, critic_encoder_factory=encoder, batch_size=BATCH_SIZE)
    algorithm = config.create()
    timestamps = [time.time()]
    for epoch, _ in algorithm.fitter(dataset, job.steps, job.epoch_steps, **QUIET_OPTIONS):
        timestamps.append(time.time())
        layers = [module for module in algorithm.impl.modules.policy.modules() if isinstance(module, torch.nn.Linear)]
        arrays = [parameter.detach().numpy().T for layer in layers for parameter in layer.parameters()]
        np.savez(directory / f"policy-{epoch}.npz", *arrays)
    return timestamps


def main(directory: Path) -> None:
    job = Job(**json.loads((directory / "job.json").read_text()))
    columns = dict(np.load(directory / "data.npz"))
    start_obs = np.load(directory / "start_obs.npy")
    pool_actions = np.load(directory / "pool_actions.npy")
    d3rlpy.seed(job.seed)
    dataset = MDPDataset(**columns, action_space=d3rlpy.ActionSpace.CONTINUOUS)
    timestamps = [] if job.algorithm == "fqe" else train_policy(job, dataset, directory)
    values = [estimate_value(job, dataset, columns["observations"], actions, start_obs) for actions in pool_actions]
    (directory / "result.json").write_text(json.dumps({"timestamps": timestamps, "values": values}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
