"""Decides which rows hold each transition's observation, action, reward and next observation, and gathers them."""

from typing import NamedTuple

import numpy as np

from envs.datasets import assembly
from envs.datasets.fields import Field, normalize_name
from envs.datasets.formulas import Formula, Variable
from envs.datasets.logs import Columns, Log
from envs.datasets.segmentation import Segments
from envs.datasets.settings import Settings
from envs.datasets.transitions import Transitions

MAX_CHANCE = 1e-3  # That every terminal row has a placeholder action by coincidence.
MIN_KEPT_SHARE = 0.25  # Of the transitions. If missing values take more, what is left is unlikely to represent the log.
FILLER_QUESTION = (
    "In a TOML file, set filler_rows = true if the last row of each episode only holds its final observation, "
    "or filler_rows = false if its action ended the episode"
)


class TransitionRows(NamedTuple):
    """For each transition, indices into the sorted columns."""

    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    successor: np.ndarray  # The row itself where it has none.
    terminal: np.ndarray  # Boolean.

    def select(self, mask: np.ndarray) -> "TransitionRows":
        return self if mask.all() else TransitionRows._make(column[mask] for column in self)


class AlignedLog(NamedTuple):
    transitions: Transitions
    episode_ends: np.ndarray
    notes: list[str]


def get_offsets(settings: Settings) -> tuple[int, int]:
    """How many rows below its observation a transition's action and its reward are."""
    offsets = settings.row_offsets
    obs_offset = offsets.obs or 0
    return (offsets.action or 0) - obs_offset, (offsets.reward or 0) - obs_offset


def get_reward_formula(log: Log) -> Formula | None:
    selection = log.raw.selection
    return selection.formulas.get(selection.names.get(Field.REWARD, [""])[0])


def is_confined_to(is_placeholder: np.ndarray, rows: np.ndarray) -> bool:
    """Whether all of `rows` hold a placeholder, which is too rare elsewhere for that to be a coincidence."""
    if not len(rows) or not is_placeholder[rows].all():
        return False
    share_elsewhere = (is_placeholder.sum() - len(rows) + 0.5) / (len(is_placeholder) - len(rows) + 0.5)
    return share_elsewhere ** len(rows) < MAX_CHANCE


def detect_filler_rows(segments: Segments, log: Log, settings: Settings) -> bool:
    """Whether terminal flags are on rows that only hold a final observation, and so belong to the row above."""
    columns = segments.columns
    terminal_rows = np.flatnonzero(segments.terminal & columns.is_observed)
    if settings.filler_rows is not None:
        return settings.filler_rows
    if settings.row_offsets.obs == -1:
        return True
    if columns.next_obs is not None or not len(terminal_rows):
        return False

    has_reward_column = Field.REWARD in log.raw.selection.names and get_reward_formula(log) is None
    is_rewarded = has_reward_column and np.nan_to_num(columns.reward[terminal_rows]).any()
    has_blank_actions = np.isnan(columns.action[terminal_rows]).all()
    has_zero_actions = is_confined_to(np.count_nonzero(columns.action, axis=1) == 0, terminal_rows)
    if has_blank_actions and is_rewarded and settings.row_offsets.reward is None:
        raise ValueError(
            f"terminal rows, such as {log.format_location(columns, terminal_rows[0])}, have a reward but no action. "
            "In a TOML file, set row_offsets = { reward = 1 } if each reward is for the action in the row above it, "
            "or { reward = 0 } to leave these rewards out"
        )
    if has_blank_actions or has_zero_actions and has_reward_column and not is_rewarded:
        return True

    repeats_action = (columns.action == np.roll(columns.action, 1, axis=0)).all(axis=1)
    has_rlds_flag = any(
        normalize_name(name) == "is_last" for name in log.raw.selection.names.get(Field.EPISODE_END, [])
    )
    if (
        has_zero_actions
        or has_rlds_flag
        or is_confined_to(repeats_action, terminal_rows)
        or max(get_offsets(settings)) > 0
    ):
        location = log.format_location(columns, terminal_rows[0])
        raise ValueError(f"terminal rows, such as {location}, may not be steps. {FILLER_QUESTION}")
    return False


def check_terminal_values_logged(columns: Columns, rows: TransitionRows, log: Log) -> None:
    """A late value of a terminal step is in the next episode's first row, unless a placeholder has replaced it."""
    sources = {Field.ACTION: (columns.action, rows.action), Field.REWARD: (columns.reward, rows.reward)}
    for field, (values, source_rows) in sources.items():
        late_rows = source_rows[rows.terminal & (source_rows > rows.successor)]
        if len(late_rows) and not np.nan_to_num(values[late_rows]).any():
            raise ValueError(
                f"{log.format_label(field)} comes a row late and is 0 or blank in each episode's first row, "
                "so its value at terminal steps was never logged; add a row with it after each terminal"
            )


def locate_transitions(segments: Segments, settings: Settings, has_filler_rows: bool) -> TransitionRows:
    """Every transition that the rows could form, whether or not its values are missing."""
    columns = segments.columns
    has_successor = ~segments.ends
    if has_filler_rows:
        terminal = has_successor & np.roll(segments.terminal, -1)
        is_start = has_successor
    else:
        terminal = segments.terminal
        is_start = has_successor | terminal | (columns.next_obs is not None)
    rows = np.flatnonzero(is_start & ~segments.is_autoreset)

    is_located = np.ones(len(rows), bool)
    source_rows = []
    for offset in get_offsets(settings):
        sources = np.clip(rows + offset, 0, columns.row_count - 1)
        source_rows.append(sources)
        if offset:
            segment_ids = np.cumsum(segments.ends) - segments.ends
            is_found = segment_ids[sources] == segment_ids[rows]
            if offset > 0:  # A late value of a terminal step spills into the next episode.
                stream_ids = np.zeros(columns.row_count) if columns.stream is None else columns.stream
                is_found |= terminal[rows] & (stream_ids[sources] == stream_ids[rows])
            is_located &= is_found & (sources == rows + offset)
    action_rows, reward_rows = source_rows
    return TransitionRows(rows, action_rows, reward_rows, rows + has_successor[rows], terminal[rows]).select(is_located)


def take_rows(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`values[rows]`, without a copy if that is all of them in order."""
    is_identity = len(rows) == len(values) and np.array_equal(rows, np.arange(len(rows)))
    return values if is_identity else values.take(rows, axis=0)


def gather_input(variable: Variable, columns: Columns, rows: TransitionRows, log: Log) -> np.ndarray:
    """One input of the reward formula, for each transition."""
    names = log.raw.selection.names
    if variable.is_next and columns.next_obs is not None:
        next_names = dict(zip(names[Field.OBS], names[Field.NEXT_OBS], strict=False))
        if len(names[Field.OBS]) != len(names[Field.NEXT_OBS]) or next_names.get(variable.column) is None:
            raise ValueError(
                f"this log has next observations, so next() reads only observations, not '{variable.column}'"
            )
        return assembly.get_variable(log.raw, variable._replace(column=next_names[variable.column]))[
            columns.row[rows.obs]
        ]
    source_rows = rows.action if variable.column in names[Field.ACTION] else rows.obs
    if variable.is_next:
        source_rows = np.minimum(source_rows + rows.successor - rows.obs, columns.row_count - 1)
    return assembly.get_variable(log.raw, variable)[columns.row[source_rows]]


def compute_rewards(columns: Columns, rows: TransitionRows, is_needed: np.ndarray, log: Log) -> np.ndarray:
    """The reward of each transition, or NaN if it is missing. A log with no reward gets zeros."""
    if Field.REWARD not in log.raw.selection.names:
        return np.zeros(len(rows.obs), np.float32)
    formula = get_reward_formula(log)
    if formula is None:
        return columns.reward[rows.reward]
    inputs = {variable: gather_input(variable, columns, rows, log) for variable in formula.variables}
    rewards = assembly.evaluate_formula(
        formula, inputs, is_needed, lambda index: log.format_location(columns, rows.obs[index])
    )
    return rewards.astype(np.float32)


def check_enough_left(kept_count: int, candidate_count: int, log: Log) -> None:
    """`candidate_count` is the number of transitions that there would be if no value were missing."""
    if log.missing_counts and (kept_count < MIN_KEPT_SHARE * candidate_count or not kept_count):
        name = max(log.missing_counts, key=log.missing_counts.__getitem__)
        raise ValueError(
            f"'{name}' is missing in {log.missing_counts[name]:,} of {log.passes_filter.sum():,} rows, which leaves "
            f"only {kept_count:,} transitions. In a TOML file, leave that column out, or keep just the rows that have "
            f"it with filter = \"`{name}` != ''\""
        )
    if not kept_count:
        raise ValueError("no transitions: no row has a next observation or is terminal")


def align_segments(segments: Segments, log: Log, settings: Settings) -> AlignedLog:
    columns = segments.columns
    has_filler_rows = detect_filler_rows(segments, log, settings)
    rows = locate_transitions(segments, settings, has_filler_rows)
    check_terminal_values_logged(columns, rows, log)

    passes_filter = log.passes_filter[columns.row]
    is_candidate = passes_filter[rows.obs]
    is_complete = columns.is_usable[rows.obs] & ~np.isnan(columns.action).any(axis=1)[rows.action]
    if columns.next_obs is None:
        is_candidate &= passes_filter[rows.successor]
        is_complete &= columns.is_observed[rows.successor]
    rewards = compute_rewards(columns, rows, is_complete, log)
    is_complete &= ~np.isnan(rewards)
    unindexed_count = log.raw.row_count - log.columns.row_count
    check_enough_left(is_complete.sum(), is_candidate.sum() + unindexed_count, log)
    rows = rows.select(is_complete)

    transitions = Transitions(
        obs=take_rows(columns.obs, rows.obs),
        action=take_rows(columns.action, rows.action),
        reward=rewards[is_complete],
        next_obs=columns.obs[rows.successor] if columns.next_obs is None else take_rows(columns.next_obs, rows.obs),
        terminal=rows.terminal,
    )
    is_followed = np.append(np.diff(rows.obs) == 1, False)
    episode_ends = rows.terminal | segments.ends[rows.obs] | ~is_followed
    notes = ["terminal flags moved up from filler rows"] if has_filler_rows and rows.terminal.any() else []
    return AlignedLog(transitions, episode_ends, notes)
