from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from conftest import SHARED, needs_shared, save_random_dataset
from plant import (
    TIME_LIMIT,
    assert_has_transitions,
    create_log,
    hide_successors,
    to_arrays,
    write_text,
)

from envs.datasets import load
from envs.policy import Policy
from envs.rollout import Simulator

LOG = create_log()
USABLE = LOG[~LOG.truncated]  # Without next observations, a cut-off episode's last row has no successor.
OWN_NAMES = {"episode": "Batch", "obs_0": 'level "m"', "obs_1": "T; DROP", "action_0": "valve", "reward": "profit"}
OWN_TOML = """file = "own.csv"
observations = ['T; DROP', 'level "m"']
actions = "VALVE"
reward = "profit"
episode = "batch"
"""


def get_scaled_arrays(dataset):
    rows = np.arange(dataset.row_count)
    return dataset.scaled.get_obs(rows), dataset.scaled.get_action(rows), dataset.scaled.get_next_obs(rows)


def get_scaled_actions(dataset):
    return dataset.scaled.get_action(np.arange(dataset.row_count))


def test_a_toml_file_names_the_columns_and_they_reach_the_policy_file():
    Path("logs").mkdir()
    hide_successors(LOG).rename(columns=OWN_NAMES).to_csv("logs/own.csv")
    dataset = load(write_text(OWN_TOML + "action_low = -2\naction_high = [4]", "logs/plant.toml"))
    swapped_names = {"obs_0": "obs_1", "obs_1": "obs_0", "next_obs_0": "next_obs_1", "next_obs_1": "next_obs_0"}
    assert_has_transitions(dataset, USABLE.rename(columns=swapped_names))

    Policy([(np.zeros((2, 1)), np.zeros(1))], dataset.scaling).save(Path("policy.safetensors"))
    policy = Policy.load("policy.safetensors")
    assert policy.scaling.obs_names == ("T; DROP", 'level "m"')
    assert policy.scaling.action_names == ("valve",)
    assert policy(np.ones(2)) == 1
    policy.check_columns(load(to_arrays(LOG, "episode")).scaling, "policy")
    with pytest.raises(ValueError, match="has the columns T; DROP.*but the data has obs_0, obs_1"):
        policy.check_columns(load(LOG).scaling, "policy")


def test_a_toml_file_gives_the_env_and_its_time_limit():
    LOG.assign(obs_2=0.0, next_obs_2=0.0).to_csv("log.csv")
    text = f'file = "log.csv"\nenv = "Pendulum-v1"\ntime_limit = {TIME_LIMIT}\nenv_kwargs = {{ g = 3.5 }}'
    simulator = load(write_text(text, "plant.toml")).simulator
    (episode,) = simulator.rollout(lambda obs: obs[:, :1], 1)
    assert simulator.envs[0].unwrapped.g == 3.5
    assert len(episode.reward) == TIME_LIMIT


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("timelimit = 3", "'timelimit' is not a setting"),
        ('time_limit = "3"', "'time_limit' must be a positive whole number"),
        ('terminated = "trip"', "no columns are named 'trip'; the file has"),
        ("action_low = 0", "both action_low and action_high"),
        ("action_low = [0, 0]\naction_high = 1", "one for each of the 1 actions"),
        ("action_low = 1\naction_high = 0", "below"),
        ("oops", "line 6"),
        ("history = -1", "'history' must be a whole number"),
        ("row_offsets = { reward = 2 }", "'row_offsets' must be a table"),
        ("missing_values = { level = [0] }", "no columns are named 'level'"),
        ('keep_outliers = "level"', "keep_outliers lists 'level'"),
        ('rewards = "profit"', "set twice"),
    ],
)
def test_a_faulty_toml_file_is_refused(line, message):
    hide_successors(LOG).rename(columns=OWN_NAMES).to_csv("own.csv")
    with pytest.raises(ValueError, match=f"^plant.toml: .*{message}"):
        load(write_text(f"{OWN_TOML}{line}\n", "plant.toml"))


def test_history_and_max_action_change_reach_the_dataset():
    dataset = load(LOG, history=3, max_action_change=0.5)
    assert dataset.lag_count == 3
    assert dataset.scaling.max_action_change.tolist() == [0.5]
    assert load(LOG, paper=True, history=3).obs_size == 2


def test_the_maze_takes_no_settings_of_a_table():
    assert load("toy-maze", history=0).row_count == 100
    with pytest.raises(ValueError, match="time_limit can be set only for arrays and tables"):
        load("toy-maze", time_limit=5)


def test_a_loaded_dataset_takes_an_env_and_the_papers_scaling():
    dataset = load(LOG.assign(obs_2=1e-5 * LOG.step, next_obs_2=1e-5 * (LOG.step + 1)))
    assert load(dataset) is dataset
    changed = load(dataset, "Pendulum-v1", paper=True)
    assert changed.simulator.env_id == "Pendulum-v1"
    assert changed.scaling.action_high == 2
    assert changed.scaling.obs_names == ("obs_0", "obs_1", "obs_2")
    np.testing.assert_allclose(changed.scaling.obs_std, dataset.transitions.obs.std(axis=0) + 0.001, rtol=1e-5)


@pytest.mark.parametrize(
    ("env", "message"),
    [("MountainCarContinuous-v0", "3 observations.*has 2"), ("CartPole-v1", "continuous"), ("Nothing-v0", "Nothing")],
)
def test_an_env_that_does_not_fit_is_refused(env, message):
    with pytest.raises(ValueError, match=message):
        load(save_random_dataset(), env)


@pytest.mark.parametrize(("unit", "offset"), [(1e-5, 0), (1e-12, 0), (1e9, 0), (1e-4, 1e5), (1, 1e9)])
def test_any_units_give_the_same_scaled_data_and_the_same_policy(unit, offset):
    arrays = to_arrays(LOG, "terminated", "episode")
    converted_obs = offset + unit * arrays["obs"]
    original = load(arrays)
    converted = load(arrays | {"obs": converted_obs})
    for actual, expected in zip(get_scaled_arrays(converted), get_scaled_arrays(original), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5, strict=True)

    layers = [(np.float32([[0.5], [-0.3]]), np.zeros(1, "f"))]
    Policy(layers, converted.scaling).save(Path("policy.safetensors"))
    actions = Policy.load("policy.safetensors")(converted_obs)
    np.testing.assert_allclose(actions, Policy(layers, original.scaling)(arrays["obs"]), atol=1e-5)


def test_a_rollout_keeps_the_precision_that_a_policy_needs():
    def add_offset(env):
        return gym.wrappers.TransformObservation(env, lambda obs: obs.astype(float) + 1e9, None)

    simulator = Simulator("Pendulum-v1", time_limit=2, wrappers=[add_offset])
    scaling = load(to_arrays(LOG, "episode")).scaling._replace(
        obs_mean=np.full(3, 1e9), obs_std=np.ones(3, "f"), action_low=-np.ones(1), action_high=np.ones(1)
    )
    (episode,) = simulator.rollout(Policy([(np.ones((3, 1), "f"), np.zeros(1, "f"))], scaling), 1)
    np.testing.assert_allclose(episode.action[:, 0], np.tanh((episode.obs[:-1] - 1e9).sum(axis=1)), atol=1e-5)


def test_the_papers_scaling_is_its_formula():
    arrays = to_arrays(LOG, "next_obs", "done", "truncated")
    obs = (1e-5 * arrays["obs"]).astype("f")
    scaled_obs, _, _ = get_scaled_arrays(load(arrays | {"obs": obs}, paper=True))
    np.testing.assert_allclose(scaled_obs, (obs - obs.mean(axis=0)) / (obs.std(axis=0) + 0.001), atol=1e-6)


def test_constant_features_and_actions_scale_to_finite_values():
    dataset = load(save_random_dataset(observations=np.full((64, 3), 7.0), actions=np.full(64, 3.0)))
    scaled_obs, scaled_actions, _ = get_scaled_arrays(dataset)
    assert (scaled_obs == 0).all()
    assert (dataset.scaling.obs_std == 1).all()
    np.testing.assert_allclose(dataset.scaling.unscale_action(scaled_actions), 3, rtol=1e-5)


def test_actions_scale_to_the_envs_bounds():
    dataset = load(save_random_dataset(actions=np.resize([-2.0, 1, 2, 5], 64)), "Pendulum-v1")
    assert dataset.transitions.action[:4, 0].tolist() == [-2, 1, 2, 5]
    assert get_scaled_actions(dataset)[:4, 0].tolist() == [-1, 0.5, 1, 1]


def test_actions_with_no_bounds_scale_to_their_range():
    dataset = load(save_random_dataset(actions=np.resize([[0.0, -1], [10, 3], [5, 0]], (64, 2))))
    assert get_scaled_actions(dataset)[:3].tolist() == [[-1, -1], [1, 1], [0, -0.5]]
    np.testing.assert_allclose(dataset.scaling.unscale_action(get_scaled_actions(dataset)), dataset.transitions.action)


@needs_shared
def test_public_files_of_arrays():
    pendulum = load(SHARED / "pendulum_random_v1.1.0.h5", "Pendulum-v1", history=0)
    assert (pendulum.row_count, len(pendulum.start_rows), pendulum.transitions.terminal.sum()) == (99_000, 500, 0)
    expert = load(SHARED / "expert_data_HalfCheetah-v4.npz", "HalfCheetah-v5", history=0)
    assert (expert.row_count, len(expert.start_rows), expert.transitions.terminal.sum()) == (2000, 2, 0)
