"""Checks that logged actions are continuous and in the units of their bounds."""

import numpy as np

from envs.datasets.fields import Field
from envs.datasets.formulas import Variable
from envs.datasets.logs import Log
from envs.datasets.scaling import Bounds
from envs.datasets.settings import Settings
from envs.datasets.transitions import sample_rows

MIN_DISCRETE_ROW_COUNT = 20  # In fewer rows, a continuous action may well take only two values.
DISCRETE_SAMPLE_SIZE = 1000
UNIT_TOLERANCE = 0.02  # Actions fill [-1, 1] if they come this close to both ends.
MIN_FILLED_ROW_COUNT = 256  # With fewer rows, filling the interval is weak evidence.
MIN_SATURATED_SHARE = 0.02  # Of the actions, at exactly -1 or 1, which shows that they were clipped there.
MIN_OUTSIDE_SHARE = 0.05  # Of the actions, outside their bounds.


def parse_action_bounds(settings: Settings, action_size: int) -> Bounds | None:
    if settings.action_low is None or settings.action_high is None:
        return None
    if not {len(settings.action_low), len(settings.action_high)} <= {1, action_size}:
        raise ValueError(f"action_low and action_high need one number, or one for each of the {action_size} actions")
    low = np.full(action_size, settings.action_low, np.float32)
    high = np.full(action_size, settings.action_high, np.float32)
    if (low >= high).any():
        raise ValueError("action_low must be below action_high")
    return low, high


def takes_two_values(values: np.ndarray) -> np.ndarray:
    """For each column, whether it holds at most two distinct values."""
    return np.all((values == values.min(axis=0)) | (values == values.max(axis=0)), axis=0)


def check_not_binary(action: np.ndarray, log: Log) -> None:
    """A policy's output lies between the bounds, where a switch has no positions and the logs show nothing."""
    if len(action) < MIN_DISCRETE_ROW_COUNT:
        return
    names = log.raw.selection.names[Field.ACTION]
    for index in np.flatnonzero(takes_two_values(sample_rows(action, DISCRETE_SAMPLE_SIZE))):
        values = action[:, index]
        if takes_two_values(values) and values.min() < values.max():
            is_named = len(names) == action.shape[1]
            label = f"'{names[index]}'" if is_named else f"feature {index} of {log.format_label(Field.ACTION)}"
            raise ValueError(
                f"{label} holds discrete actions: it is only ever {values.min():g} or {values.max():g}. Only "
                "continuous actions are supported; if there are others, list this one among the observations"
            )


def is_whole_numbered(name: str, log: Log) -> bool:
    """Whether a column is stored as integers. Missing values have made floats of such a column."""
    values = log.raw.values.get(Variable(name))
    if values is None or values.dtype.kind != "f":
        return values is not None
    return bool(np.isnan(values).any() and not np.nansum(values % 1))


def check_not_whole_numbers(log: Log) -> None:
    if all(is_whole_numbered(name, log) for name in log.raw.selection.names[Field.ACTION]):
        raise ValueError(
            f"{log.format_label(Field.ACTION)} holds discrete actions, or set-points in whole numbers. Only continuous "
            "actions are supported; for set-points, give action_low and action_high in a TOML file, or pass --env"
        )


def looks_normalized(action: np.ndarray, bounds: Bounds) -> bool:
    """Whether the actions seem to be stored in [-1, 1], although their bounds are others."""
    low, high = bounds
    is_rescalable = np.isfinite(low) & np.isfinite(high) & ((low != -1) | (high != 1))
    if not is_rescalable.any() or action.min() < -1 or action.max() > 1:
        return False
    action = action[:, is_rescalable]
    low = low[is_rescalable]
    high = high[is_rescalable]
    is_outside = (action < low - UNIT_TOLERANCE) | (action > high + UNIT_TOLERANCE)
    if is_outside.mean() > MIN_OUTSIDE_SHARE:
        return True
    if min(-action.min(), action.max()) < 1 - UNIT_TOLERANCE:
        return False
    return len(action) >= MIN_FILLED_ROW_COUNT or np.mean(np.abs(action) == 1) > MIN_SATURATED_SHARE


def resolve_actions(action: np.ndarray, bounds: Bounds | None, log: Log, settings: Settings) -> np.ndarray:
    """The checked actions, in the units of `bounds`, which come from the settings or the env."""
    check_not_binary(action, log)
    if bounds is None and not settings.normalized_actions:
        check_not_whole_numbers(log)
        return action
    if bounds is None or settings.normalized_actions and not np.isfinite(bounds).all():
        raise ValueError("normalized_actions needs finite bounds; set action_low and action_high, or env")
    low, high = bounds
    if len(low) != action.shape[1]:  # `create_dataset` reports an env that does not fit.
        return action
    if settings.normalized_actions:
        return (low + (action + 1) / 2 * (high - low)).astype(np.float32)
    if settings.normalized_actions is None and looks_normalized(action, bounds):
        raise ValueError(
            f"{log.format_label(Field.ACTION)} lies in [-1, 1], but its bounds are {low.min():g} to {high.max():g}. "
            "In a TOML file, set normalized_actions = true if -1 and 1 stand for the bounds, "
            "or false if it is in their units"
        )
    return action
