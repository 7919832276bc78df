"""What the dynamics models and the critics share: their settings, their dense layer and the training loop."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Any, Literal, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState
from jax import Array
from jax.nn.initializers import Initializer
from optax import Params

STEP_CHUNK = 100  # Steps per compiled call. On a CPU, XLA can hold 0.5 MB per step until the call returns.
COMPILER_OPTIONS = {  # For speed on a CPU. Other devices ignore them.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE",  # Eigen is faster on small matrix products.
    "xla_cpu_prefer_vector_width": 512,
}
FIT_PRNG = "unsafe_rbg"  # XLA's own generator, which compiles fastest. It is unsuitable under vmap, which is not used.
AVERAGE_POWER = 10  # The reported network mostly averages the last 1 / this of a fit, to forget the initial weights.

Method = Literal["model", "mc", "fqe", "brm", "pvp"]
Metrics = dict[str, Array]
Data = TypeVar("Data")
State = TypeVar("State")


@dataclass(frozen=True)
class FitSettings:
    """The flags of policy_evaluation.py that affect a fit; `Args` there describes them."""

    method: Method = "model"
    batch_size: int = 256
    hidden: int = 128
    depth: int = 3
    precision: Literal["bfloat16", "float32"] = "float32"
    critic_lr: float = 1e-3
    pseudo_noise: float = 0.2
    tau: float = 0.05
    average_rate: float = 0.004


Update = Callable[[FitSettings, Data, State, Array], tuple[State, Metrics]]


def apply_dense(x: Array, size: int, kernel_init: Initializer | None = None, **options: Any) -> Array:
    """A dense layer, by default with PyTorch's initialisation, which the paper inherits."""

    def sample_uniform(key: Array, shape: Sequence[int], dtype: Any = float) -> Array:
        return jax.random.uniform(key, shape, dtype, -1, 1) / x.shape[-1] ** 0.5

    options["kernel_init"] = kernel_init or sample_uniform
    options["bias_init"] = nn.initializers.zeros if kernel_init else sample_uniform
    return nn.Dense(size, precision="highest", **options)(x)  # Otherwise a GPU rounds float32 to TF32.


def create_key(seed: int, index: int | Array) -> Array:
    return jax.random.fold_in(jax.random.key(seed, impl=FIT_PRNG), index)


def sample_entries(settings: FitSettings, seed: int, step: Array) -> tuple[Array, Array]:
    """A batch of random integers, and a key. Both depend only on the seed and `step`, so a resumed fit is exact."""
    batch_key, key = jax.random.split(create_key(seed, step))
    return jax.random.randint(batch_key, (settings.batch_size,), 0, np.iinfo(np.int32).max), key


def update_average(settings: FitSettings, network: TrainState, average: Params) -> Params:
    rate = jnp.maximum(settings.average_rate, AVERAGE_POWER / (AVERAGE_POWER - 1 + network.step))
    return optax.incremental_update(network.params, average, rate)


@jax.enable_x64(False)  # The setting is per thread.
@partial(jax.jit, static_argnames=("update", "settings"), compiler_options=COMPILER_OPTIONS)
def run_train_steps(
    update: Update[Data, State], settings: FitSettings, steps: Array, data: Data, state: State
) -> tuple[State, Metrics]:
    return jax.lax.scan(partial(update, settings, data), state, steps)


def train_networks(
    update: Update[Data, State],
    settings: FitSettings,
    data: Data,
    states: list[State],
    steps: range,
    on_chunk: Callable[[int], object] | None = None,
) -> tuple[list[State], list[dict[str, float]]]:
    """Train each state in a thread, taking the local devices in turn. Returns the states and their mean metrics."""
    data_by_device = [jax.device_put(data, device) for device in jax.local_devices()[: len(states)]]
    chunk_metrics = []
    with ThreadPoolExecutor() as pool:
        for start in range(0, len(steps), STEP_CHUNK):
            chunk = np.array(steps[start : start + STEP_CHUNK], np.int32)
            run_chunk = partial(run_train_steps, update, settings, chunk)
            results = jax.device_get(list(pool.map(run_chunk, cycle(data_by_device), states)))
            states = [state for state, _ in results]
            chunk_metrics.append([metrics for _, metrics in results])
            if on_chunk:
                on_chunk(len(chunk))
    return states, jax.tree.map(lambda *parts: float(np.concatenate(parts).mean(dtype=float)), *chunk_metrics)
