"""Finds the rows of a buffer that are not steps: padding, and a vector env's automatic resets."""

import numpy as np

from envs.datasets.fields import Field
from envs.datasets.jumps import MIN_CONTRAST, are_mostly_jumps, compute_moves
from envs.datasets.logs import Columns

MAX_CHANCE = 1e-3  # That the rows after all the episode ends pay 0 by coincidence.
MIN_MATCHED_SHARE = 0.5  # Of the final observations, which must recur as observations where rows are shuffled.
MIN_UNPAID_SHARE = 0.9  # Of the rows that pay 0, which those recurrences must make up to need no other evidence.


def find_padding(columns: Columns) -> np.ndarray:
    """The rows of zeros that end a buffer that was saved part full, or each env's share of it."""
    stream_ends = columns.find_changes(Field.STREAM)
    is_zero = columns.is_observed.copy()
    if columns.obs[stream_ends].any(axis=1).all():
        return np.zeros_like(is_zero)
    for column in columns.get_present(*(field for field in Field if field is not Field.STREAM)):
        is_zero &= ~column.reshape(columns.row_count, -1).any(axis=1)
    filled_counts = np.cumsum(~is_zero)
    total = filled_counts[-1]
    counts_at_stream_end = np.minimum.accumulate(np.where(stream_ends, filled_counts, total)[::-1])[::-1]
    return is_zero & (filled_counts == counts_at_stream_end) & (total > 0)


def find_scattered_resets(columns: Columns, is_flagged: np.ndarray) -> np.ndarray:
    """Autoreset rows among interleaved or shuffled ones, where the row after an end can be found only by value."""
    assert columns.next_obs is not None
    final_obs = columns.next_obs[is_flagged]
    final_values = {obs.tobytes() for obs in final_obs}
    candidates = np.flatnonzero(~is_flagged & np.isin(columns.obs[:, 0], final_obs[:, 0]))
    followers = candidates[[columns.obs[row].tobytes() in final_values for row in candidates]]
    no_rows = followers[:0]
    if not MIN_MATCHED_SHARE * len(final_obs) <= len(followers) <= len(final_obs):
        return no_rows
    moves = compute_moves(columns, np.arange(columns.row_count)).max(axis=1)
    usual_move = np.median(moves)
    follower_move = np.median(moves[followers])
    is_unpaid = columns.reward == 0
    explains_zero_rewards = len(followers) > MIN_UNPAID_SHARE * is_unpaid.sum()
    if is_unpaid[followers].all() and (explains_zero_rewards or follower_move > MIN_CONTRAST * usual_move):
        return followers
    if np.median(moves[is_flagged]) > MIN_CONTRAST * max(usual_move, follower_move):
        return np.flatnonzero(is_flagged)
    return no_rows


def has_next_step_resets(columns: Columns, is_flagged: np.ndarray, end_rows: np.ndarray) -> bool:
    is_blank = np.isnan(columns.reward) & np.isnan(columns.action[:, 0])
    is_unpaid = (columns.reward == 0) | is_blank
    if not is_unpaid[end_rows + 1].all() or is_flagged[end_rows + 1].any():
        return False
    if are_mostly_jumps(columns, end_rows + 1):
        return True
    unpaid_share = (is_unpaid.sum() - len(end_rows)) / (columns.row_count - len(end_rows))
    # An env whose first step always pays 0 shows it in the log's first row too, and jumps at the flagged row.
    is_unlikely = not is_unpaid[0] and unpaid_share ** len(end_rows) < MAX_CHANCE
    return is_unlikely and not are_mostly_jumps(columns, end_rows)


def find_autoreset_rows(columns: Columns, is_flagged: np.ndarray) -> np.ndarray:
    """The indices of the rows in which a vector env's reset stands in for the next observation.

    Next-step autoreset adds a row after each end, which pays 0 and leads from the final observation to the new start.
    Same-step autoreset puts the new start in the next observation of the ending row.
    """
    end_rows = np.flatnonzero(is_flagged & ~columns.find_changes(Field.STREAM))
    if not len(end_rows):
        return end_rows
    if columns.next_obs is not None and (columns.next_obs[end_rows] != columns.obs[end_rows + 1]).any():
        return find_scattered_resets(columns, is_flagged)
    if has_next_step_resets(columns, is_flagged, end_rows):
        return end_rows + 1
    if columns.next_obs is not None and are_mostly_jumps(columns, end_rows):
        return np.flatnonzero(is_flagged)
    return end_rows[:0]
