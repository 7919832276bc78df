import json
import warnings
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pytest
from conftest import SHARED, needs_shared
from minari.data_collector import EpisodeBuffer
from plant import (
    write_text,
)

from envs.datasets import load
from envs.policy import Policy, Scaling
from envs.rollout import Simulator
from experiments import collect

DATASET_ID = "test/set-v0"
DIRECTORY = Path("minari") / DATASET_ID
REFERENCE_RETURNS = {"ref_min_score": -1000, "ref_max_score": 0}
MAZE_ID = "PointMaze_UMaze-v3"


class UnsortedDictEnv(gym.Env):
    observation_space = gym.spaces.Dict([("z", gym.spaces.Box(-99, 99, (1,))), ("a", gym.spaces.Box(-99, 99, (2,)))])
    action_space = gym.spaces.Box(0, 4, (1,))

    def reset(self, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


gym.register("UnsortedDict-v0", f"{__name__}:UnsortedDictEnv")
gym.register("OtherTask-v0", gym.spec("Pendulum-v1").entry_point)


def edit_metadata(**changes):
    """A change to None removes the key."""
    path = DIRECTORY / "data/metadata.json"
    metadata = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in metadata.items() if value is not None}))


def write_dataset(observations=None, env="Pendulum-v1", storage="hdf5", rewards=(0.0, 0.0, 1.0), **metadata):
    """Two equal episodes of three steps."""
    episode = EpisodeBuffer(
        observations=np.arange(12, dtype="f").reshape(4, 3) if observations is None else observations,
        actions=np.ones((3, 1), "f"),
        rewards=list(rewards),
        terminations=[False, False, True],
        truncations=[False] * 3,
    )
    with warnings.catch_warnings(action="ignore"):
        minari.create_dataset_from_buffers(DATASET_ID, [episode] * 2, env, data_format=storage)
    edit_metadata(**metadata)
    return DATASET_ID


def format_pendulum_spec(**changes):
    return json.dumps(json.loads(gym.spec("Pendulum-v1").to_json()) | changes)


def record_episode(env, **options):
    """One episode of random actions, as Minari's own collector stores it."""
    with warnings.catch_warnings(action="ignore"):
        collector = minari.DataCollector(env, **options)
        collector.reset(seed=0)
        collector.action_space.seed(0)
        terminated = truncated = False
        while not (terminated or truncated):
            _, _, terminated, truncated, _ = collector.step(collector.action_space.sample())
        collector.create_dataset(DATASET_ID)
    return DATASET_ID


def assert_env_replays_the_log(dataset):
    """The dataset's env must answer the logged actions with the logged observations, and then stop."""
    actions = iter(dataset.scaling.unscale_action(dataset.scaled.get_action(np.arange(dataset.row_count))))
    (episode,) = dataset.simulator.rollout(lambda obs: next(actions)[None], 1)
    np.testing.assert_allclose(episode.obs[1:], dataset.transitions.next_obs, atol=1e-5)


def fail_to_download(dataset_id):
    raise RuntimeError("no route")


@pytest.mark.parametrize("storage", ["hdf5", "arrow"])
def test_an_id_and_its_directory_give_the_episodes(storage):
    dataset = load(write_dataset(storage=storage))
    assert dataset.transitions.obs[:, 0].tolist() == [0, 3, 6] * 2
    assert dataset.transitions.next_obs[:, 0].tolist() == [3, 6, 9] * 2
    assert dataset.transitions.terminal.tolist() == [0, 0, 1] * 2
    assert dataset.simulator.env_id == "Pendulum-v1"
    assert dataset.simulator.compute_score(-100) is None
    assert load(DIRECTORY).compute_fingerprint() == dataset.compute_fingerprint()
    assert load(DIRECTORY / "data").compute_fingerprint() == dataset.compute_fingerprint()


def test_reference_returns_hold_for_their_own_task_only():
    write_dataset(**REFERENCE_RETURNS)
    assert load(DATASET_ID).simulator.compute_score(-250) == 75
    assert load(DATASET_ID, "Pendulum-v1").simulator.compute_score(-250) == 75
    assert load(DATASET_ID, "OtherTask-v0").simulator.compute_score(-250) is None


def test_as_many_observations_as_actions():
    assert load(write_dataset(np.zeros((3, 3), "f"))).transitions.reward.tolist() == [0, 0, 1] * 2


def test_arrow_does_not_silently_lose_the_last_step():
    with pytest.raises(ValueError, match="only 4 of the 6 steps"):
        load(write_dataset(np.zeros((3, 3), "f"), storage="arrow"))


@pytest.mark.parametrize("storage", ["hdf5", "arrow"])
def test_the_stored_episodes_outrank_a_stale_count(storage):
    assert load(write_dataset(storage=storage, total_episodes=1, total_steps=3)).row_count == 6
    edit_metadata(total_episodes=3)
    with pytest.raises(ValueError, match="it has 2 of its 3 episodes"):
        load(DIRECTORY)


@pytest.mark.parametrize("storage", ["hdf5", "arrow"])
@pytest.mark.parametrize("has_env", [True, False])
def test_dict_observations_follow_the_envs_order(storage, has_env):
    observations = {"a": np.tile(np.float32([1, 2]), (4, 1)), "z": np.full((4, 1), 9, "f")}
    metadata = {} if has_env else {"env_spec": None}
    dataset = load(write_dataset(observations, "UnsortedDict-v0", storage, **metadata))
    assert dataset.transitions.obs[0].tolist() == [9, 1, 2]
    assert dataset.scaled.get_action(np.arange(1)) == -0.5
    if has_env:
        assert dataset.simulator.flatten_obs({"a": [1, 2], "z": [9]}).tolist() == [9, 1, 2]


@pytest.mark.parametrize(
    "change",
    [
        {"entry_point": "probe:Env"},
        {"id": "probe:Pendulum-v1"},
        {"additional_wrappers": [{"name": "Env", "entry_point": "probe:Env", "kwargs": {}}]},
        {"kwargs": {"no_such_argument": 1}},
    ],
)
def test_code_that_metadata_names_is_not_run(change, monkeypatch, caplog):
    write_text("open('imported', 'w')", "probe.py")
    monkeypatch.syspath_prepend(".")
    write_dataset(env_spec=format_pendulum_spec(**change))
    assert load(DATASET_ID).simulator is None
    assert "--env" in caplog.text
    edit_metadata(observation_space=None, action_space=None)
    with pytest.raises(ValueError, match="--env"):
        load(DATASET_ID)
    assert load(DATASET_ID, "Pendulum-v1").row_count == 6
    assert not Path("imported").exists()


def test_bad_values_and_damaged_files_are_named():
    with pytest.raises(ValueError, match="test/set-v0: episode 0: 'rewards' has nan in row 1"):
        load(write_dataset(rewards=[0, np.nan, 0]))
    (DIRECTORY / "data/main_data.hdf5").write_text("<html>")
    with pytest.raises(ValueError, match="cut off or damaged"):
        load(DIRECTORY)
    edit_metadata(total_steps=10**13)
    with pytest.raises(ValueError, match="declares so much data"):
        load(DIRECTORY)


def test_rewards_that_are_all_zero_are_refused():
    with pytest.raises(ValueError, match="every reward is 0"):
        load(write_dataset(rewards=[0.0] * 3))


def test_a_missing_id_is_downloaded(monkeypatch):
    monkeypatch.setattr(minari, "download_dataset", fail_to_download)
    with pytest.raises(ValueError, match="download failed: no route"):
        load(DATASET_ID)
    monkeypatch.setattr(minari, "download_dataset", lambda dataset_id: write_dataset())
    assert load(DATASET_ID).row_count == 6


def test_a_half_finished_download_is_fetched_again_and_a_failure_loses_nothing(monkeypatch):
    write_dataset()
    path = DIRECTORY / "data/main_data.hdf5"
    partial_content = path.read_bytes()[:-99]
    path.write_bytes(partial_content)
    monkeypatch.setattr(minari, "download_dataset", fail_to_download)
    with pytest.raises(ValueError, match="cut off or damaged.*download failed"):
        load(DATASET_ID)
    assert path.read_bytes() == partial_content
    monkeypatch.setattr(minari, "download_dataset", lambda dataset_id: write_dataset())
    assert load(DATASET_ID).row_count == 6
    path.unlink()
    assert load(DATASET_ID).row_count == 6


@pytest.mark.parametrize("env", [None, MAZE_ID])
def test_gymnasiums_own_wrappers_are_rebuilt(env):
    maze = Simulator(MAZE_ID, time_limit=5).create_env()
    wrapped = gym.wrappers.RescaleAction(gym.wrappers.FlattenObservation(maze), 0, 10)
    dataset = load(record_episode(gym.wrappers.RecordEpisodeStatistics(wrapped)), env, require_rewards=False)
    assert dataset.scaling.action_high.tolist() == [10, 10]
    assert_env_replays_the_log(dataset)


def test_naming_the_same_task_keeps_the_recorded_arguments_and_time_limit():
    assert_env_replays_the_log(load(record_episode(gym.make("Pendulum-v1", 5, g=3.0)), "Pendulum-v1"))


def test_an_env_that_cannot_take_the_recorded_arguments_gives_no_score(caplog):
    write_dataset(env_spec=format_pendulum_spec(kwargs={"no_such_argument": 1}), **REFERENCE_RETURNS)
    assert load(DATASET_ID, "Pendulum-v1").simulator.compute_score(-250) is None
    assert "without the recorded arguments" in caplog.text


@pytest.mark.parametrize("env", [None, "Pendulum-v1"])
def test_normalised_rewards_leave_an_env_with_no_score(env, caplog):
    record_episode(gym.wrappers.NormalizeReward(gym.make("Pendulum-v1", 5)))
    edit_metadata(**REFERENCE_RETURNS)
    dataset = load(DATASET_ID, env)
    assert_env_replays_the_log(dataset)
    assert dataset.simulator.compute_score(-250) is None
    assert "NormalizeReward" in caplog.text


def test_the_advice_for_a_wrapper_that_cannot_be_rebuilt_works(caplog):
    record_episode(gym.wrappers.NormalizeObservation(gym.make("Pendulum-v1", 5)))
    assert load(DATASET_ID).simulator is None
    assert "under an id of your own" in caplog.text
    with pytest.raises(ValueError, match="NormalizeObservation.*under an id of your own"):
        load(DATASET_ID, "Pendulum-v1")
    assert load(DATASET_ID, "OtherTask-v0").simulator.env_id == "OtherTask-v0"


def test_a_rescaling_that_minari_could_not_record_is_refused():
    record_episode(gym.wrappers.RescaleAction(gym.make("Pendulum-v1", 5), np.float32([0]), np.float32([1])))
    with pytest.raises(ValueError, match="actions are in Box.0.0, 1.0.*Pendulum-v1 takes"):
        load(DATASET_ID, "Pendulum-v1")


def test_a_dataset_that_keeps_some_keys_of_a_dict():
    maze = Simulator(MAZE_ID, time_limit=5).create_env()
    space = gym.spaces.Dict([(key, maze.observation_space[key]) for key in ("observation", "desired_goal")])

    class SubsetCallback(minari.StepDataCallback):
        def __call__(self, env, **kwargs):
            step = super().__call__(env, **kwargs)
            return step | {"observation": {key: step["observation"][key] for key in space}}

    record_episode(maze, observation_space=space, step_data_callback=SubsetCallback)
    dataset = load(DATASET_ID, require_rewards=False)
    assert dataset.transitions.obs.shape == (5, 6)
    assert_env_replays_the_log(dataset)


def test_the_collectors_dict_observations_are_read_back():
    simulator = Simulator(MAZE_ID, time_limit=5)
    scaling = Scaling(np.ones(8), np.ones(8), -np.ones(2), np.ones(2))
    policy = Policy([(np.ones((8, 2), "f"), np.zeros(2, "f"))], scaling)
    collect.write_dataset(DATASET_ID, simulator.rollout(policy, 1), simulator, policy)
    assert_env_replays_the_log(load(DATASET_ID, require_rewards=False))


@needs_shared
def test_the_door_dataset():
    dataset = load(SHARED / "minari/D4RL/door/human-v2")
    assert (dataset.row_count, len(dataset.start_rows)) == (6729, 25)
    (episode,) = dataset.simulator.rollout(lambda obs: np.zeros((len(obs), 28)), 1)
    assert len(episode.reward) == 200
    assert abs(dataset.simulator.compute_score(episode.reward.sum())) < 5
