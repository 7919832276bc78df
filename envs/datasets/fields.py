"""The fields of a log, and the column names that denote them by default."""

import json
import re
from collections.abc import Iterable
from enum import StrEnum
from itertools import pairwise
from typing import NamedTuple


class Field(StrEnum):
    OBS = "obs"
    ACTION = "action"
    REWARD = "reward"
    NEXT_OBS = "next_obs"
    TERMINAL = "terminal"
    TIMEOUT = "timeout"
    DONE = "done"  # Terminal or timeout.
    EPISODE_END = "episode_end"
    EPISODE_START = "episode_start"
    EPISODE = "episode"
    STREAM = "stream"  # One of several envs, machines or files that were logged side by side.
    STEP = "step"
    TIME = "time"


VECTOR_FIELDS = (Field.OBS, Field.ACTION, Field.NEXT_OBS)
END_FLAG_FIELDS = (Field.TERMINAL, Field.TIMEOUT, Field.DONE)
FLAG_FIELDS = (*END_FLAG_FIELDS, Field.EPISODE_END, Field.EPISODE_START)
ID_FIELDS = (Field.EPISODE, Field.STREAM)
CLOCK_FIELDS = (Field.STEP, Field.TIME)
INDEX_FIELDS = (*ID_FIELDS, *CLOCK_FIELDS)

# Each is both a default column name and a key of the TOML file. Messages use the first.
SPELLINGS = {
    Field.OBS: ("observations", "observation", "obs", "states", "state"),
    Field.ACTION: ("actions", "action", "acts", "act"),
    Field.REWARD: ("rewards", "reward", "rews", "rew"),
    Field.NEXT_OBS: ("next_observations", "next_observation", "next_obs", "obs_next", "next_states", "next_state"),
    Field.TERMINAL: ("terminated", "terminals", "terminal", "terminations", "termination"),
    Field.TIMEOUT: ("truncated", "timeouts", "timeout", "truncations", "truncation"),
    Field.DONE: ("done", "dones"),
    Field.EPISODE_END: ("episode_ends", "episode_terminals"),
    Field.EPISODE_START: ("episode_starts",),
    Field.EPISODE: ("episode", "episode_id", "episode_ids", "episode_index", "trajectory_id", "traj_id"),
    Field.STREAM: ("env_index", "env_id"),
    Field.STEP: ("step", "steps", "step_index", "timestep", "timesteps", "frame_index"),
    Field.TIME: ("time", "timestamp", "timestamps", "datetime", "t"),
}
# Patterns of the column names that apply where a file has none of the above.
FALLBACK_PATTERNS = {
    Field.NEXT_OBS: "new_obs",
    Field.TERMINAL: "(?:is_?)?(?:terminal|terminated)s?(?:_?flags?)?",
    Field.TIMEOUT: "(?:is_?)?(?:truncated|time_?out)s?(?:_?flags?)?",
    Field.DONE: "(?:is_?)?dones?(?:_?flags?)?",
    Field.EPISODE_END: "is_last",
    Field.EPISODE_START: "is_first",
    Field.EPISODE: "eps_id",
}

NEXT_AFFIX = re.compile(r"^(next|new)_?|_?(next|new|prime|tp1)(?=_|$)|(?<=[a-z])_?2$")
MASK_HINT = re.compile(r"(is_)?(masks?|discounts?|continues?|not_?dones?|non_?terminals?)")
BOUNDARY_HINT = re.compile(
    r"(^|_)(dones?|terminals?|terminat\w+|term|truncat\w+|trunc|time_?outs?|resets?)(_|$)"
    rf"|^((is_)?(first|last|valid|absorbing|step_type)|{MASK_HINT.pattern})$"
    r"|^(ep|episode|traj|trajectory|rollout|run|trial|path|batch|machine|device|asset)s?"
    r"_?(ids?|idx|index|no|num|number|name|starts?|ends?|len\w*)?$"
)
CLOCK_HINT = re.compile(r"(^|_)(time(?!_?out|_?limit)|timestamp|date|step|tick|frame)(_|$)")
MAX_LISTED_NAMES = 12


class SpellingMatch(NamedTuple):
    number: int  # Of a numbered column such as `obs_3`, or -1.
    spelling: str
    name: str


def normalize_name(name: str) -> str:
    """'Next Obs[0]' and 'next_obs_0' are the same name."""
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_")


def get_natural_sort_key(name: str) -> list[str | int]:
    """Sorts 'run-9' before 'run-10'."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def format_names(names: Iterable[str], max_count: int = MAX_LISTED_NAMES) -> str:
    names = list(names)
    listed = ", ".join(names[:max_count])
    return f"{listed} and {len(names) - max_count} more" if len(names) > max_count else listed


def quote_toml(text: str) -> str:
    """The text as a TOML string, for advice that a user can paste."""
    return json.dumps(text, ensure_ascii=False)


def match_spellings(field: Field, pattern: str, normalized_names: dict[str, str]) -> list[SpellingMatch]:
    suffix = r"_?(\d*)" if field in VECTOR_FIELDS else "()"
    regex = re.compile(f"({pattern}){suffix}")
    matches = []
    for name, normalized in normalized_names.items():
        if match := regex.fullmatch(normalized):
            matches.append(SpellingMatch(int(match[2] or -1), match[1], name))
    return matches


def find_default_columns(field: Field, normalized_names: dict[str, str]) -> list[str]:
    """The one column whose name denotes `field`, or its numbered columns in order."""
    matches = match_spellings(field, "|".join(SPELLINGS[field]), normalized_names)
    if matches and field in INDEX_FIELDS:
        preferred = min((match.spelling for match in matches), key=SPELLINGS[field].index)
        matches = [match for match in matches if match.spelling == preferred]
    if not matches and field in FALLBACK_PATTERNS:
        matches = match_spellings(field, FALLBACK_PATTERNS[field], normalized_names)
    # Loggers often keep a simulator's `state` beside the observations.
    matches = [match for match in matches if "state" not in match.spelling] or matches
    matches = [match for match in matches if match.number < 0] or matches
    matches.sort(key=lambda match: match.number)
    for first, second in pairwise(matches):
        if first.spelling != second.spelling or first.number == second.number:
            raise ValueError(f"both '{first.name}' and '{second.name}' are present; keep one")
        if second.number != first.number + 1:
            raise ValueError(f"a column is missing between '{first.name}' and '{second.name}'")
    return [match.name for match in matches]


def has_boundary_hint(name: str) -> bool:
    """Whether a column's name, such as `run_id` or `infos/wasReset`, suggests that it marks episodes."""
    leaf = name.rpartition("/")[2]
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", leaf)
    return any(BOUNDARY_HINT.search(normalize_name(text)) for text in (name, words))


def has_mask_hint(name: str) -> bool:
    """Whether a column's name suggests a flag that is 0 on terminal rows and 1 elsewhere."""
    return bool(MASK_HINT.fullmatch(normalize_name(name.rpartition("/")[2])))
