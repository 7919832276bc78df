import numpy as np
import pytest
from control_loop import Loop, create_loop_dataset, create_random_policy

from envs.policy import Policy


@pytest.fixture(scope="module")
def dataset():
    return create_loop_dataset(episode_length=30, episode_count=20, history=6)


def compute_training_actions(dataset, policy, rows):
    return dataset.scaling.unscale_action(policy.compute_scaled_action(dataset.scaled.get_obs(rows)))


@pytest.mark.parametrize("earlier_row_count", [0, 1, 6, 9])
def test_a_controller_that_replays_an_episode_sees_what_training_saw(dataset, earlier_row_count):
    policy = create_random_policy(dataset)
    obs = dataset.transitions.obs[30:60]
    action = dataset.transitions.action[30:60]
    controller = policy.create_controller(obs[:earlier_row_count], action[:earlier_row_count])
    actions = [controller(obs[earlier_row_count])]
    actions += [controller(obs[step], applied_action=action[step - 1]) for step in range(earlier_row_count + 1, 30)]
    expected = compute_training_actions(dataset, policy, np.arange(30 + earlier_row_count, 60))
    np.testing.assert_allclose(actions, expected, atol=1e-3)


def test_a_controller_assumes_that_its_own_action_was_applied(dataset):
    policy = create_random_policy(dataset)
    implicit_controller = policy.create_controller()
    explicit_controller = policy.create_controller()
    action = None
    for obs in dataset.transitions.obs[:10]:
        action = explicit_controller(obs, action)
        np.testing.assert_array_equal(implicit_controller(obs), action)


def test_the_members_of_a_batch_are_independent(dataset):
    policy = create_random_policy(dataset)
    obs = dataset.transitions.obs[:60].reshape(10, 2, 3, 2)
    batch_controller = policy.create_controller()
    single_controller = policy.create_controller()
    for batch in obs:
        np.testing.assert_allclose(batch_controller(batch)[1, 2], single_controller(batch[1, 2]), atol=1e-3)


def test_a_cloned_pi_starts_from_one_observation_near_the_steady_state_action():
    dataset = create_loop_dataset(Loop(load_std=0.5, setpoint_range=30, gain=1), history=6)
    rows = np.arange(dataset.row_count)
    inputs = np.column_stack([dataset.scaled.get_obs(rows), np.ones(len(rows))])
    weights = np.linalg.lstsq(inputs, np.arctanh(0.9 * dataset.scaled.get_action(rows)) / 0.9)[0]
    policy = Policy([(weights[:-1], weights[-1])], dataset.scaling)
    for level in (35, 50, 65):  # The plant has unit gain, so the valve must equal the level.
        assert policy.create_controller()([level, level]) == pytest.approx(level, abs=3)
    assert policy.create_controller()([50, 50], applied_action=[60]) == pytest.approx(60, abs=3)


@pytest.mark.parametrize("history", [0, 4])
def test_no_step_exceeds_max_action_change(history):
    dataset = create_loop_dataset(episode_length=200, history=history, max_action_change=0.5)
    controller = create_random_policy(dataset).create_controller()
    actions = [controller(dataset.transitions.obs[0], applied_action=[5])]
    actions += [controller(obs) for obs in dataset.transitions.obs[1:]]
    steps = np.abs(np.diff(np.ravel(actions), prepend=5))
    assert steps.max() == pytest.approx(0.5, abs=1e-4)
    assert controller(dataset.transitions.obs[0], applied_action=[99]) == pytest.approx(99, abs=0.5)


@pytest.mark.parametrize("missing_value", [np.nan, np.inf])
def test_a_missing_sample_holds_the_action_and_does_not_corrupt_the_history(dataset, missing_value):
    controller = create_random_policy(dataset).create_controller()
    action = controller([50, 52])
    assert controller([missing_value, 52]) == action
    assert np.isfinite([controller([50, 52]) for _ in range(8)]).all()


def test_misuse_is_explained(dataset):
    policy = create_random_policy(dataset)
    with pytest.raises(ValueError, match="create_controller"):
        policy([50, 50])
    with pytest.raises(ValueError, match="has 2 observations"):
        policy.create_controller()([50])
    with pytest.raises(ValueError, match="with equal steps"):
        policy.create_controller(np.zeros((5, 2)), np.zeros((4, 1)))
    with pytest.raises(ValueError, match="with equal steps"):
        policy.create_controller(np.zeros((5, 2)))
    with pytest.raises(ValueError, match="4 columns in all"):
        policy.create_controller(np.zeros((5, 3)), np.zeros((5, 1)))
