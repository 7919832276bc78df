"""A policy's gain, over the logs or over another policy, with a confidence interval and a verdict."""

from typing import Literal, NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

from algorithms.ope.evaluator import Evaluator, PolicyReplay

CONFIDENCE = 0.9
DEFAULT_ALPHA = 7e-3  # The prior's strength. Larger finds fewer gains, and is safer out of distribution.
# The next three were fitted to pools of policies on the suite, for the interval's coverage against its width.
SHARED_ERROR_SHARE = 0.2  # Of the gain: the half-width, at CONFIDENCE, for the errors that all members share.
PRIOR_WEIGHT_PER_ALPHA = 70.0  # The lower end moves this times alpha of the way to mu, for a policy wholly outside.
DISAGREEMENT_WEIGHT = 2.0  # Of excess disagreement, relative to the share of steps outside.
MAX_OUTSIDE_SHARE = 0.5  # Beyond this the estimate is mostly extrapolation, so the policy is never called better.

Verdict = Literal["better", "worse", "unknown"]


class GainEstimate(NamedTuple):
    """In discounted return."""

    gain: float
    low: float
    high: float

    @property
    def verdict(self) -> Verdict:
        if self.low > 0:
            return "better"
        return "worse" if self.high < 0 else "unknown"


def compute_t_quantile(degrees_of_freedom: int, confidence: float) -> float:
    return float(stdtrit(max(degrees_of_freedom, 1), (1 + confidence) / 2))


def compare_with_logs(evaluator: Evaluator, returns: np.ndarray, confidence: float) -> tuple[float, float]:
    """The mean of `returns` less the logged mean, and its sampling error as a half-width.

    Each episode's logged return is a control variate, so the noise that it shares with its replay cancels.
    """
    all_logged = evaluator.logged_returns
    paired_logged = all_logged[evaluator.replayed_episodes]
    covariance = np.mean((paired_logged - paired_logged.mean()) * returns)
    slope = np.clip(covariance / (paired_logged.var() or np.inf), 0, 1)
    unshared = returns - slope * paired_logged
    variance = unshared.var() / max(len(returns) - 2, 1)
    variance += (1 - slope) ** 2 * all_logged.var() / max(len(all_logged) - 1, 1)
    gain = unshared.mean() - (1 - slope) * all_logged.mean()
    return float(gain), compute_t_quantile(len(returns) - 2, confidence) * float(np.sqrt(variance))


def add_model_errors(
    evaluator: Evaluator,
    gain: float,
    sampling_error: float,
    differences: np.ndarray,
    rare_occupancy_change: np.ndarray,
    confidence: float,
) -> GainEstimate:
    """The interval for a policy that stays in the data. Independent errors add in quadrature.

    `differences` holds the gain for each member and episode.
    """
    member_gains = differences.mean(axis=1)
    change_size = abs(gain)
    if evaluator.plant.drift_filter is not None:
        # Here a replay tracks its log, so each episode's difference is a predicted effect, and not noise. Gains and
        # losses that cancel in the mean still carry their errors.
        change_size = max(change_size, np.abs(differences.mean(axis=0)).mean())
    normal_quantile = ndtri((1 + confidence) / 2)
    disagreement = compute_t_quantile(len(member_gains) - 1, confidence) * member_gains.std(ddof=1)
    shared_error = SHARED_ERROR_SHARE * change_size * normal_quantile / ndtri((1 + CONFIDENCE) / 2)
    rare_gain, rare_std = evaluator.rare_rewards.estimate_gain(rare_occupancy_change)
    half_width = float(np.linalg.norm([sampling_error, disagreement, shared_error, normal_quantile * rare_std]))
    gain += rare_gain
    return GainEstimate(gain, gain - half_width, gain + half_width)


def estimate_in_distribution_gain(evaluator: Evaluator, replay: PolicyReplay, confidence: float) -> GainEstimate:
    gain, sampling_error = compare_with_logs(evaluator, replay.returns.mean(axis=0), confidence)
    occupancy_change = replay.rare_occupancy - evaluator.logged_rare_occupancy
    differences = replay.returns - evaluator.logged_returns[evaluator.replayed_episodes]
    return add_model_errors(evaluator, gain, sampling_error, differences, occupancy_change, confidence)


def apply_prior(
    evaluator: Evaluator, replay: PolicyReplay, estimate: GainEstimate, alpha: float, prior_mean: float | None
) -> GainEstimate:
    """Widen the interval as far as the policy is out of distribution, and lower the estimate."""
    gain, low, high = estimate
    least_gain = (evaluator.least_return if prior_mean is None else prior_mean) - evaluator.behaviour_value
    poor_gain = evaluator.poor_return - evaluator.behaviour_value
    greatest_gain = evaluator.greatest_return - evaluator.behaviour_value

    distance = replay.outside + DISAGREEMENT_WEIGHT * replay.excess_disagreement
    low -= min(PRIOR_WEIGHT_PER_ALPHA * alpha * distance, 1) * max(low - least_gain, 0)
    high += replay.outside * max(greatest_gain - high, 0)
    # Out of distribution, policies mostly fail, whatever the models predict.
    gain -= max(replay.outside, replay.excess_disagreement) ** 2 * max(gain - poor_gain, 0)
    if evaluator.inconclusive_reason or replay.outside > MAX_OUTSIDE_SHARE:
        low = min(low, least_gain, 0)
    if evaluator.inconclusive_reason:
        high = max(high, greatest_gain, 0)
    return GainEstimate(gain, min(low, gain), high)


def estimate_gain(
    evaluator: Evaluator,
    replay: PolicyReplay,
    confidence: float = CONFIDENCE,
    alpha: float = DEFAULT_ALPHA,
    prior_mean: float | None = None,
) -> GainEstimate:
    """The gain over the logged controller. `prior_mean` is by default the least return that the logs allow."""
    estimate = estimate_in_distribution_gain(evaluator, replay, confidence)
    return apply_prior(evaluator, replay, estimate, alpha, prior_mean)


def estimate_paired_gain(
    evaluator: Evaluator,
    replay: PolicyReplay,
    baseline: PolicyReplay,
    confidence: float = CONFIDENCE,
    alpha: float = DEFAULT_ALPHA,
    prior_mean: float | None = None,
) -> GainEstimate:
    """The gain of one policy over another. Errors that they share cancel, except those of leaving the data."""
    differences = replay.returns - baseline.returns
    episode_differences = differences.mean(axis=0)
    degrees_of_freedom = max(len(episode_differences) - 1, 1)
    standard_error = float(episode_differences.std() / np.sqrt(degrees_of_freedom))
    sampling_error = compute_t_quantile(degrees_of_freedom, confidence) * standard_error
    occupancy_change = replay.rare_occupancy - baseline.rare_occupancy
    paired = add_model_errors(
        evaluator, float(differences.mean()), sampling_error, differences, occupancy_change, confidence
    )

    def compute_prior_shift(policy_replay: PolicyReplay) -> GainEstimate:
        before = estimate_in_distribution_gain(evaluator, policy_replay, confidence)
        after = apply_prior(evaluator, policy_replay, before, alpha, prior_mean)
        return GainEstimate(after.gain - before.gain, after.low - before.low, after.high - before.high)

    shift = compute_prior_shift(replay)
    baseline_shift = compute_prior_shift(baseline)
    gain = paired.gain + shift.gain - baseline_shift.gain
    low = min(paired.low + shift.low - baseline_shift.high, gain)
    high = max(paired.high + shift.high - baseline_shift.low, gain)
    if evaluator.inconclusive_reason or replay.outside > MAX_OUTSIDE_SHARE:
        low = min(low, 0)
    if evaluator.inconclusive_reason or baseline.outside > MAX_OUTSIDE_SHARE:
        high = max(high, 0)
    return GainEstimate(gain, low, high)
