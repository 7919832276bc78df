"""The cache is configured once for a process, so each case runs in a subprocess."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import sys
import jax
from envs.runs import compilation_cache

compilation_cache.MIN_COMPILE_SECONDS = 0
compilation_cache.MAX_CACHE_BYTES = int(sys.argv[1])
compilation_cache.enable_compilation_cache()
for size in range(1, int(sys.argv[2]) + 1):
    jax.jit(lambda: jax.numpy.arange(size).sum())()
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME moves the cache only on Linux")


def compile_programs(max_bytes, program_count):
    """Returns the cache's entries."""
    variables = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    variables["XDG_CACHE_HOME"] = str(Path.cwd())
    command = [sys.executable, "-c", PROGRAM, str(max_bytes), str(program_count)]
    result = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
    assert "compilation cache" not in result.stderr
    return list(Path("pvp-offline-rl").glob("*-cache"))


def test_the_cache_is_bounded_even_if_an_unbounded_one_came_before():
    Path("pvp-offline-rl").mkdir()
    Path("pvp-offline-rl/jit_old-0-cache").write_bytes(bytes(100_000))
    entries = compile_programs(max_bytes=10_000, program_count=20)
    assert 0 < len(entries) < 20
    assert sum(entry.stat().st_size for entry in entries) <= 10_000


def test_a_damaged_entry_is_rewritten_and_a_whole_one_is_reused():
    (entry,) = compile_programs(max_bytes=10**6, program_count=1)
    entry.write_bytes(entry.read_bytes()[:100])
    assert compile_programs(max_bytes=10**6, program_count=1) == [entry]
    assert entry.stat().st_size > 100
    write_time = entry.stat().st_mtime_ns
    compile_programs(max_bytes=10**6, program_count=1)
    assert entry.stat().st_mtime_ns == write_time
