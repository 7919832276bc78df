"""Moves end flags by their row offset, and refuses flags that are inverted or a row away from the episode ends."""

import numpy as np

from envs.datasets.fields import CLOCK_FIELDS, END_FLAG_FIELDS, ID_FIELDS, Field, has_mask_hint, quote_toml
from envs.datasets.jumps import is_jump
from envs.datasets.logs import Columns, Log

MIN_INVERTED_SHARE = 0.75  # Of the rows. A flag that is set more often, inside running episodes, is inverted.
MIN_OFFSET_SHARE = 0.75  # Of the flags, which must lie one row from a boundary, while most lie on none.
MIN_INFERRED_COUNT = 3  # Flags that are needed where boundaries are inferred from jumps.


def shift_end_flags(columns: Columns, offset: int) -> Columns:
    """Move each flag up by `offset` rows, within its stream."""
    stream_ends = columns.find_changes(Field.STREAM)
    has_source = ~(stream_ends if offset > 0 else np.roll(stream_ends, 1))

    def shift(flags: np.ndarray | None) -> np.ndarray | None:
        return None if flags is None else np.roll(flags, -offset) & has_source

    return columns._replace(terminal=shift(columns.terminal), timeout=shift(columns.timeout), done=shift(columns.done))


def find_breaks(columns: Columns) -> np.ndarray:
    """True where the logged next observation is not the next row's observation."""
    assert columns.next_obs is not None
    differs = (columns.next_obs[:-1] != columns.obs[1:]).any(axis=1)
    return np.append(differs & columns.is_usable[:-1] & columns.is_observed[1:], True)


def find_known_boundaries(columns: Columns) -> np.ndarray | None:
    """The last rows of episodes by evidence other than the flags, if the log has any."""
    boundaries = columns.find_changes(*ID_FIELDS)
    if columns.next_obs is not None:
        return boundaries | find_breaks(columns)
    if columns.episode is not None:
        return boundaries
    if columns.step is not None:
        return boundaries | (np.diff(columns.step, append=0) < 0)
    return None


def check_not_inverted(columns: Columns, log: Log) -> None:
    for field in END_FLAG_FIELDS:
        flags = columns.get_column(field)
        if flags is None or not MIN_INVERTED_SHARE < flags.mean() < 1:
            continue
        (name,) = log.raw.selection.names[field]
        if name in log.raw.selection.formulas:
            continue
        boundaries = find_known_boundaries(columns)
        is_clear_at_ends = boundaries is not None and boundaries[flags].mean() < 0.5 < boundaries[~flags].mean()
        if has_mask_hint(name) or is_clear_at_ends:
            raise ValueError(
                f"'{name}' is set in {flags.mean():.0%} of the rows, so it may be 0 where episodes end. "
                f"In a TOML file, give {quote_toml(f'not `{name}`')} in its place, "
                f"or {quote_toml(f'`{name}` == 1')} if it is right"
            )


def compute_boundary_shares(columns: Columns, flagged_rows: np.ndarray) -> tuple[float, ...]:
    """The share of the flags that have an episode boundary just before their row, just after it, and a row later."""
    boundaries = find_known_boundaries(columns)
    rows_by_offset = [(flagged_rows + offset) % columns.row_count for offset in (-1, 0, 1)]
    if boundaries is not None:
        return tuple(boundaries[rows].mean() for rows in rows_by_offset)
    if len(flagged_rows) < MIN_INFERRED_COUNT:
        return 0, 1, 0
    return tuple(is_jump(columns, rows).mean() for rows in rows_by_offset)


def check_flag_timing(columns: Columns, log: Log, has_autoreset_rows: bool) -> None:
    flagged_rows = np.flatnonzero(columns.combine_flags(*END_FLAG_FIELDS)[:-1])
    if not len(flagged_rows):
        return
    late_share, on_time_share, early_share = compute_boundary_shares(columns, flagged_rows)
    if on_time_share >= 0.5:
        return
    label = " or ".join(log.format_label(field) for field in END_FLAG_FIELDS if columns.combine_flags(field).any())
    if late_share >= MIN_OFFSET_SHARE:
        may_be_reversed = columns.episode is not None and not columns.has_any(*CLOCK_FIELDS)
        raise ValueError(
            f"{label} is set in the first rows of episodes, such as {log.format_location(columns, flagged_rows[-1])}. "
            + ("If the newest row comes first, add a step or time column. " if may_be_reversed else "")
            + "If the flag comes a row late, set row_offsets = { terminated = 1 } in a TOML file"
        )
    if early_share >= MIN_OFFSET_SHARE and not has_autoreset_rows:
        raise ValueError(
            f"{label} is set one row before episodes end, as in {log.format_location(columns, flagged_rows[0])}. "
            "In a TOML file, set row_offsets = { terminated = -1 }, and also filler_rows = true if each episode's "
            "last row only holds its final observation"
        )
