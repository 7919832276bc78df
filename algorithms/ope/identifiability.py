"""Whether the logs can show what each action does, and so support a verdict."""

from typing import NamedTuple

import numpy as np

from algorithms.ope.episodes import LoggedEpisodes, is_unordered
from algorithms.ope.evidence import get_action_names
from algorithms.ope.replay import PlantModel
from envs.datasets import Dataset
from envs.datasets.diagnostics import DETERMINISTIC_SHARE, compute_action_variation

MIN_COMPARED_EPISODE_COUNT = 3  # The sampling error of a paired comparison has two degrees of freedom fewer.
EFFECT_SAMPLE_SIZE = 8192  # Rows on which an action's effect is tested: precision against time.
MIN_EFFECT_SHARE = 0.01  # Of some observation's held-out squared error. Lower admits noise, higher rejects slow plants.
MIN_DITHER_SHARE = 0.02  # Of an action's range. Suggested dither is at least this, which an operator barely notices.


class ActionExcitation(NamedTuple):
    """How far one action moved independently of the state, and whether the plant responded."""

    name: str
    dither_std: float  # The std that the state and its history leave unexplained, in the data's units.
    suggested_dither_std: float  # A rule of thumb: twice as much, which halves the error of the action's effect.
    is_deterministic: bool  # The state fixes the action.
    has_visible_effect: bool  # On some observation.

    @property
    def is_lacking(self) -> bool:
        return self.is_deterministic or not self.has_visible_effect


def find_visible_effects(plant: PlantModel) -> np.ndarray:
    """For each action, whether some observation is predicted better from it than from its typical value."""
    obs_size = len(plant.dataset.scaling.obs_mean)
    if plant.drift_filter is not None:
        return plant.drift_filter.is_column_used[obs_size:]

    regression = plant.ensemble.regression
    rows = np.random.default_rng(0).permutation(np.flatnonzero(~regression.terminal))[:EFFECT_SAMPLE_SIZE]
    inputs = regression.inputs[rows]
    is_changing = regression.target_units.std[:obs_size] > 0

    def compute_squared_errors(inputs: np.ndarray) -> np.ndarray:
        errors = plant.ensemble.predict_held_out(inputs, regression.folds[rows]) - regression.targets[rows]
        return np.square(errors[:, :obs_size]).sum(axis=0)

    logged_errors = compute_squared_errors(inputs)
    obs, actions, _ = np.split(inputs, [obs_size, obs_size + plant.dataset.action_size], axis=1)
    typical_actions = obs @ np.linalg.lstsq(obs, actions)[0]
    is_visible = []
    for index, typical_action in enumerate(typical_actions.T):
        typical_inputs = inputs.copy()
        typical_inputs[:, obs_size + index] = typical_action
        is_improved = logged_errors < (1 - MIN_EFFECT_SHARE) * compute_squared_errors(typical_inputs)
        is_visible.append((is_improved & is_changing).any())
    return np.array(is_visible)


def measure_excitation(plant: PlantModel) -> list[ActionExcitation]:
    """One entry for each action, or none if the rows are too few to tell."""
    dataset = plant.dataset
    variation = compute_action_variation(dataset)
    if variation is None:
        return []
    dither_stds = variation.share * dataset.transitions.action.std(axis=0, dtype=float)
    action_ranges = dataset.scaling.action_high - dataset.scaling.action_low
    suggested_stds = np.maximum(2 * dither_stds, MIN_DITHER_SHARE * action_ranges)
    is_deterministic = variation.share < DETERMINISTIC_SHARE
    fields = (dither_stds, suggested_stds, is_deterministic, find_visible_effects(plant))
    return list(map(ActionExcitation, get_action_names(dataset), *(field.tolist() for field in fields)))


def get_inconclusive_reason(
    dataset: Dataset, episodes: LoggedEpisodes, excitation: list[ActionExcitation]
) -> str | None:
    """Why these logs can support no verdict on any policy, or None if they can."""
    if is_unordered(dataset):
        return "the logs are single transitions, and it takes episodes to measure what the logged controller earned"
    if len(episodes.start_rows) < MIN_COMPARED_EPISODE_COUNT:
        return "the logs hold too few episodes to measure what the logged controller earned"
    if excitation and all(action.is_deterministic for action in excitation):
        return "there is too little variation in the logged actions: the state fixes them, so their effect is unknown"
    names = [action.name for action in excitation if not (action.is_deterministic or action.has_visible_effect)]
    if names:
        return (
            f"{', '.join(names)} moved with no visible effect on any observation, "
            "so the logged controller may have been cancelling an input that is not logged"
        )
    return None
