"""Keeps compiled programs between commands, in JAX's own cache."""

import re
import warnings
from pathlib import Path
from typing import Any

import jax
from platformdirs import user_cache_path

MIN_COMPILE_SECONDS = 0.05  # A faster compilation costs less than its cache entry.
MAX_CACHE_BYTES = 128 * 2**20  # Several hundred training programs. JAX lists every entry each time that it adds one.
READ_ERROR = r"Error reading persistent compilation cache entry for '(\w+)'"  # JAX's warning.


def enable_compilation_cache() -> None:
    """Uses JAX_COMPILATION_CACHE_DIR, with the limit that its owner sets, or else a bounded directory of our own."""
    directory = jax.config.values["jax_compilation_cache_dir"]
    if not directory:
        directory = str(user_cache_path("pvp-offline-rl"))
        delete_untracked_entries(Path(directory))
        jax.config.update("jax_compilation_cache_dir", directory)
        if jax.config.values["jax_compilation_cache_max_size"] < 0:
            jax.config.update("jax_compilation_cache_max_size", MAX_CACHE_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", MIN_COMPILE_SECONDS)
    delete_entries_on_read_error(Path(directory))


def delete_untracked_entries(directory: Path) -> None:
    """An entry without an access time, which a kill or an unbounded cache leaves, makes every eviction fail."""
    for entry in directory.glob("*-cache"):
        if not entry.with_name(entry.name.removesuffix("cache") + "atime").exists():
            entry.unlink(missing_ok=True)


def delete_entries_on_read_error(directory: Path) -> None:
    """JAX warns of a damaged entry and compiles again, but stores the result only if the entry is gone by then."""
    show_other_warning = warnings.showwarning

    def show_warning(message: Warning | str, *details: Any, **options: Any) -> None:
        match = re.match(READ_ERROR, str(message))
        if not match:
            show_other_warning(message, *details, **options)
            return
        for entry in directory.glob(f"{match[1]}-*-cache"):  # The warning names the function, but not the entry.
            entry.unlink(missing_ok=True)

    warnings.filterwarnings("always", READ_ERROR)
    warnings.showwarning = show_warning  # type: ignore[assignment]
