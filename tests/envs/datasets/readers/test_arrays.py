import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from conftest import save_arrays, save_random_dataset
from plant import (
    TIME_LIMIT,
    assert_has_transitions,
    create_log,
    to_arrays,
)

from envs.datasets import load


class PickleProbe:
    """Creates a file if it is ever unpickled."""

    def __reduce__(self):
        return Path("unpickled").touch, ()


@pytest.mark.parametrize("keys", [("truncated",), ("truncated", "next_obs")])
@pytest.mark.parametrize("is_steps_first", [True, False])
def test_arrays_with_an_axis_of_envs_or_episodes(keys, is_steps_first):
    log = create_log(trips=0)
    shape = (3, 4 * TIME_LIMIT) if is_steps_first else (12, TIME_LIMIT)
    grids = {key: values.reshape(*shape, *values.shape[1:]) for key, values in to_arrays(log, *keys).items()}
    if is_steps_first:
        grids = {key: grid.swapaxes(0, 1) for key, grid in grids.items()}
    assert_has_transitions(load(save_arrays(**grids)), log if "next_obs" in keys else log[~log.truncated])


def test_pickles_are_never_read():
    assert load(save_random_dataset(infos=np.array([PickleProbe()]), note="text")).row_count == 64
    with pytest.raises(ValueError, match="'rewards' holds object"):
        load(save_random_dataset(rewards=np.array([PickleProbe()] * 64)))
    assert not Path("unpickled").exists()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"rewards": np.full(64, np.nan)}, "'rewards' is missing in 64 of 64 rows"),
        ({"observations": np.where(np.arange(192).reshape(64, 3) == 22, np.inf, 0)}, "'observations' has inf in row 7"),
        ({"rewards": np.full(64, 1e300)}, "finite in float32"),
        ({"rewards": np.zeros(63)}, "'rewards' has 63 rows but 'observations' has 64"),
        ({"rewards": np.zeros((64, 2))}, "'rewards' has 2 numbers"),
        ({"terminals": np.full(64, 0.99)}, "'terminals' has 0.99.* in row 0"),
        ({"rows": 0}, "no rows"),
        ({"actions": np.arange(64) % 3}, "'actions' holds discrete"),
        ({"discrete_action": True}, "'actions' holds discrete"),
        ({"observations": np.zeros((64, 8, 8, 3), np.uint8)}, "images"),
        ({"next_observations": np.zeros((64, 4))}, "'next_observations' has 4 features"),
    ],
)
def test_a_faulty_array_is_named(arrays, message):
    with pytest.raises(ValueError, match=f"^data.npz: .*{message}"):
        load(save_random_dataset(**arrays))


def test_files_that_declare_more_than_memory_holds():
    with h5py.File("huge.h5", "w") as file, zipfile.ZipFile("huge.npz", "w") as archive:
        for key in ("obs", "action", "reward", "terminal"):
            file.create_dataset(key, (10**13,), "f4", chunks=(1024,))
            with archive.open(f"{key}.npy", "w") as member:
                header = {"descr": "<f4", "fortran_order": False, "shape": (10**13,)}
                np.lib.format.write_array_header_1_0(member, header)
    for name in ("huge.h5", "huge.npz"):
        with pytest.raises(ValueError, match="'obs' declares so much data"):
            load(name)
