"""Refuses a log in which a column that is not read says something about episodes that the others do not."""

import numpy as np

from envs.datasets.fields import FLAG_FIELDS, Field, has_boundary_hint, has_mask_hint, quote_toml
from envs.datasets.logs import Columns, Log
from envs.datasets.ordering import compute_roughness
from envs.datasets.settings import Settings

LABEL_SAMPLE_SIZE = 997  # A prime, so that the sample seldom falls in step with a periodic column.
MAX_LABEL_COUNT = 64  # A column with more distinct values in that sample is a measurement, not a label.
MIN_ALTERNATION_SHARE = 0.3  # Of the steps, at which the label of interleaved machines changes. Statuses change less.
MAX_ROUGHNESS_RATIO = 0.5  # Rows must be this much closer to the next with the same label than to the next row.
ALTERNATION_SAMPLE_SIZE = 20_000
MIN_FLAG_COUNT = 2
IGNORE_ADVICE = "If it says nothing about episodes, list it under `ignore`"


def is_boundary_candidate(name: str, sample: np.ndarray) -> bool:
    """Whether a reader should keep an unread column for these checks. `sample` is a sample of its rows."""
    return has_boundary_hint(name) or len(np.unique(sample)) <= MAX_LABEL_COUNT


def is_binary(ranks: np.ndarray) -> bool:
    return bool(np.ptp(ranks) > 0 and np.all((ranks == ranks.min()) | (ranks == ranks.max())))


def format_mask_advice(name: str) -> str:
    return f"terminated = {quote_toml(f'not `{name}`')} if it is 0 on terminal rows"


def format_advice(name: str, ranks: np.ndarray, log: Log) -> str:
    """The settings that could read the column, given its values."""
    quoted = quote_toml(name)
    is_flag = is_binary(ranks) and (has_mask_hint(name) or np.mean(ranks == ranks.max()) < MIN_ALTERNATION_SHARE)
    if is_flag and np.mean(ranks == ranks.max()) > 0.5:
        advice = format_mask_advice(name)
        for terminal_name in log.raw.selection.names.get(Field.TERMINAL, []):
            advice += f", with truncated = {quote_toml(terminal_name)} if that then marks where episodes were cut off"
        return advice
    if is_flag:
        return f"terminated = {quoted} if it marks true ends, or truncated = {quoted} if it marks where logging stopped"
    return f"episode = {quoted} if it names episodes, or env_index = {quoted} if it names machines"


def agrees_with_flags(ranks: np.ndarray, known_flags: list[np.ndarray]) -> bool:
    """Whether the column changes from its first value exactly where one of the flags does."""
    differs = (ranks != ranks[0])[:-1]
    return any(np.array_equal(differs, (flag != flag[0])[:-1]) for flag in known_flags)


def is_set_only_at_ends(ranks: np.ndarray, episode_ends: np.ndarray) -> bool:
    """Whether it is a flag, under any name, that is set on the last rows of some episodes and nowhere else."""
    running_values = ranks[~episode_ends]
    if not len(running_values) or np.ptp(running_values) > 0:
        return False
    return np.sum(ranks != running_values[0]) >= MIN_FLAG_COUNT


def labels_interleaved_streams(ranks: np.ndarray, columns: Columns, is_cut: np.ndarray) -> bool:
    """Whether the label keeps changing, and rows with one label continue each other far better than neighbours do."""
    ranks = ranks[:ALTERNATION_SAMPLE_SIZE]
    rows = np.flatnonzero(~is_cut[: len(ranks) - 1])
    changing_rows = rows[ranks[rows] != ranks[rows + 1]]
    if len(changing_rows) <= MIN_ALTERNATION_SHARE * len(rows):
        return False
    order = np.argsort(ranks, kind="stable")
    next_with_label = np.full(len(ranks), -1)
    next_with_label[order[:-1]] = np.where(np.diff(ranks[order]) == 0, order[1:], -1)
    rows = changing_rows[next_with_label[changing_rows] >= 0]
    if len(rows) <= len(changing_rows) / 2:
        return False
    label_roughness = compute_roughness(columns.obs, rows, next_with_label[rows])
    return label_roughness < MAX_ROUGHNESS_RATIO * compute_roughness(columns.obs, rows, rows + 1)


def check_unread_columns(
    columns: Columns, log: Log, terminal: np.ndarray, episode_ends: np.ndarray, is_cut: np.ndarray
) -> None:
    """`is_cut` marks the episode ends and the other rows whose successor is not used."""
    has_terminal_flags = columns.has_any(Field.TERMINAL, Field.DONE)
    known_flags = [terminal, np.roll(episode_ends, 1), *columns.get_present(*FLAG_FIELDS)]
    if has_terminal_flags:
        known_flags.append(episode_ends)
    for name, ranks_in_file_order in log.raw.boundary_candidates.items():
        ranks = ranks_in_file_order[columns.row]
        if has_boundary_hint(name):
            changes_within_episodes = np.any((np.diff(ranks) != 0) & ~is_cut[:-1])
            is_suspect = changes_within_episodes or episode_ends.all() and is_binary(ranks)
        else:
            is_suspect = not has_terminal_flags and is_binary(ranks) and is_set_only_at_ends(ranks, episode_ends)
        if is_suspect and not agrees_with_flags(ranks, known_flags):
            raise ValueError(
                f"'{name}' may say where or how episodes end. "
                f"In a TOML file, set {format_advice(name, ranks, log)}. {IGNORE_ADVICE}"
            )
        if columns.next_obs is None and labels_interleaved_streams(ranks, columns, is_cut):
            raise ValueError(
                f"'{name}' may name several machines whose rows take turns. "
                f"If so, set env_index = {quote_toml(name)} in a TOML file. {IGNORE_ADVICE}"
            )


def check_ignored_masks(log: Log, settings: Settings) -> None:
    """Where the settings call the only end flag a timeout, an ignored mask is the last record of the terminals."""
    selection = log.raw.selection
    if Field.TIMEOUT not in settings.columns or selection.names.keys() & {Field.TERMINAL, Field.DONE}:
        return
    for name in filter(has_mask_hint, selection.ignored):
        raise ValueError(
            f"'{name}' is ignored, and no other column marks terminals. "
            f"Set {format_mask_advice(name)}, or terminated = false if no episode truly ends"
        )
