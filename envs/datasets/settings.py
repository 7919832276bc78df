"""The settings of a TOML file, which are also the keywords of `load`."""

import math
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from envs.datasets.fields import END_FLAG_FIELDS, FLAG_FIELDS, SPELLINGS, Field
from envs.datasets.readers.text import decode_text

FIELD_BY_KEY = {spelling: field for field, spellings in SPELLINGS.items() for spelling in spellings}
ALL_COLUMNS = ""  # The key in `missing_values` of the codes that apply to every column.


class RowOffsets(NamedTuple):
    """How many rows below its transition each value was logged. None is 0, unless the data says otherwise."""

    obs: int | None = None
    action: int | None = None
    reward: int | None = None
    end_flags: int | None = None


OFFSET_NAMES = {
    Field.OBS: "obs",
    Field.ACTION: "action",
    Field.REWARD: "reward",
    **dict.fromkeys(END_FLAG_FIELDS, "end_flags"),
}


@dataclass(frozen=True)
class Settings:
    """See docs/settings.md. None means that the user did not say."""

    columns: dict[Field, list[str]] = field(default_factory=dict)  # Names or formulas. Other fields use default names.
    ignore: list[str] = field(default_factory=list)
    filter: str | None = None
    missing_values: dict[str, list[float | str]] = field(default_factory=dict)  # By column.
    keep_outliers: list[str] = field(default_factory=list)
    row_offsets: RowOffsets = RowOffsets()
    filler_rows: bool | None = None
    decimal: str | None = None
    sheet: str | None = None
    time_format: list[str] = field(default_factory=list)
    sample_period: float | None = None
    max_gap: float | None = None
    time_limit: int | None = None
    action_low: list[float] | None = None
    action_high: list[float] | None = None
    normalized_actions: bool | None = None
    max_action_change: list[float] | None = None
    history: int | None = None
    env: str | None = None
    env_kwargs: dict[str, Any] = field(default_factory=dict)


def to_list(value: object) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, list | tuple) else [value]


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def is_finite_number(value: Any) -> bool:
    return is_number(value) and math.isfinite(value)


def is_text_list(value: object) -> bool:
    return all(isinstance(item, str) for item in to_list(value))


def is_number_list(value: object) -> bool:
    return all(is_finite_number(item) for item in to_list(value))


def parse_missing_values(value: object) -> dict[str, list[Any]]:
    by_column = value if isinstance(value, Mapping) else {ALL_COLUMNS: value}
    return {str(name): to_list(codes) for name, codes in by_column.items()}


def is_code_list(value: object) -> bool:
    codes = [code for column_codes in parse_missing_values(value).values() for code in column_codes]
    return all(is_number(code) or isinstance(code, str) for code in codes)


def is_offset_table(value: object) -> bool:
    if not isinstance(value, Mapping):
        return False
    for key, offset in value.items():
        allowed = (-1, 0) if FIELD_BY_KEY.get(key) is Field.OBS else (-1, 0, 1)
        if FIELD_BY_KEY.get(key) not in OFFSET_NAMES or type(offset) is not int or offset not in allowed:
            return False
    return True


def parse_row_offsets(table: Mapping[str, int]) -> RowOffsets:
    return RowOffsets(**{OFFSET_NAMES[FIELD_BY_KEY[key]]: offset for key, offset in table.items()})


class SettingType(NamedTuple):
    description: str
    is_valid: Callable[[Any], bool]
    convert: Callable[[Any], Any] = lambda value: value


NAMES = SettingType("a column's name or a list of names", is_text_list, to_list)
NUMBERS = SettingType("a number or a list of numbers", is_number_list, to_list)
TEXT = SettingType("text in quotes", lambda value: isinstance(value, str))
BOOLEAN = SettingType("true or false", lambda value: isinstance(value, bool))
POSITIVE_NUMBER = SettingType("a positive number", lambda value: is_finite_number(value) and value > 0)
SETTING_TYPES = {
    "ignore": NAMES,
    "filter": TEXT,
    "missing_values": SettingType(
        "a list of numbers or texts, or a table of lists", is_code_list, parse_missing_values
    ),
    "keep_outliers": NAMES,
    "row_offsets": SettingType(
        "a table that sets observations to -1 or 0, or actions, reward or terminated to -1, 0 or 1",
        is_offset_table,
        parse_row_offsets,
    ),
    "filler_rows": BOOLEAN,
    "decimal": SettingType('"." or ","', lambda value: value in (".", ",")),
    "sheet": TEXT,
    "time_format": SettingType("text in quotes, or a list of such", is_text_list, to_list),
    "sample_period": POSITIVE_NUMBER,
    "max_gap": POSITIVE_NUMBER,
    "time_limit": SettingType("a positive whole number", lambda value: type(value) is int and value > 0),
    "action_low": NUMBERS,
    "action_high": NUMBERS,
    "normalized_actions": BOOLEAN,
    "max_action_change": NUMBERS,
    "history": SettingType("a whole number of lags, or 0 for none", lambda value: type(value) is int and value >= 0),
    "env": TEXT,
    "env_kwargs": SettingType("a table", lambda value: isinstance(value, dict)),
}


def convert_value(key: str, value: object, setting_type: SettingType) -> Any:
    if not setting_type.is_valid(value):
        raise ValueError(f"'{key}' must be {setting_type.description}, not {value!r}")
    return setting_type.convert(value)


def parse_columns(key: str, value: object) -> list[str]:
    """`false` states that a flag is never set, or that another field is absent."""
    if value is False:
        return ["False"] if FIELD_BY_KEY[key] in FLAG_FIELDS else []
    return convert_value(key, value, NAMES)


def parse_settings(values: Mapping[str, object]) -> Settings:
    columns: dict[Field, list[str]] = {}
    options = {}
    for key, value in values.items():
        if key in SETTING_TYPES:
            options[key] = convert_value(key, value, SETTING_TYPES[key])
        elif key not in FIELD_BY_KEY:
            known_keys = [spellings[0] for spellings in SPELLINGS.values()] + list(SETTING_TYPES)
            raise ValueError(f"'{key}' is not a setting; they are {', '.join(known_keys)}")
        elif FIELD_BY_KEY[key] in columns:
            raise ValueError(f"'{key}' is set twice, under two spellings")
        else:
            columns[FIELD_BY_KEY[key]] = parse_columns(key, value)
    if ("action_low" in options) != ("action_high" in options):
        raise ValueError("give both action_low and action_high, or neither")
    return Settings(columns, **options)


def read_toml(path: Path) -> tuple[str | list[str] | dict[str, str], dict[str, Any]]:
    """The value of `file`, and the other settings."""
    values = tomllib.loads(decode_text(path.read_bytes()))
    files = values.pop("file", None)
    paths = list(files.values()) if isinstance(files, dict) else files
    if not files or not is_text_list(paths):
        raise ValueError('name the data on the first line, as in file = "logs.csv"')
    return files, values
