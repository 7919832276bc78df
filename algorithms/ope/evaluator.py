"""Prepares a fitted ensemble for one dataset, and replays policies through it.

evaluator = Evaluator(dataset, gamma, fit_ensemble(dataset, gamma))
estimate = estimate_gain(evaluator, evaluator.replay(policy))
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from algorithms.ope.drift_filter import MAX_FEATURE_COUNT, DriftFilter, fit_drift_filter
from algorithms.ope.dynamics import MEMBER_COUNT, REWARD, TERMINAL_REWARD, Ensemble
from algorithms.ope.episodes import compute_behaviour_value, compute_discounted_returns, split_episodes
from algorithms.ope.evidence import Evidence, Trajectories, compute_evidence
from algorithms.ope.identifiability import get_inconclusive_reason, measure_excitation
from algorithms.ope.rare_rewards import RareRewards, fit_rare_rewards
from algorithms.ope.replay import PlantModel, Replayer
from algorithms.ope.statistics import compute_least_return, estimate_state_density
from envs.datasets import Dataset
from envs.rollout import TAIL_FRACTION, AnyPolicy
from envs.support import Support, fit_support

MAX_REPLAY_COUNT = 200  # Episodes that are replayed: sampling error against time.
DISAGREEMENT_INTERVAL = 5  # Steps between measurements of the members' disagreement, each of which costs a step.
MAX_DRIFT_OBS = 100.0  # In stds. The drift filter extrapolates linearly, so this only keeps a runaway replay finite.
# The size of the filter that tests for a hidden load. A larger one finds weaker loads, and slows every evaluation.
PILOT_ROW_COUNT = 20_000
PILOT_FEATURE_COUNT = 256
MAX_FILTER_ERROR_RATIO = 0.95  # Of its squared error to the ensemble's. Higher mistakes noise for a load.
POOR_REWARD_QUANTILE = 0.05  # A policy that leaves the data is expected to earn this reward.


class PolicyReplay(NamedTuple):
    """What one policy did in the replays."""

    returns: np.ndarray  # (members, episodes): discounted, without rare rewards.
    rare_occupancy: np.ndarray  # An episode's discounted steps in each region of `RareRewards`.
    outside: float  # The share of the discounted steps whose observation and action are out of distribution.
    excess_disagreement: float  # From 0, where the members agree as on the logs or the data is dense, to 1.
    termination_rate: float | None  # Within the horizon; None if no logged episode terminates.
    evidence: Evidence
    example: Trajectories  # The episode `Evaluator.example_index`.


def compute_disagreement(means: np.ndarray) -> np.ndarray:
    """The members' spread for each row of (members, rows, targets). A terminal reward has too few examples to count."""
    return np.sqrt(means[..., :TERMINAL_REWARD].var(axis=0).mean(axis=-1))


def compute_reward_bounds(reward: np.ndarray, terminal: np.ndarray) -> np.ndarray:
    """[[least reward, least terminal reward], [greatest reward, greatest terminal reward]], or 0 where none exists."""
    groups = [reward[is_in_group] if is_in_group.any() else np.zeros(1) for is_in_group in (~terminal, terminal)]
    return np.array([[group.min() for group in groups], [group.max() for group in groups]], float)


def fit_dataset_drift_filter(
    dataset: Dataset, ensemble: Ensemble, held_out_means: np.ndarray, row_count: int, max_feature_count: int
) -> DriftFilter | None:
    """On the first `row_count` rows."""
    regression = ensemble.regression
    obs_size = len(dataset.scaling.obs_mean)
    return fit_drift_filter(
        columns=regression.inputs[:row_count, : obs_size + dataset.action_size],
        change=regression.unscale_targets(regression.targets[:row_count])[:, :obs_size],
        held_out_change=held_out_means[:row_count, :obs_size],
        step_indices=dataset.step_indices[:row_count],
        terminal=regression.terminal[:row_count],
        folds=regression.folds[:row_count],
        member_count=MEMBER_COUNT,
        max_feature_count=max_feature_count,
    )


def has_hidden_load(dataset: Dataset, ensemble: Ensemble, held_out_means: np.ndarray) -> bool:
    """Whether a small drift filter, without help from the ensemble, predicts held-out observations better than it."""
    pilot = fit_dataset_drift_filter(dataset, ensemble, held_out_means, PILOT_ROW_COUNT, PILOT_FEATURE_COUNT)
    if pilot is None or pilot.is_neural_signal_used:
        return False
    regression = ensemble.regression
    rows = np.flatnonzero(((dataset.step_indices >= pilot.order) & ~regression.terminal)[:PILOT_ROW_COUNT])
    obs_size = len(dataset.scaling.obs_mean)
    change = regression.unscale_targets(regression.targets[rows])[:, :obs_size]
    ensemble_change = regression.unscale_targets(held_out_means[rows])[:, :obs_size]
    member_changes = pilot.predict_logged_change(rows, dataset.step_indices)
    filter_change = member_changes[regression.folds[rows], np.arange(len(rows))]
    filter_errors = np.square(filter_change - change).sum(axis=0)
    return bool((filter_errors < MAX_FILTER_ERROR_RATIO * np.square(ensemble_change - change).sum(axis=0)).any())


def select_drift_filter(dataset: Dataset, ensemble: Ensemble, held_out_means: np.ndarray) -> DriftFilter | None:
    """None where the observation is the plant's whole state.

    A controller without memory needs no history to be imitated, but its logs can still be confounded by a load.
    """
    if dataset.scaling.obs_lag_count or has_hidden_load(dataset, ensemble, held_out_means):
        return fit_dataset_drift_filter(dataset, ensemble, held_out_means, dataset.row_count, MAX_FEATURE_COUNT)
    return None


def fit_dataset_rare_rewards(dataset: Dataset, ensemble: Ensemble, held_out_means: np.ndarray) -> RareRewards:
    regression = ensemble.regression
    reward = dataset.transitions.reward
    units = regression.target_units
    predicted_rewards = units.mean[REWARD:] + units.std[REWARD:] * held_out_means[:, REWARD:]
    step_reward = predicted_rewards[:, REWARD] if dataset.reward_function is None else reward
    predicted_reward = np.where(regression.terminal, predicted_rewards[:, TERMINAL_REWARD], step_reward)
    columns = regression.inputs[:, : len(dataset.scaling.obs_mean) + dataset.action_size]
    return fit_rare_rewards(columns, reward, predicted_reward, regression.terminal)


def fit_plant_model(dataset: Dataset, ensemble: Ensemble, support: Support) -> tuple[PlantModel, RareRewards]:
    regression = ensemble.regression
    held_out_means = ensemble.predict_held_out(regression.inputs, regression.folds)
    rare_rewards = fit_dataset_rare_rewards(dataset, ensemble, held_out_means)
    ordinary_reward = dataset.transitions.reward.astype(float)
    ordinary_reward[rare_rewards.rows] -= rare_rewards.excess
    reward_bounds = compute_reward_bounds(ordinary_reward, regression.terminal)

    obs_size = len(dataset.scaling.obs_mean)
    mean, std = (units[:obs_size] for units in regression.input_units)
    obs_bounds = (mean + std * support.low[:obs_size], mean + std * support.high[:obs_size])
    drift_filter = select_drift_filter(dataset, ensemble, held_out_means)
    if drift_filter is not None:  # A loop that loses control goes far beyond the logged range, and earns less there.
        obs_bounds = (mean - MAX_DRIFT_OBS * std, mean + MAX_DRIFT_OBS * std)
        reward_bounds[0, REWARD] = -np.inf
    return PlantModel(dataset, ensemble, drift_filter, ordinary_reward, obs_bounds, reward_bounds), rare_rewards


class Evaluator:
    """The models of one dataset, and the logged episodes that every policy is replayed on."""

    def __init__(self, dataset: Dataset, gamma: float, ensemble: Ensemble) -> None:
        self.dataset = dataset
        self.gamma = gamma
        self.ensemble = ensemble
        self.episodes = split_episodes(dataset, gamma)
        self.behaviour_value = compute_behaviour_value(dataset, self.episodes, gamma)
        self.least_return = compute_least_return(dataset, gamma)

        self.column_count = len(dataset.scaling.obs_mean) + dataset.action_size
        columns = ensemble.regression.inputs[:, : self.column_count]
        self.support = fit_support(columns, self.episodes.start_rows, np.asarray)
        self.plant, self.rare_rewards = fit_plant_model(dataset, ensemble, self.support)
        self.excitation = measure_excitation(self.plant)
        self.inconclusive_reason = get_inconclusive_reason(dataset, self.episodes, self.excitation)
        self.logged_returns = compute_discounted_returns(self.episodes, self.plant.ordinary_reward, gamma)

        self.replayed_episodes = np.random.default_rng(0).permutation(len(self.logged_returns))[:MAX_REPLAY_COUNT]
        start_rows = self.episodes.start_rows[self.replayed_episodes]
        steps = np.arange(self.episodes.horizon)[:, None]
        # A policy that outlasts its episode meets the disturbances of the next one.
        rows = (start_rows + steps) % dataset.row_count
        self.replayer = Replayer(self.plant, rows)
        self.discounts = gamma**steps
        _, earlier_actions = dataset.get_history(start_rows, lag_count=1)
        self.previous_action = earlier_actions[:, 0]

        lengths = self.episodes.lengths[self.replayed_episodes]
        self.example_index = int(np.minimum(lengths, self.episodes.horizon).argmax())
        logged = Trajectories(dataset.transitions.obs[rows], dataset.transitions.action[rows], steps < lengths)
        self.logged_evidence = compute_evidence(dataset, logged, self.previous_action)
        self.logged_example = logged.select_episode(self.example_index)
        is_running = logged.survival | ~self.episodes.terminated[self.replayed_episodes]
        self.logged_rare_occupancy = self.compute_rare_occupancy(columns[rows], is_running)

        logged_disagreement = [compute_disagreement(step.mean).mean() for step in self.replayer.logged_predictions]
        self.logged_disagreement = float(np.average(logged_disagreement, weights=self.discounts[:, 0]))
        # With lags, every state looks isolated.
        without_history = replace(
            dataset, scaling=dataset.scaling._replace(history_encoder=None, max_action_change=None)
        )
        self.scarcity = 1 / (1 + estimate_state_density(without_history, gamma))

    @property
    def poor_return(self) -> float:
        """The return of a poor logged reward that repeats for ever."""
        step_reward = self.plant.ordinary_reward[~self.dataset.transitions.terminal]
        return float(np.quantile(step_reward, POOR_REWARD_QUANTILE)) / (1 - self.gamma) if len(step_reward) else 0.0

    @property
    def greatest_return(self) -> float:
        best_reward, best_terminal_reward = self.plant.reward_bounds[1]
        has_terminals = self.dataset.transitions.terminal.any()
        return float(max(best_reward / (1 - self.gamma), best_terminal_reward if has_terminals else -np.inf))

    def compute_rare_occupancy(self, columns: np.ndarray, survival: np.ndarray) -> np.ndarray:
        """Both arguments start with the axes (steps, episodes). The steps beyond the horizon resemble those within."""
        weights = self.discounts * survival / survival.shape[1] / (1 - self.gamma ** len(survival))
        return self.rare_rewards.compute_occupancy(columns.reshape(-1, self.column_count), weights.ravel())

    def replay(self, policy: AnyPolicy) -> PolicyReplay:
        """Run the policy on every replayed episode, under every member."""
        horizon, episode_count = self.replayer.rows.shape
        episode_indices = np.arange(episode_count)
        sampled = (episode_indices % MEMBER_COUNT, episode_indices)  # One member's replay of each episode.
        tail_length = math.ceil(TAIL_FRACTION * horizon)
        survival = np.ones((MEMBER_COUNT, episode_count))
        returns = np.zeros_like(survival)
        tail_reward = np.zeros_like(survival)
        outside_weight = np.zeros_like(survival)
        total_weight = np.zeros_like(survival)
        disagreements = []
        disagreement_weights = []
        samples = []

        for index, step in enumerate(self.replayer.run(self.replayer.create_controller(policy))):
            weight = survival * self.gamma**index
            columns = step.inputs[..., : self.column_count]
            returns += weight * (step.reward + step.termination_probability * (step.terminal_reward - step.reward))
            if index >= horizon - tail_length:
                tail_reward += step.reward / tail_length
            outside_weight += weight * ~self.support.contains(columns)
            total_weight += weight
            if index % DISAGREEMENT_INTERVAL == 0:  # On each member's replays in turn.
                member = index % MEMBER_COUNT
                disagreements.append(compute_disagreement(self.ensemble.predict_shared(step.inputs[member]).mean))
                disagreement_weights.append(weight[member])
            samples.append((step.obs[sampled], step.action[sampled], survival[sampled], columns[sampled]))
            survival = survival * (1 - step.termination_probability)

        returns += self.gamma**horizon * survival * tail_reward / (1 - self.gamma)
        disagreement = float(np.average(disagreements, weights=disagreement_weights))
        excess_share = 1 - (self.logged_disagreement / disagreement) ** 2 if disagreement else 0
        obs, action, sampled_survival, sampled_columns = map(np.array, zip(*samples, strict=True))
        trajectories = Trajectories(obs, action, sampled_survival)
        return PolicyReplay(
            returns=returns,
            rare_occupancy=self.compute_rare_occupancy(sampled_columns, sampled_survival),
            outside=float(np.mean(outside_weight / total_weight)),
            excess_disagreement=self.scarcity * max(excess_share, 0),
            termination_rate=float(1 - survival.mean()) if self.dataset.transitions.terminal.any() else None,
            evidence=compute_evidence(self.dataset, trajectories, self.previous_action),
            example=trajectories.select_episode(self.example_index),
        )

    def predict_example(self, step_count: int) -> np.ndarray:
        """The example episode's observations, predicted from its logged actions by a member that was not fitted to it.

        The prediction restarts from the log every `step_count` steps. Its shape is (segments, steps, observations).
        """
        length = len(self.logged_example.obs)
        step_count = min(step_count, length)
        example_rows = self.replayer.rows[: length - length % step_count, self.example_index]
        rows = example_rows.reshape(-1, step_count).T
        actions = iter(np.tile(self.dataset.transitions.action[rows], (1, MEMBER_COUNT, 1)))
        steps = Replayer(self.plant, rows).run(lambda obs, applied_action=None: next(actions), add_residuals=False)
        member = self.ensemble.regression.folds[example_rows[0]]
        return np.stack([step.obs[member] for step in steps], axis=1)
