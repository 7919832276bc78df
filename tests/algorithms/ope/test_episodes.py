import numpy as np
import pytest
from integrator import GAMMA, create_log

from algorithms.ope.episodes import compute_discounted_returns, compute_returns_to_go, split_episodes


def test_one_long_log_is_cut_into_segments_of_one_horizon():
    dataset = create_log(episode_count=1, length=151, compute_reward=lambda x, action: 2.0)
    episodes = split_episodes(dataset, GAMMA)
    assert episodes.start_rows.tolist() == list(range(0, 150, 15))  # The last row is a fragment.
    assert compute_discounted_returns(episodes, dataset.transitions.reward, GAMMA) == pytest.approx(2 / (1 - GAMMA))


def test_only_a_termination_shortens_a_return():
    dataset = create_log(episode_count=40, gain=0, terminal_level=1.5, compute_reward=lambda x, action: 2.0)
    episodes = split_episodes(dataset, GAMMA)
    assert 0 < episodes.terminated.mean() < 1
    expected = 2 * (1 - episodes.terminated * GAMMA**episodes.lengths) / (1 - GAMMA)
    assert compute_discounted_returns(episodes, dataset.transitions.reward, GAMMA) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(3))
def test_returns_to_go_equal_a_backward_recursion(seed):
    dataset = create_log(episode_count=12, length=8, gain=0, terminal_level=1.0, seed=seed)
    _, _, reward, _, terminal = dataset.transitions
    bootstrap_values = np.random.default_rng(seed).normal(size=dataset.row_count)
    expected = np.zeros(dataset.row_count)
    for row in reversed(range(dataset.row_count)):
        if dataset.episode_ends[row]:
            expected[row] = reward[row] if terminal[row] else bootstrap_values[row]
        else:
            expected[row] = reward[row] + GAMMA * expected[row + 1]
    discounted_reward, discount, end_row = compute_returns_to_go(dataset, GAMMA)
    np.testing.assert_allclose(discounted_reward + discount * bootstrap_values[end_row], expected, atol=1e-5)
