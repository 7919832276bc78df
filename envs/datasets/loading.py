"""`load`: from a name, files, arrays or a table to a `Dataset`.

A reader returns the selected columns (`RawLog`). `assembly` makes fields of them (`Log`), `segmentation` cuts the rows
into episodes, and `alignment` gathers the transitions, which `timing`, `actions` and `rewards` then check.
"""

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from envs import simulators, toy_maze
from envs.datasets import actions, files, rewards
from envs.datasets.alignment import align_segments
from envs.datasets.assembly import assemble_log
from envs.datasets.dataset import IN_MEMORY, Dataset, apply_paper_scaling, attach_simulator, create_dataset
from envs.datasets.diagnostics import format_summary_line
from envs.datasets.fields import VECTOR_FIELDS, Field, format_names
from envs.datasets.logs import RawLog
from envs.datasets.readers import arrays, d4rl
from envs.datasets.segmentation import segment_log
from envs.datasets.settings import Settings, parse_settings, read_toml
from envs.datasets.timing import check_timing

MINARI_ID = re.compile(r"([-\w]+/)*[-\w]+-v\d+")
MINARI_FILES = ("data/metadata.json", "data/main_data.hdf5", "main_data.hdf5", "0/part-0.arrow", "0/part-0.parquet")
GENERAL_SETTINGS = {"env", "history", "max_action_change"}  # Those that also apply to the maze and to Minari datasets.


def get_feature_names(raw: RawLog, field: Field, feature_count: int) -> tuple[str, ...]:
    """A name for each feature, unless the field is one array or list, whose features have none."""
    names = raw.selection.names[field]
    is_named = len(names) == feature_count and (raw.is_table or len(names) > 1)
    return tuple(names) if is_named else ()


def check_episodes_marked(raw: RawLog, settings: Settings) -> None:
    """Arrays are mostly simulated episodes, so they are not taken for one long episode as a table is."""
    has_marks = raw.selection.names.keys() - {*VECTOR_FIELDS, Field.REWARD}
    is_several_files = Field.STREAM in raw.indices and not raw.has_stream_ids
    if not (raw.is_table or has_marks or is_several_files or settings.time_limit):
        names = format_names(raw.selection.list_columns() + raw.selection.unread)
        raise ValueError(
            f"nothing marks the episodes: add terminated, truncated or episode to {names}, "
            "or set truncated = false if the rows are one episode"
        )


def read_log(source: Any, directory: Path, settings: Settings) -> RawLog:
    if isinstance(source, list) or isinstance(source, Mapping) and is_table_of_files(source):
        return files.read_files(source, directory, settings)
    if isinstance(source, Mapping):
        return arrays.read_arrays(arrays.flatten_mapping(source), settings)
    if not hasattr(source, "columns"):
        raise ValueError(files.SOURCE_ADVICE)
    from envs.datasets.readers import frames, tables, tags

    with files.explain_errors(file_name=None):
        table = frames.open_table(source)
        return (
            tags.read_tags({IN_MEMORY: table}, settings)
            if settings.sample_period
            else tables.read_table(table, settings)
        )


def is_table_of_files(source: Mapping[Any, Any]) -> bool:
    return bool(source) and all(isinstance(value, str | os.PathLike) for value in source.values())


def load_log(source: Any, directory: Path, name: str, settings: Settings, require_rewards: bool) -> Dataset:
    simulator = None
    if settings.env:
        simulator = simulators.create_simulator(settings.env, settings.env_kwargs, settings.time_limit)
    raw = read_log(source, directory, settings)
    if require_rewards:
        rewards.check_has_reward(raw)
    check_episodes_marked(raw, settings)
    log = assemble_log(raw, settings)
    del raw  # Assembly may have copied its columns.
    segments = segment_log(log, settings, simulator.time_limit if simulator else settings.time_limit)
    transitions, episode_ends, alignment_notes = align_segments(segments, log, settings)

    action_size = transitions.action.shape[1]
    action_bounds = actions.parse_action_bounds(settings, action_size)
    env_bounds = (simulator.action_space.low.ravel(), simulator.action_space.high.ravel()) if simulator else None
    action = actions.resolve_actions(transitions.action, action_bounds or env_bounds, log, settings)
    transitions = transitions._replace(action=action)
    check_timing(transitions, episode_ends, segments, log, settings)
    if require_rewards:
        rewards.check_rewards_not_all_zero(transitions.reward)
    rewards.check_done_is_unambiguous(transitions, log)

    notes = [*log.notes, *segments.notes, *alignment_notes]
    if log.raw.selection.unread:
        notes.append(f"not read: {format_names(log.raw.selection.unread, max_count=6)}")
    obs_names = get_feature_names(log.raw, Field.OBS, transitions.obs.shape[1])
    action_names = get_feature_names(log.raw, Field.ACTION, action_size)
    reward_function = rewards.create_reward_function(log)
    del log, segments  # They hold another copy of the rows, which must not add to the peak of fitting the scaling.
    return create_dataset(
        transitions,
        episode_ends,
        name=name,
        notes=notes,
        simulator=simulator and d4rl.match_contact_forces(simulator, transitions.obs),
        action_bounds=action_bounds,
        obs_names=obs_names,
        action_names=action_names,
        history=settings.history,
        max_action_change=settings.max_action_change,
        reward_function=reward_function,
    )


def load_maze(settings: Settings) -> Dataset:
    transitions = toy_maze.create_transitions()
    return create_dataset(
        transitions,
        episode_ends=np.ones(len(transitions.reward), bool),
        name=toy_maze.NAME,
        simulator=simulators.create_simulator(settings.env or toy_maze.ENV_ID),
        history=settings.history,
        max_action_change=settings.max_action_change,
    )


def load_minari(location: str, name: str, settings: Settings, require_rewards: bool) -> Dataset:
    from envs.datasets.readers import minari

    given_simulator = simulators.create_simulator(settings.env) if settings.env else None
    transitions, episode_ends, simulator, action_space, notes = minari.read_dataset(location, given_simulator)
    if require_rewards:
        rewards.check_rewards_not_all_zero(transitions.reward)
    return create_dataset(
        transitions,
        episode_ends,
        name=name,
        notes=notes,
        simulator=simulator and d4rl.match_contact_forces(simulator, transitions.obs),
        action_space=action_space,
        history=settings.history,
        max_action_change=settings.max_action_change,
    )


def find_minari_location(source: str, directory: Path) -> str | None:
    """The directory or the id, if `source` is a Minari dataset's."""
    path = directory / Path(source).expanduser()
    if not path.is_dir():
        return source if MINARI_ID.fullmatch(source) else None
    return str(path) if any((path / name).exists() for name in MINARI_FILES) else None


def resolve_settings(values: dict[str, Any], env: str | None, paper: bool) -> Settings:
    """`env` overrides the setting of that name, whose arguments then do not apply to another env."""
    settings = parse_settings(values)
    if env and settings.env != env:
        settings = replace(settings, env=env, env_kwargs={} if settings.env else settings.env_kwargs)
    return replace(settings, history=0) if paper else settings


def resolve_general_settings(values: dict[str, Any], env: str | None, paper: bool) -> Settings:
    if unsupported := values.keys() - GENERAL_SETTINGS:
        raise ValueError(f"{', '.join(sorted(unsupported))} can be set only for arrays and tables")
    return resolve_settings(values, env, paper)


def load_source(
    source: Any, name: str, env: str | None, paper: bool, require_rewards: bool, values: dict[str, Any]
) -> Dataset:
    directory = Path()
    if isinstance(source, str) and source.lower().endswith(".toml"):
        toml_path = Path(source).expanduser()
        directory = toml_path.parent
        source, file_values = read_toml(toml_path)
        values = file_values | values
    if isinstance(source, str) and d4rl.NAME.fullmatch(source) and not (directory / source).is_dir():
        env_id, env_kwargs = d4rl.get_env(source)
        values = {"env": env_id, "env_kwargs": env_kwargs} | values
        source = str(d4rl.fetch_file(source).absolute())
    if isinstance(source, str):
        minari_location = None if source == toy_maze.NAME else find_minari_location(source, directory)
        if minari_location:
            return load_minari(minari_location, name, resolve_general_settings(values, env, paper), require_rewards)
        if source == toy_maze.NAME:
            return load_maze(resolve_general_settings(values, env, paper))
        source = [source]
    if isinstance(source, list):
        values = files.add_stored_settings(source, directory, values)
    return load_log(source, directory, name, resolve_settings(values, env, paper), require_rewards)


def replace_env(dataset: Dataset, env: str | None) -> Dataset:
    if env is None or dataset.simulator and dataset.simulator.env_id == env:
        return dataset
    simulator = d4rl.match_contact_forces(simulators.create_simulator(env), dataset.transitions.obs)
    return attach_simulator(dataset, simulator)


def normalize_source(source: Any) -> tuple[Any, str]:
    """The source with paths as text, and its name for messages and stored runs."""
    if isinstance(source, Dataset):
        return source, source.name
    if isinstance(source, str | os.PathLike):
        return os.fspath(source), os.fspath(source)
    if isinstance(source, list | tuple):
        if not source or not all(isinstance(path, str | os.PathLike) for path in source):
            raise ValueError("a list of data must hold one or more paths")
        return [os.fspath(path) for path in source], IN_MEMORY
    return source, IN_MEMORY


def load(
    source: Any, env: str | None = None, paper: bool = False, *, require_rewards: bool = True, **settings: Any
) -> Dataset:
    """Read a name, one or more paths, a dict of arrays or a DataFrame, and summarise it in one line on stderr.

    `settings` are those of a TOML file. A `Dataset` is returned with `env` and `paper` applied, and its episodes as
    they are. With `require_rewards=False`, a log with no rewards gets zeros. Raises ValueError, naming the cause, for
    data that cannot be used.
    """
    source, name = normalize_source(source)
    try:
        if not isinstance(source, Dataset):
            dataset = load_source(source, name, env, paper, require_rewards, settings)
            print(f"{name}: {format_summary_line(dataset)}", file=sys.stderr)
        elif settings:
            raise ValueError(f"it is already loaded, so {', '.join(settings)} cannot be set")
        else:
            dataset = replace_env(source, env or None)
            if require_rewards:
                rewards.check_rewards_not_all_zero(dataset.transitions.reward)
    except (ValueError, OSError) as error:
        raise ValueError(f"{name}: {error}") from error
    return apply_paper_scaling(dataset) if paper else dataset
