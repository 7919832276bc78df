"""The run directory as a file format, and the flags that it stores. docs/runs.md documents these names."""

from envs.runs.compilation_cache import enable_compilation_cache
from envs.runs.config import read_stored_flags
from envs.runs.directory import Row, RunDirectory, check_convergence, exit_on_error, open_run
from envs.runs.flags import apply_preset, expand_boolean_flags, expand_grid, validate_flags
from envs.runs.report import select_headline_metrics
from envs.runs.warm_start import load_actor, load_critics

__all__ = [
    "Row",
    "RunDirectory",
    "apply_preset",
    "check_convergence",
    "enable_compilation_cache",
    "exit_on_error",
    "expand_boolean_flags",
    "expand_grid",
    "load_actor",
    "load_critics",
    "open_run",
    "read_stored_flags",
    "select_headline_metrics",
    "validate_flags",
]
