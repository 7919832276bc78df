"""Checks and conversions of a script's `Args`, which is a frozen dataclass with a default for every field."""

import math
import typing
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, replace
from itertools import product
from typing import Any, TypeVar

import numpy as np

Args = TypeVar("Args", bound=Any)
FLOAT32 = np.finfo(np.float32)
POSITIVE = (float(FLOAT32.tiny), math.inf)


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def iterate_types(annotation: Any) -> Iterator[Any]:
    """The annotation and every type inside it."""
    yield annotation
    for argument in typing.get_args(annotation):
        yield from iterate_types(argument)


def validate_flags(args: Any, ranges: Mapping[str, tuple[float, float]]) -> None:
    """Refuses a value of the wrong type or outside its range, and converts lists and NumPy values in place."""
    for name, annotation in typing.get_type_hints(type(args)).items():
        value = getattr(args, name)
        choices = typing.get_args(annotation)
        if typing.get_origin(annotation) is typing.Literal and value not in choices:
            raise ValueError(f"{format_flag(name)} must be one of {', '.join(map(str, choices))}, not {value!r}")
        if annotation is bool and value not in (False, True):
            raise ValueError(f"{format_flag(name)} must be True or False, not {value!r}")
        types = list(iterate_types(annotation))
        if (int not in types and float not in types) or (value is None and type(None) in types):
            continue
        numbers = np.ravel(value).tolist()
        takes_several = Ellipsis in types
        if not numbers:
            raise ValueError(f"{format_flag(name)} must have at least one value")
        if len(numbers) > 1 and not takes_several:
            raise ValueError(f"{format_flag(name)} takes one value, not {value}")
        numbers = [convert_number(name, number, float in types, ranges.get(name, POSITIVE)) for number in numbers]
        is_tuple = len(numbers) > 1 or typing.get_origin(annotation) is tuple
        object.__setattr__(args, name, tuple(numbers) if is_tuple else numbers[0])


def convert_number(name: str, number: Any, is_float: bool, limits: tuple[float, float]) -> float:
    if not isinstance(number, int | float) or not abs(number) <= float(FLOAT32.max):
        raise ValueError(f"{format_flag(name)} must be a finite number, not {number!r}")
    if not is_float and number != int(number):
        raise ValueError(f"{format_flag(name)} must be a whole number, not {number}")
    if not limits[0] <= number <= limits[1]:
        expected = "positive" if limits == POSITIVE else f"from {limits[0]:g} to {limits[1]:g}"
        raise ValueError(f"{format_flag(name)} must be {expected}, not {number}")
    return float(number) if is_float else int(number)


def get_changed_flags(args: Any) -> dict[str, Any]:
    """The fields that differ from their defaults."""
    defaults = type(args)()
    return {name: value for name, value in vars(args).items() if value != getattr(defaults, name)}


def apply_preset(args: Args, preset: Args) -> Args:
    """The preset's value for every field that `args` leaves at its default. The result has `paper` cleared."""
    return replace(preset, **get_changed_flags(args) | {"paper": False})


def expand_grid(args: Any, names: Sequence[str]) -> list[dict[str, Any]]:
    """Every combination of the named flags' values. The last flag varies fastest."""
    values = [getattr(args, name) for name in names]
    axes = [value if isinstance(value, tuple) else (value,) for value in values]
    return [dict(zip(names, combination, strict=True)) for combination in product(*axes)]


def expand_boolean_flags(args_type: type, argv: Sequence[str]) -> list[str]:
    """W&B's sweep agents pass --flag=True and --flag=False, where tyro expects --flag and --no-flag."""
    spellings = {}
    for field in fields(args_type):
        if isinstance(field.default, bool):
            for flag in (f"--{field.name}", format_flag(field.name)):
                spellings[f"{flag}=True"] = format_flag(field.name)
                spellings[f"{flag}=False"] = format_flag(f"no_{field.name}")
    return [spellings.get(argument, argument) for argument in argv]


def format_arguments(flags: Mapping[str, Any]) -> list[str]:
    """The command-line arguments that set these fields."""
    arguments = []
    for name, value in flags.items():
        if isinstance(value, bool):
            arguments.append(format_flag(name if value else f"no_{name}"))
        else:
            arguments += [format_flag(name), *map(str, value if isinstance(value, tuple | list) else [value])]
    return arguments
