"""Tells terminals from timeouts in a log that has no column for timeouts."""

import numpy as np

from envs.datasets.fields import Field
from envs.datasets.logs import Columns, Log

SWAPPED_FLAGS_ADVICE = (
    'if `terminal` marks the time limit and `done` any end, say truncated = "terminal" in a TOML file'
)
COMPARED_SHARE = 0.1  # Of the longest length: the lengths just below it give the rate at which episodes end anyway.
MAX_CHANCE = 0.01  # That so many episodes end at the longest length at that rate.


def detect_time_limit(step_numbers: np.ndarray, terminal: np.ndarray) -> int | None:
    """The longest episode's length, if terminals pile up there as they do at a time limit."""
    lengths = step_numbers[terminal]
    longest = int(step_numbers.max())
    count_at_longest = int(np.sum(lengths == longest))
    if count_at_longest < 2 or longest < 2:
        return None
    if count_at_longest == len(lengths):
        return longest
    from scipy.special import gammainc

    window = int(COMPARED_SHARE * longest) + 1
    count_below = np.sum(lengths >= longest - window) - count_at_longest
    rate = (count_below + 0.5) / window  # The Jeffreys prior of a Poisson rate.
    chance = gammainc(count_at_longest - 1, rate)  # Of that many ends, besides the one that defines the longest.
    return longest if chance < MAX_CHANCE else None


def check_flags_not_swapped(log: Log, terminal: np.ndarray, step_numbers: np.ndarray) -> None:
    """Beside `done`, most libraries' `terminal` is the true end, but SCOPE-RL's is the time limit."""
    spacings = np.diff(np.flatnonzero(terminal), prepend=-1)
    is_periodic = len(spacings) > 1 and spacings.min() == spacings.max() > 1
    is_only_at_longest = terminal.any() and step_numbers[terminal].min() == step_numbers.max() > 1
    if is_periodic or is_only_at_longest:
        raise ValueError(
            f"{log.format_label(Field.TERMINAL)} comes as regularly as a time limit, and "
            f"{log.format_label(Field.DONE)} does not; {SWAPPED_FLAGS_ADVICE}, and otherwise truncated = false"
        )


def distinguishes_timeouts(
    columns: Columns, terminal: np.ndarray, episode_ends: np.ndarray, step_numbers: np.ndarray
) -> bool:
    """Whether some ends are not called terminal, which shows that the log does tell the two apart."""
    if columns.terminal is None:
        return False
    unflagged_lengths = step_numbers[:-1][(episode_ends & ~terminal)[:-1]]
    if columns.episode is not None:
        return bool(np.any(unflagged_lengths == step_numbers.max()))
    return len(unflagged_lengths) > 0 and columns.next_obs is None


def resolve_timeouts(
    columns: Columns,
    log: Log,
    terminal: np.ndarray,
    episode_ends: np.ndarray,
    step_numbers: np.ndarray,
    time_limit: int | None,
) -> tuple[np.ndarray, np.ndarray]:
    """The true terminals and the episode ends, where timeouts were left out or were called terminal."""
    if columns.terminal is not None and columns.done is not None and np.any(columns.done & ~terminal):
        check_flags_not_swapped(log, terminal, step_numbers)
    if distinguishes_timeouts(columns, terminal, episode_ends, step_numbers):
        return terminal, episode_ends
    if time_limit and columns.episode is not None:
        return terminal & ~(episode_ends & (step_numbers == time_limit)), episode_ends
    if time_limit:
        is_at_limit = step_numbers % time_limit == 0
        return terminal & ~(episode_ends & is_at_limit), episode_ends | is_at_limit
    detected_limit = detect_time_limit(step_numbers, terminal)
    if detected_limit is None:
        return terminal, episode_ends
    is_at_limit = step_numbers == detected_limit
    if columns.terminal is not None:
        raise ValueError(
            f"{log.format_label(Field.TERMINAL)} is set at step {detected_limit}, the last, of "
            f"{np.sum(terminal & is_at_limit)} episodes, as by a time limit. If it is one, pass --env or set "
            "time_limit in a TOML file; if these are true ends, set truncated = false"
        )
    return terminal & ~is_at_limit, episode_ends
