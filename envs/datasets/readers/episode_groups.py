"""Joins arrays that are stored in one group for each episode, such as robomimic's `data/demo_0/actions`."""

from collections import defaultdict

import numpy as np

from envs.datasets.fields import SPELLINGS, Field, format_names, get_natural_sort_key, normalize_name
from envs.datasets.readers.arrays import Arrays, LazyArray, wrap_value
from envs.datasets.settings import Settings


def find_step_counts(arrays: Arrays, settings: Settings) -> dict[str, int]:
    """The number of actions in each episode's group, by the group's prefix. Empty if the actions are in no group."""
    given_names = settings.columns.get(Field.ACTION, [])[:1]
    step_counts = {}
    for name, array in arrays.items():
        leaf = name.rpartition("/")[2]
        if given_names:
            leaf = given_names[0]
            is_action = name == leaf or name.endswith(f"/{leaf}")
        else:
            is_action = normalize_name(leaf) in SPELLINGS[Field.ACTION]
        if is_action and array.shape:
            step_counts[name.removesuffix(leaf)] = array.shape[0]
    min_depth = min((prefix.count("/") for prefix in step_counts), default=0)
    prefixes = [prefix for prefix in step_counts if prefix and prefix.count("/") == min_depth]
    return {prefix: step_counts[prefix] for prefix in sorted(prefixes, key=get_natural_sort_key)}


def group_by_key(arrays: Arrays, prefixes: list[str]) -> dict[str, list[LazyArray]]:
    """Each key's array in every episode."""
    depth = prefixes[0].count("/")
    episodes: dict[str, Arrays] = defaultdict(dict)
    for name, array in arrays.items():
        key = name.split("/", depth)[-1]
        episodes[name.removesuffix(key)][key] = array
    first = episodes[prefixes[0]]
    for prefix in prefixes:
        if difference := episodes[prefix].keys() ^ first.keys():
            raise ValueError(
                f"the groups {prefixes[0]} and {prefix} differ in the keys {format_names(sorted(difference))}"
            )
    return {key: [episodes[prefix][key] for prefix in prefixes] for key in first}


def concatenate_lazily(parts: list[LazyArray], rows: slice, row_count: int) -> LazyArray:
    shape = (row_count, *parts[0].shape[1:])
    return LazyArray(shape, parts[0].dtype, lambda: np.concatenate([part.read()[rows] for part in parts]))


def join_episode_groups(arrays: Arrays, settings: Settings) -> Arrays:
    """One array for each key, and an `episode` array. Arrays that are not in such groups are returned as they are."""
    step_counts = find_step_counts(arrays, settings)
    if not step_counts:
        return arrays
    lengths = np.array(list(step_counts.values()))
    row_count = int(lengths.sum())
    joined = {}
    for key, parts in group_by_key(arrays, list(step_counts)).items():
        if not all(part.shape for part in parts):
            if parts[0].dtype == bool:  # A flag of the whole episode, such as `terminated`, belongs to its last row.
                flags = np.zeros(row_count, bool)
                flags[np.cumsum(lengths) - 1] = [part.read() for part in parts]
                joined[key] = wrap_value(flags)
            continue
        surplus = np.array([part.shape[0] for part in parts]) - lengths
        if (surplus == 1).all() and normalize_name(key.partition("/")[0]) in SPELLINGS[Field.OBS]:
            joined[key] = concatenate_lazily(parts, slice(None, -1), row_count)
            joined[f"next_{key}"] = concatenate_lazily(parts, slice(1, None), row_count)
        else:  # If the array has other lengths and is needed, its row count gets it refused.
            joined[key] = concatenate_lazily(parts, slice(None), row_count + int(surplus.sum()))
    if len(lengths) > 1:
        joined["episode"] = wrap_value(np.repeat(np.arange(len(lengths)), lengths))
    return joined
