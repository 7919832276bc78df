"""Behaviour cloning as a baseline: least squares on the logged actions, with TD3's actor, rate and averaging."""

from functools import partial

import jax
import jax.numpy as jnp
import optax
import tyro
from flax.training.train_state import TrainState
from jax import Array
from optax import Params

from algorithms import td3
from algorithms.table import baseline
from envs import datasets, runs
from envs.datasets import Dataset, ScaledData
from envs.policy import Policy

SETTINGS = td3.Args()

CloneState = tuple[TrainState, Params]  # The actor, and its average.


def update_clone(data: ScaledData, row_count: int, state: CloneState, key: Array) -> tuple[CloneState, None]:
    actor, average = state
    rows = jax.random.randint(key, [SETTINGS.batch_size], 0, row_count)

    def compute_loss(params: Params) -> Array:
        action = td3.select_action(actor.apply_fn(params, data.get_obs(rows)))
        return jnp.square(action - data.get_action(rows)).mean()

    average_rate = jnp.maximum(
        jnp.asarray(SETTINGS.average_rate), td3.AVERAGE_WARMUP / (td3.AVERAGE_WARMUP + actor.step)
    )
    actor = actor.apply_gradients(grads=jax.grad(compute_loss)(actor.params))
    return (actor, optax.incremental_update(actor.params, average, average_rate)), None


@jax.enable_x64(False)
def train_clone(dataset: Dataset, steps: int, seed: int) -> Policy:
    """Makes as many updates as TD3's actor gets in `steps` steps."""
    network = td3.Actor(SETTINGS, dataset.action_size)
    optimiser = optax.adam(td3.ACTOR_LR_RANGE[0])

    @jax.jit
    def fit_params(data: ScaledData, key: Array) -> Params:
        params = network.init(key, jnp.zeros((1, dataset.obs_size)))
        actor = TrainState.create(apply_fn=network.apply, params=params, tx=optimiser)
        keys = jax.random.split(key, steps // SETTINGS.actor_every)
        (_, average), _ = jax.lax.scan(partial(update_clone, data, dataset.row_count), (actor, params), keys)
        return average

    params = fit_params(dataset.scaled, jax.random.key(seed, impl="rbg"))
    return td3.export(dataset, jax.device_get(params))


def main() -> None:
    runs.enable_compilation_cache()
    with runs.exit_on_error():
        args = tyro.cli(baseline.Args, description=__doc__)
        dataset = datasets.load(args.dataset, args.env)
        policy = train_clone(dataset, args.steps, args.seed)
        baseline.save_results(args, dataset, [{"step": args.steps}], [policy])


if __name__ == "__main__":
    main()
