import numpy as np
import pytest
from control_loop import Loop, create_loop_dataset

from envs.policy import Scaling, compute_input_conversion


def create_new_dataset(history, dither_std=3):
    """Another plant, with other action bounds."""
    loop = Loop(dead_time=2, setpoint_range=12, dither_std=dither_std)
    bounds = np.float32([-20]), np.float32([150])
    return create_loop_dataset(loop, 1000, seed=1, history=history, action_bounds=bounds)


@pytest.mark.parametrize(
    ("old_settings", "new_history", "new_dither_std"),
    [
        ({"history": 0}, 0, 3),
        ({"history": 0}, 5, 3),
        ({"history": 3}, 5, 3),
        ({"history": 5}, 5, 3),
        ({"history": 5}, 5, 0),  # The new encoder drops the PI law's directions.
        ({"history": 0, "max_action_change": 5}, 2, 3),
    ],
)
def test_the_input_conversion_gives_the_old_networks_inputs(old_settings, new_history, new_dither_std):
    old_scaling = create_loop_dataset(episode_length=1000, **old_settings).scaling
    dataset = create_new_dataset(new_history, new_dither_std)
    matrix, offset = compute_input_conversion(old_scaling, dataset.scaling)
    rows = np.arange(10, 1000)
    expected = dataset.with_scaling(old_scaling).scaled.get_obs(rows)
    np.testing.assert_allclose(dataset.scaled.get_obs(rows) @ matrix + offset, expected, atol=5e-3)


@pytest.mark.parametrize("new_history", [0, 4])
def test_a_conversion_to_fewer_lags_names_the_setting(new_history):
    old_scaling = create_loop_dataset(episode_length=100, history=5).scaling
    with pytest.raises(ValueError, match="history = 5"):
        compute_input_conversion(old_scaling, create_new_dataset(new_history).scaling)


@pytest.mark.parametrize("settings", [{"history": 0}, {"history": 3, "max_action_change": 4}])
def test_a_scaling_survives_its_tensors(settings):
    scaling = create_loop_dataset(episode_length=100, **settings).scaling
    restored = Scaling.from_tensors(scaling.to_tensors())
    np.testing.assert_equal(restored, scaling._replace(obs_names=(), action_names=()))


def test_unscaling_inverts_scaling():
    dataset = create_loop_dataset(episode_length=100, history=0)
    scaling = dataset.scaling
    obs, action, *_ = dataset.transitions
    np.testing.assert_allclose(scaling.unscale_obs(scaling.scale_obs(obs)), obs, rtol=1e-6)
    np.testing.assert_allclose(scaling.unscale_action(scaling.scale_action(action)), action, rtol=1e-6)
