import numpy as np

from envs.datasets import Transitions
from envs.policy import Policy, Scaling
from envs.rollout import Simulator
from experiments import bellman


def test_the_true_q_matches_the_rest_of_a_long_episode():
    scaling = Scaling(np.zeros(3), np.ones(3), np.array([-2.0]), np.array([2.0]))
    policy = Policy([(np.zeros((3, 1)), np.arctanh([0.3]))], scaling)
    (episode,) = Simulator("Pendulum-v1", time_limit=1500).rollout(policy, 1)
    first_steps = Transitions(episode.obs[:3], episode.action[:3], episode.reward[:3], episode.obs[1:4], np.zeros(3))
    expected = [episode.reward[step:] @ 0.99 ** np.arange(1500 - step) for step in range(3)]
    np.testing.assert_allclose(bellman.compute_true_q("Pendulum-v1", policy, first_steps), expected, rtol=0.02)
