"""Decides from a file's column names and the settings which columns or formulas hold each field."""

import re
import unicodedata
from collections import Counter, defaultdict
from dataclasses import dataclass

from envs.datasets import fields
from envs.datasets.fields import (
    END_FLAG_FIELDS,
    FLAG_FIELDS,
    INDEX_FIELDS,
    SPELLINGS,
    VECTOR_FIELDS,
    Field,
    format_names,
    normalize_name,
    quote_toml,
)
from envs.datasets.formulas import Formula, Variable, parse_formula
from envs.datasets.settings import ALL_COLUMNS, Settings
from envs.datasets.validation import check_feature_count

MULTI_COLUMN_FIELDS = (*VECTOR_FIELDS, Field.EPISODE, Field.TIME)
STATE_NAME = re.compile(r"states?_?\d*")
NEXT_GROUP_PREFIXES = ("next/", "next.")  # TorchRL and LeRobot keep a step's reward and flags under these.


def fold_name(name: str) -> str:
    """Letter case and spacing do not distinguish the names that a user types."""
    return " ".join(unicodedata.normalize("NFKC", name).lower().split())


class Header:
    """A file's column names. A name such as `obs/position` is also a member of the group `obs`."""

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self.counts = Counter(names)
        self.by_folded_name: dict[str, list[str]] = defaultdict(list)
        self.groups: dict[str, list[str]] = defaultdict(list)
        for name in names:
            self.by_folded_name[fold_name(name)].append(name)
            for separator in re.finditer("/", name):
                self.groups[name[: separator.start()]].append(name)

    def contains(self, name: str) -> bool:
        return fold_name(name) in self.by_folded_name or name in self.groups

    def find_column(self, name: str) -> str:
        """The file's spelling of a name that the user gave."""
        matches = [name] * self.counts[name] or self.by_folded_name.get(fold_name(name), [])
        if len(matches) != 1:
            raise ValueError(
                f"{len(matches) or 'no'} columns are named '{name}'; the file has {format_names(self.names)}"
            )
        return matches[0]

    def find_columns(self, name: str) -> list[str]:
        """The column of that name, or else the members of the group."""
        if name in self.groups and name not in self.counts:
            return sorted(self.groups[name], key=fields.get_natural_sort_key)
        return [self.find_column(name)]


@dataclass(frozen=True)
class Selection:
    names: dict[Field, list[str]]  # Each is a column's name, or a key of `formulas`.
    formulas: dict[str, Formula]  # By text.
    row_filter: str | None  # Likewise a name or a key.
    unread: list[str]
    ignored: list[str]

    def get_variables(self, name: str) -> tuple[Variable, ...]:
        return self.formulas[name].variables if name in self.formulas else (Variable(name),)

    def list_variables(self) -> list[Variable]:
        """The columns to read as numbers, or to compare with a text."""
        names = [name for field, group in self.names.items() if field not in INDEX_FIELDS for name in group]
        if self.row_filter:
            names.append(self.row_filter)
        variables = [Variable(each.column, each.text) for name in names for each in self.get_variables(name)]
        return list(dict.fromkeys(variables))

    def list_columns(self) -> list[str]:
        """Every column that is read."""
        index_names = [name for field in INDEX_FIELDS for name in self.names.get(field, [])]
        return list(dict.fromkeys([variable.column for variable in self.list_variables()] + index_names))

    def format_label(self, field: Field) -> str:
        """A field's columns in quotes, for messages."""
        return f"'{format_names(self.names.get(field, [field]), max_count=3)}'"


def resolve_entry(header: Header, text: str, formulas: dict[str, Formula], allows_next: bool = False) -> list[str]:
    """The columns that `text` names. If there are none it is a formula, which is added to `formulas`."""
    if header.contains(text):
        return header.find_columns(text)
    try:
        formula = parse_formula(text, header.find_column)
    except ValueError as error:
        if text.isidentifier():
            raise
        raise ValueError(
            f"no columns are named '{text}', and as a formula it fails: {error}"
            + ("" if "the file has" in str(error) else f". The file has {format_names(header.names)}")
        ) from error
    if not allows_next and any(variable.is_next for variable in formula.variables):
        raise ValueError(f"'{text}' uses next(), which only the reward may")
    formulas[text] = formula
    return [text]


def list_recoded_flags(names: dict[Field, list[str]], formulas: dict[str, Formula]) -> set[str]:
    """The columns that a formula such as `not done` turns into a flag. They lose the meaning of their names."""
    flag_formulas = [formulas[name] for field in FLAG_FIELDS for name in names.get(field, []) if name in formulas]
    return {formula.variables[0].column for formula in flag_formulas if len(formula.variables) == 1}


def find_default_names(field: Field, header: Header, free_names: dict[str, str]) -> list[str]:
    """`free_names` maps each name that the settings do not mention to its normalised form."""
    if field is Field.REWARD or field in END_FLAG_FIELDS:
        next_names = {name: form.removeprefix("next_") for name, form in free_names.items() if is_in_next_group(name)}
        if names := fields.find_default_columns(field, next_names):
            return names
    names = fields.find_default_columns(field, free_names)
    if not names and field in VECTOR_FIELDS:
        free_groups = [group for group, members in header.groups.items() if members[0] in free_names]
        groups = fields.find_default_columns(field, {group: normalize_name(group) for group in free_groups})
        names = [name for group in groups for name in header.find_columns(group) if name in free_names]
    return [header.find_column(name) for name in names]


def is_in_next_group(name: str) -> bool:
    return name.startswith(NEXT_GROUP_PREFIXES)


def correct_next_obs_names(names: dict[Field, list[str]], free_names: dict[str, str]) -> list[str]:
    """The default names of the next observations depend on those of the observations."""
    obs_names = names[Field.OBS]
    next_obs_names = names[Field.NEXT_OBS]
    state_names = {name for name, form in free_names.items() if STATE_NAME.fullmatch(form)}
    if state_names - set(obs_names) and "state" in "".join(next_obs_names).lower():
        return []  # They follow the simulator's states, not the observations.
    if not next_obs_names and [normalize_name(name) for name in obs_names] == ["obs"]:
        return [name for name, form in free_names.items() if form == "obs2"]
    return next_obs_names


def check_name_counts(names: dict[Field, list[str]], header: Header) -> None:
    for field in (Field.OBS, Field.ACTION):
        if not names[field]:
            raise ValueError(
                f"found none of the keys {', '.join(SPELLINGS[field])}; "
                f"the file has {format_names(header.names) or 'none'}. A TOML file can say which is which"
            )
    for field, group in names.items():
        if len(group) > 1 and field not in MULTI_COLUMN_FIELDS:
            raise ValueError(f"{SPELLINGS[field][0]} takes one column, not {format_names(group)}")
        check_feature_count(field, len(group))


def select_columns(column_names: list[str], settings: Settings) -> Selection:
    header = Header(column_names)
    formulas: dict[str, Formula] = {}
    names: dict[Field, list[str]] = {}
    for field, entries in settings.columns.items():
        names[field] = []
        for entry in entries:
            if field in INDEX_FIELDS:
                names[field].append(header.find_column(entry))
            else:
                names[field] += resolve_entry(header, entry, formulas, allows_next=field is Field.REWARD)
    row_filter = resolve_entry(header, settings.filter, formulas)[0] if settings.filter else None
    ignored = [name for entry in settings.ignore for name in header.find_columns(entry)]
    for name in settings.missing_values.keys() - {ALL_COLUMNS}:
        header.find_column(name)  # A misspelt name must not go unnoticed.

    assigned = {name for group in (*names.values(), ignored) for name in group}
    free_names = {name: normalize_name(name) for name in column_names if name not in assigned and name.strip()}
    recoded_flags = list_recoded_flags(names, formulas)
    free_flag_names = {name: form for name, form in free_names.items() if name not in recoded_flags}
    for field in Field:
        if field not in settings.columns:
            names[field] = find_default_names(field, header, free_flag_names if field in FLAG_FIELDS else free_names)
    if Field.NEXT_OBS not in settings.columns:
        names[Field.NEXT_OBS] = correct_next_obs_names(names, free_names)
    check_name_counts(names, header)

    selection = Selection({field: names[field] for field in Field if names[field]}, formulas, row_filter, [], ignored)
    read_names = set(selection.list_columns())
    selection.unread.extend(name for name in column_names if name in free_names and name not in read_names)
    return selection


def check_no_unread_next_obs(selection: Selection) -> None:
    """Taking the next row in place of logged next observations would be wrong wherever rows are out of order."""
    if Field.NEXT_OBS in selection.names:
        return
    stems = {normalize_name(name) for name in selection.names[Field.OBS]} | {"observations", "observation", "obs"}
    if not any(normalize_name(name) in ("states", "state") for name in selection.unread):
        stems |= {"states", "state", "s"}
    for name in selection.unread:
        normalized = normalize_name(name)
        stem = fields.NEXT_AFFIX.sub("", normalized, count=1)
        if stem != normalized and stem in stems:
            raise ValueError(
                f"'{name}' may hold the next observations; in a TOML file, set next_observations = {quote_toml(name)} "
                "if it does, and otherwise list it under `ignore`"
            )
