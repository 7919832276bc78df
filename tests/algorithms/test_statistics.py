"""The deep scripts' dataset statistics and replay buffer, against closed forms and plain loops."""

import jax
import numpy as np
import pytest
from scripts import PVP_SCRIPTS, get_name

from algorithms import pvp_td3, td3
from envs import datasets

EPISODE_LENGTH = 400


def create_equal_episodes(rewards):
    """Episodes that differ only in the reward that each earns at every step."""
    step = np.tile(np.arange(EPISODE_LENGTH, dtype=float), len(rewards))
    columns = {"obs": step, "next_obs": step + 1, "action": np.sin(step), "reward": np.repeat(rewards, EPISODE_LENGTH)}
    return datasets.load(columns | {"timeout": step == EPISODE_LENGTH - 1}, history=0)


def create_random_episodes(rng, **settings):
    episode_ends = np.append(rng.random(59) < 0.2, True)
    terminal = episode_ends & (rng.random(60) < 0.5)
    obs = rng.normal(size=61)
    columns = {"obs": obs[:-1], "next_obs": obs[1:], "action": rng.uniform(-1, 1, 60), "reward": rng.normal(size=60)}
    return datasets.load(columns | {"terminal": terminal, "timeout": episode_ends & ~terminal}, **settings)


def gather_every_row(args, dataset):
    buffer = td3.build_replay_buffer(args, dataset)
    return jax.jit(td3.gather_batch, static_argnums=0)(args, buffer, args.gamma, np.arange(dataset.row_count))


def find_last_row(dataset, row, step_count):
    return row + min(step_count - 1, dataset.episode_ends[row:].argmax())


@pytest.mark.parametrize("seed", range(5))
def test_n_step_returns_match_a_plain_loop(seed):
    rng = np.random.default_rng(seed)
    dataset = create_random_episodes(rng)
    args = td3.Args(lookahead=rng.integers(1, 9), gamma=0.9)
    batch = gather_every_row(args, dataset)
    obs, action, reward, next_obs, terminal = dataset.transitions
    np.testing.assert_array_equal(batch.obs, dataset.scaling.scale_obs(obs))
    np.testing.assert_array_equal(batch.action, dataset.scaling.scale_action(action))

    next_values = dataset.scaling.scale_obs(next_obs)[:, 0]  # Any function of the state serves as its value.
    targets = np.asarray(batch.reward + batch.discount * batch.next_obs[:, 0])
    for row, target in enumerate(targets):
        last_row = find_last_row(dataset, row, args.lookahead)
        expected = 0 if terminal[last_row] else next_values[last_row]
        for earlier_row in range(last_row, row - 1, -1):
            expected = reward[earlier_row] + 0.9 * expected
        assert target == pytest.approx(expected, abs=1e-5)


def test_max_action_change_bounds_the_actions_at_both_ends_of_an_n_step_transition():
    dataset = create_random_episodes(np.random.default_rng(0), action_low=-1, action_high=1, max_action_change=0.3)
    batch = jax.device_get(gather_every_row(td3.Args(lookahead=3, gamma=0.9), dataset))
    action = dataset.transitions.action[:, 0]
    for row in range(dataset.row_count):
        expected = [-1, 1] if row in dataset.start_rows else np.clip(action[row - 1] + [-0.3, 0.3], -1, 1)
        expected_next = np.clip(action[find_last_row(dataset, row, 3)] + [-0.3, 0.3], -1, 1)
        np.testing.assert_allclose([bound[row, 0] for bound in batch.action_bounds], expected, atol=1e-6)
        np.testing.assert_allclose([bound[row, 0] for bound in batch.next_action_bounds], expected_next, atol=1e-6)


def test_starts_get_a_quarter_of_the_samples_and_the_actor_favours_good_episodes():
    dataset = create_equal_episodes([1.0, 2.0, 2.0, 1.0])
    buffer = pvp_td3.build_replay_buffer(pvp_td3.Args(gamma=0.99), dataset)
    step = np.tile(np.arange(1, EPISODE_LENGTH + 1), 4)
    start_weights = np.where(step <= 100, 1 / step, 0)
    expected_shares = 0.75 / 1600 + 0.25 * start_weights / start_weights.sum()
    np.testing.assert_allclose(np.bincount(buffer.critic_table, minlength=1600), 6400 * expected_shares, atol=1)

    # The episodes are worth 100 and 200: their std is 50, and their mean is 50 above the least return.
    episode_counts = np.bincount(buffer.actor_tables[0] // EPISODE_LENGTH)
    assert episode_counts[0] / episode_counts[1] == pytest.approx(np.exp(-2 * 100 / (50 + 0.05 * 50)), abs=1e-3)


def test_the_paper_samples_uniformly():
    dataset = create_equal_episodes([1.0, 2.0])
    buffer = pvp_td3.build_replay_buffer(pvp_td3.resolve_defaults(pvp_td3.paper_args("file"), dataset), dataset)
    for table in (buffer.critic_table, buffer.actor_tables[0]):
        np.testing.assert_array_equal(np.bincount(table), 4)


@pytest.mark.parametrize("module", PVP_SCRIPTS, ids=get_name)
@pytest.mark.parametrize(
    ("terminated_lengths", "truncated_lengths", "horizon"),
    [([], [900], 100), ([20, 90], [], 100), ([100, 300], [], 250), ([400], [400], 200), ([9000], [], 1000 / 3)],
)
def test_the_horizon_reaches_late_terminations(module, terminated_lengths, truncated_lengths, horizon):
    episode_ends = np.cumsum(terminated_lengths + truncated_lengths)
    terminal_ends, timeout_ends = np.split(episode_ends, [len(terminated_lengths)])
    row = np.arange(episode_ends[-1], dtype=float)
    columns = {"obs": row, "next_obs": row + 1, "action": np.sin(row), "reward": np.full(len(row), -1.0)}
    flags = {"terminal": np.isin(row + 1, terminal_ends), "timeout": np.isin(row + 1, timeout_ends)}
    dataset = datasets.load(columns | flags, history=0)
    args = module.resolve_defaults(module.Args(), dataset)
    assert args.gamma == pytest.approx(1 - 1 / horizon)
    assert args.prior_mean == pytest.approx(-horizon - bool(terminated_lengths))
    assert module.resolve_defaults(module.paper_args("file"), dataset).gamma == 0.99
    assert module.resolve_defaults(module.Args(gamma=0), dataset).gamma == 0


@pytest.mark.parametrize("module", PVP_SCRIPTS, ids=get_name)
@pytest.mark.parametrize("seed", range(10))
def test_the_prior_mean_is_the_least_return_that_the_rewards_allow(module, seed):
    rng = np.random.default_rng(seed)

    def sample_rewards(count):
        return rng.normal(0, 100) + 10 ** rng.uniform(-2, 2) * rng.integers(3, size=count)

    step_rewards = sample_rewards(60)
    terminal_rewards = sample_rewards(4)
    obs = rng.normal(size=64)
    columns = {"obs": obs, "action": obs, "reward": np.append(step_rewards, terminal_rewards)}
    dataset = datasets.load(columns | {"terminal": np.arange(64) >= 60})
    prior_mean = module.resolve_defaults(module.Args(gamma=0.9), dataset).prior_mean

    step_reward = step_rewards.min()
    terminal_reward = terminal_rewards.min()
    least_return = min(step_reward * (1 - 0.9**steps) / 0.1 + 0.9**steps * terminal_reward for steps in range(300))
    assert least_return - abs(terminal_reward) - 1e-3 <= prior_mean <= least_return + 1e-3
    assert prior_mean == pytest.approx(min(step_reward / 0.1 + min(terminal_reward, 0), terminal_reward), rel=1e-5)


def test_the_value_scaling_follows_the_mean_and_the_spread_of_the_rewards():
    value_offset, value_scale = pvp_td3.compute_value_scaling(create_equal_episodes([1.0, 3.0]), 0.99)
    assert value_offset == pytest.approx(2 / 0.01)
    assert value_scale == pytest.approx(0.1 * 1 / 0.01)


def test_a_return_that_the_start_explains_earns_no_weight():
    start_value = np.repeat(np.random.default_rng(0).normal(size=400), 20)
    columns = {"obs": start_value, "next_obs": start_value + 1e-3, "action": start_value, "reward": start_value}
    dataset = datasets.load(columns | {"timeout": np.arange(8000) % 20 == 19}, history=0)
    assert pvp_td3.compute_return_gap(dataset, 0.9).max() < 0.15


def test_the_state_density_is_a_kernel_count_of_rows_from_other_times():
    """Each of 400 states is visited once in each of three episodes."""
    dataset = create_equal_episodes([1.0, 1.0, 1.0])
    kernel_mass = np.sqrt(2 * np.pi) * 0.25 * np.arange(EPISODE_LENGTH).std()
    assert pvp_td3.estimate_state_density(dataset, 0.99) == pytest.approx(2 * kernel_mass, rel=0.02)


def test_the_prior_stops_weakening_at_200_000_rows():
    def compute_strength(row_count):
        obs = np.random.default_rng(0).uniform(size=(row_count, 2)).astype(np.float32)
        columns = {
            "obs": obs,
            "next_obs": obs + 1e-3,
            "action": obs,
            "reward": obs[:, 0],
            "done": np.zeros(row_count, bool),
        }
        return pvp_td3.compute_prior_strength(datasets.load(columns, history=0), 0.99)

    small, middle, large = map(compute_strength, (20_000, 200_000, 500_000))
    assert small > 5 * middle
    assert large == pytest.approx(middle, rel=0.05)


def test_one_outlying_reward_counts_once_in_the_least_return():
    obs = np.random.default_rng(0).uniform(-1, 1, 40_000)
    columns = {
        "obs": obs,
        "next_obs": obs + 1e-3,
        "action": obs,
        "reward": -np.abs(obs),
        "done": np.zeros(len(obs), bool),
    }
    columns["reward"][12_345] = -9999
    dataset = datasets.load(columns, history=0, keep_outliers=["reward"])
    assert pvp_td3.compute_least_return(dataset, 0.99) == pytest.approx(-99 - 9999, abs=1)
