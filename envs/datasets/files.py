"""Expands paths, globs and directories to data files, and hands each to the reader of its format."""

import glob
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from envs.datasets.fields import VECTOR_FIELDS, get_natural_sort_key
from envs.datasets.logs import RawLog, concatenate_logs
from envs.datasets.settings import FIELD_BY_KEY, Settings

if TYPE_CHECKING:
    from envs.datasets.readers.tables import Table

# The module in `readers` for each suffix. It is imported on demand, as its libraries take up to a second.
ARRAY_READERS = {".hdf5": "hdf5", ".h5": "hdf5", ".npz": "npz"}
TEXT_READERS = {".csv": "csv", ".tsv": "csv", ".txt": "csv", ".jsonl": "jsonl"}
TABLE_READERS = {
    **TEXT_READERS,
    **{f"{suffix}.gz": reader for suffix, reader in TEXT_READERS.items()},
    ".xlsx": "excel",
    ".parquet": "parquet",
}
SUFFIXES = (*TABLE_READERS, *ARRAY_READERS)
SIDE_FILE_PREFIXES = (".", "~$")  # Hidden files, and Excel's locks.
SOURCE_ADVICE = (
    f"expected toy-maze, a Minari id or directory, a D4RL name, a file ending in {', '.join(SUFFIXES)} or .toml, "
    "a dict of arrays or a DataFrame"
)


def get_suffix(path: Path) -> str | None:
    return next((suffix for suffix in SUFFIXES if path.name.lower().endswith(suffix)), None)


def get_stem(path: Path) -> str:
    return path.name[: len(path.name) - len(get_suffix(path) or "")]


def is_data_file(path: Path) -> bool:
    return path.is_file() and get_suffix(path) is not None and not path.name.startswith(SIDE_FILE_PREFIXES)


def expand_path(pattern: str, directory: Path) -> list[Path]:
    """The data files that a path, a glob or a directory names. An existing path is never read as a glob."""
    path = directory / Path(pattern).expanduser()
    if path.is_dir():
        paths = [member for member in path.iterdir() if member.suffix.lower() != ".txt"]  # Such as a README.txt.
    elif not path.exists() and any(character in pattern for character in "*?["):
        matches = glob.glob(str(Path(pattern).expanduser()), root_dir=directory, recursive=True)  # noqa: PTH207
        paths = [directory / match for match in matches]
    else:
        return [path]
    paths = sorted(filter(is_data_file, paths), key=lambda member: get_natural_sort_key(str(member)))
    if not paths:
        raise ValueError(f"no such file: {path.absolute()} names no data files")
    return paths


def expand_paths(patterns: Sequence[str], directory: Path) -> list[Path]:
    paths = {path.resolve(): path for pattern in patterns for path in expand_path(pattern, directory)}
    return list(paths.values())


def name_tag_files(files: Sequence[str] | Mapping[str, str], directory: Path) -> dict[str, Path]:
    """Each tag's file, under its key in a table of files, or else under its stem."""
    if isinstance(files, Mapping):
        return {name: directory / Path(file).expanduser() for name, file in files.items()}
    paths_by_stem: dict[str, Path] = {}
    for path in expand_paths(files, directory):
        other = paths_by_stem.setdefault(get_stem(path), path)
        if other != path:
            raise ValueError(f'{other} and {path} give the same tag name; name them, as in file = {{ a = "a.csv" }}')
    return paths_by_stem


def check_file(path: Path) -> None:
    if get_suffix(path) is None:
        raise ValueError(SOURCE_ADVICE)
    if not path.is_file():
        raise ValueError(f"no such file: {path.absolute()}")
    with path.open("rb") as file:
        start = file.read(64).lstrip().lower()
    if start.startswith(b"version https://git-lfs"):
        raise ValueError("this is a Git LFS pointer, not the data; run `git lfs pull`")
    if start.startswith((b"<!", b"<html", b"<?xml", b"<head")):
        raise ValueError("this is an HTML page, not the data; download it again")


@contextmanager
def explain_errors(file_name: str | None) -> Iterator[None]:
    """Raise Arrow's errors as ValueError, and start messages with `file_name` if it is given."""
    import pyarrow as pa

    prefix = f"{file_name}: " if file_name else ""
    try:
        yield
    except pa.ArrowException as error:
        raise ValueError(f"{prefix}cannot be read: {str(error).splitlines()[0]}") from error
    except ValueError as error:
        raise ValueError(f"{prefix}{error}") from error


def open_table(path: Path, settings: Settings) -> "Table":
    check_file(path)
    suffix = get_suffix(path)
    if suffix not in TABLE_READERS:
        raise ValueError("sample_period joins tables, and this is a file of arrays")
    return import_module(f"envs.datasets.readers.{TABLE_READERS[suffix]}").open_table(path, settings)


def read_file(path: Path, settings: Settings) -> RawLog:
    suffix = get_suffix(path)
    if suffix in ARRAY_READERS:
        check_file(path)
        return import_module(f"envs.datasets.readers.{ARRAY_READERS[suffix]}").read_log(path, settings)
    from envs.datasets.readers import tables

    return tables.read_table(open_table(path, settings), settings)


def add_stored_settings(files: Sequence[str], directory: Path, values: dict[str, object]) -> dict[str, object]:
    """The user's settings `values`, over those that the first file stores if it is Parquet."""
    path = expand_path(files[0], directory)[0]
    if get_suffix(path) != ".parquet":
        return values
    from envs.datasets.readers import parquet

    check_file(path)
    with explain_errors(file_name=None):
        stored = parquet.read_stored_settings(path)
    if any(FIELD_BY_KEY.get(key) in VECTOR_FIELDS for key in values):
        stored = {key: value for key, value in stored.items() if key not in FIELD_BY_KEY}
    return stored | values


def read_files(files: Sequence[str] | Mapping[str, str], directory: Path, settings: Settings) -> RawLog:
    """Read `files`, which are relative to `directory`: side by side if `sample_period` is set, or else in turn."""
    if settings.sample_period:
        from envs.datasets.readers import tags

        tag_tables = {}
        for name, path in name_tag_files(files, directory).items():
            with explain_errors(path.name):
                tag_tables[name] = open_table(path, settings)
        with explain_errors(None):
            return tags.read_tags(tag_tables, settings)
    if isinstance(files, Mapping):
        raise ValueError("a table of files is joined on time, so set sample_period")
    paths = expand_paths(files, directory)
    logs = []
    for path in paths:
        with explain_errors(path.name if len(paths) > 1 else None):
            logs.append(read_file(path, settings))
    return logs[0] if len(logs) == 1 else concatenate_logs(paths, logs)
