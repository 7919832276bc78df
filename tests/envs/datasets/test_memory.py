"""The memory that a process may use."""

from pathlib import Path

import pytest

from envs.datasets.memory import get_memory_limit


@pytest.mark.parametrize(
    ("line", "mount", "name"), [("0::/a/b", "", "memory.max"), ("4:memory:/a/b", "memory", "memory.limit_in_bytes")]
)
def test_the_limit_is_the_lowest_of_the_enclosing_cgroups(line, mount, name):
    group = Path("sys/fs/cgroup", mount, "a/b")
    group.mkdir(parents=True)
    Path("proc/self").mkdir(parents=True)
    Path("proc/self/cgroup").write_text(line + "\n")
    (group / name).write_text("max\n")
    (group.parent / name).write_text("123456\n")
    assert get_memory_limit(Path()) == 123456
