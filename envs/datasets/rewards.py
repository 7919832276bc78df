"""Checks that rewards can be learnt from, and turns a reward formula into a function of observations and actions."""

from dataclasses import dataclass

import numpy as np

from envs.datasets.alignment import get_reward_formula
from envs.datasets.fields import SPELLINGS, Field, format_names, quote_toml
from envs.datasets.formulas import Formula, Variable, substitute_formulas
from envs.datasets.logs import Log, RawLog
from envs.datasets.scaled_data import Array
from envs.datasets.transitions import Transitions

ORDINARY_QUANTILE = 0.01  # Running steps' rewards, without this share at each end, are the ordinary ones.
MIN_DISTINCT_SHARE = 0.9  # Of the ends. If so many pay an extraordinary reward, `done` marks events, not logging.


@dataclass(frozen=True, eq=False)
class FormulaReward:
    """The reward of batched raw observations, actions and next observations, as NumPy or JAX arrays."""

    formula: Formula
    obs_indices: dict[Variable, int]
    action_indices: dict[Variable, int]

    def __call__(self, obs: Array, action: Array, next_obs: Array) -> Array:
        values = {variable: action[..., index] for variable, index in self.action_indices.items()}
        for variable, index in self.obs_indices.items():
            values[variable] = (next_obs if variable.is_next else obs)[..., index]
        jax_arrays = [array for array in (obs, action, next_obs) if not isinstance(array, np.ndarray)]
        xp = jax_arrays[0].__array_namespace__() if jax_arrays else np
        return xp.broadcast_to(self.formula.evaluate(values, xp), obs.shape[:-1])


def find_feature_indices(raw: RawLog, field: Field, variables: tuple[Variable, ...]) -> dict[Variable, int]:
    """The index, in the field's vector, of each variable that is one of its features."""
    starts = {}
    feature_count = 0
    for name in raw.selection.names[field]:
        starts[name] = feature_count
        feature_count += 1 if name in raw.selection.formulas else raw.values[Variable(name)].shape[1]
    features = [variable for variable in variables if variable.text is None and variable.column in starts]
    return {variable: starts[variable.column] + (variable.feature or 0) for variable in features}


def create_reward_function(log: Log) -> FormulaReward | None:
    """None unless the reward is a formula that reads only observations, next observations and actions."""
    formula = get_reward_formula(log)
    if formula is None:
        return None
    selection = log.raw.selection
    feature_names = selection.names[Field.OBS] + selection.names[Field.ACTION]
    derived_features = [selection.formulas[name] for name in feature_names if name in selection.formulas]
    formula = substitute_formulas(formula, derived_features)
    current_variables = tuple(variable for variable in formula.variables if not variable.is_next)
    obs_indices = find_feature_indices(log.raw, Field.OBS, formula.variables)
    action_indices = find_feature_indices(log.raw, Field.ACTION, current_variables)
    if set(formula.variables) - obs_indices.keys() - action_indices.keys():
        return None
    return FormulaReward(formula, obs_indices, action_indices)


def check_has_reward(raw: RawLog) -> None:
    if Field.REWARD not in raw.selection.names:
        raise ValueError(
            f"found none of the keys {', '.join(SPELLINGS[Field.REWARD])}; the file has "
            f"{format_names(raw.selection.list_columns() + raw.selection.unread)}. In a TOML file, set `reward` to a "
            'column, or to a formula such as "-abs(next(level) - setpoint)"'
        )


def check_rewards_not_all_zero(reward: np.ndarray) -> None:
    if not reward.any():
        raise ValueError(
            "every reward is 0, so no policy is better than another; log the rewards, or set `reward` to a formula "
            "in a TOML file"
        )


def check_done_is_unambiguous(transitions: Transitions, log: Log) -> None:
    """Where every step costs, a terminal is worth more than any future, so a false one teaches a policy to seek it."""
    names = log.raw.selection.names
    if Field.DONE not in names or names.keys() & {Field.TERMINAL, Field.TIMEOUT}:
        return
    final_rewards = transitions.reward[transitions.terminal]
    running_rewards = transitions.reward[~transitions.terminal]
    if not len(final_rewards) or not len(running_rewards):
        return
    low, high = np.quantile(running_rewards, [ORDINARY_QUANTILE, 1 - ORDINARY_QUANTILE])
    is_extraordinary = (final_rewards < low) | (final_rewards > high)
    if low < 0 and high <= 0 and is_extraordinary.mean() < MIN_DISTINCT_SHARE:
        name = names[Field.DONE][0]
        raise ValueError(
            f"'{name}' ends {len(final_rewards):,} episodes, and all rewards are costs, so a policy would learn to "
            f"seek those ends. In a TOML file, set truncated = {quote_toml(name)} if it marks where logging stopped, "
            f"or terminated = {quote_toml(name)} if nothing is paid after it"
        )
