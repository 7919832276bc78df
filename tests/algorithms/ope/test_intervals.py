"""Intervals from hand-written models, against closed forms."""

import numpy as np
import pytest
from integrator import (
    DITHER_STD,
    GAMMA,
    LOGGED_GAIN,
    compute_true_value,
    create_evaluator,
    create_linear_policy,
    create_log,
)
from scipy import stats

from algorithms.ope.intervals import compare_with_logs, estimate_gain, estimate_paired_gain


@pytest.fixture(scope="module")
def evaluator():
    return create_evaluator(create_log())


def test_the_sampling_error_covers_the_closed_form_at_its_confidence():
    trial_count = 40
    covered_count = 0
    for seed in range(trial_count):
        dataset = create_log(episode_count=40, length=15, seed=seed)
        evaluator = create_evaluator(dataset)
        returns = evaluator.replay(create_linear_policy(0.1)).returns.mean(axis=0)
        gain, sampling_error = compare_with_logs(evaluator, returns, confidence=0.8)
        true_gain = compute_true_value(dataset, 0.1) - compute_true_value(dataset, LOGGED_GAIN, DITHER_STD)
        covered_count += abs(gain - true_gain) < sampling_error
    assert stats.binomtest(covered_count, trial_count, 0.8).pvalue > 0.01


def test_the_paired_gain_covers_the_closed_form_and_resolves_what_separate_intervals_cannot(evaluator):
    replay = evaluator.replay(create_linear_policy(0.55))
    baseline = evaluator.replay(create_linear_policy(0.5))
    paired = estimate_paired_gain(evaluator, replay, baseline, alpha=0)
    true_gain = compute_true_value(evaluator.dataset, 0.55) - compute_true_value(evaluator.dataset, 0.5)
    assert 0 < paired.low < true_gain < paired.high
    assert estimate_gain(evaluator, replay).low < estimate_gain(evaluator, baseline).high
    reverse = estimate_paired_gain(evaluator, baseline, replay, alpha=0)
    assert reverse == pytest.approx((-paired.gain, -paired.high, -paired.low))


def test_the_width_follows_the_normal_quantile_of_the_confidence(evaluator):
    replay = evaluator.replay(create_linear_policy(0.25))._replace(outside=0)
    narrow = estimate_gain(evaluator, replay, confidence=0.9)
    wide = estimate_gain(evaluator, replay, confidence=0.99)
    assert (wide.high - wide.low) / (narrow.high - narrow.low) == pytest.approx(2.576 / 1.645, rel=0.01)


def test_members_that_disagree_widen_the_interval():
    dataset = create_log(episode_count=60)
    widths = []
    for action_effects in ((1, 1, 1, 1), (0.4, 0.8, 1.2, 1.6)):
        evaluator = create_evaluator(dataset, action_effects=action_effects)
        _, low, high = estimate_gain(evaluator, evaluator.replay(create_linear_policy(0.25)), alpha=0)
        widths.append(high - low)
    assert widths[1] > 1.3 * widths[0]


def test_the_prior_moves_only_the_lower_end_towards_its_mean(evaluator):
    replay = evaluator.replay(create_linear_policy(0.5))._replace(outside=0.2, excess_disagreement=0)
    without_prior = estimate_gain(evaluator, replay, alpha=0)
    with_prior = estimate_gain(evaluator, replay, alpha=0.01, prior_mean=-50)
    assert (with_prior.gain, with_prior.high) == (without_prior.gain, without_prior.high)
    share = 70 * 0.01 * 0.2
    assert with_prior.low == pytest.approx((1 - share) * without_prior.low + share * (-50 - evaluator.behaviour_value))


@pytest.mark.parametrize("outside", [0.51, 0.77, 1.0])
def test_a_policy_that_mostly_leaves_the_data_is_never_better(evaluator, outside):
    replay = evaluator.replay(create_linear_policy(0.5))
    baseline = evaluator.replay(create_linear_policy(0.0))
    flags = {"alpha": 0, "prior_mean": 10 / (1 - GAMMA)}
    assert estimate_gain(evaluator, replay, **flags).verdict == "better"
    assert estimate_paired_gain(evaluator, replay, baseline, **flags).verdict == "better"
    far_replay = replay._replace(outside=outside)
    assert estimate_gain(evaluator, far_replay, **flags).verdict == "unknown"
    assert estimate_paired_gain(evaluator, far_replay, baseline, **flags).verdict == "unknown"


def test_the_lower_end_falls_to_the_least_return_for_a_policy_that_mostly_leaves_the_data(evaluator):
    replay = evaluator.replay(create_linear_policy(0.5))._replace(outside=0.77)
    estimate = estimate_gain(evaluator, replay)
    poor_return = np.quantile(evaluator.dataset.transitions.reward, 0.002) / (1 - GAMMA)
    assert evaluator.behaviour_value + estimate.low < poor_return < evaluator.behaviour_value + estimate.gain
