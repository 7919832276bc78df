"""How much memory this process may use, and whether a dataset fits in it."""

from pathlib import Path

import psutil

MEMORY_FACTOR = 4  # Loading, scaling and the device's copy together hold up to this many copies of the data.
FLOAT32_SIZE = 4
CGROUP_LIMIT_FILES = ("memory.max", "memory.limit_in_bytes")  # Of cgroups v2 and v1.


def read_cgroup_limits(root: Path) -> list[int]:
    """The memory limits, in bytes, of the cgroups that contain this process and of their ancestors."""
    membership_path = root / "proc/self/cgroup"
    if not membership_path.exists():
        return []
    limit_paths = []
    for line in membership_path.read_text().splitlines():
        _, controllers, group_name = line.split(":", 2)
        mount = root / "sys/fs/cgroup" / controllers
        group = Path(group_name.lstrip("/"))
        for ancestor in (group, *group.parents):
            limit_paths += [mount / ancestor / name for name in CGROUP_LIMIT_FILES]
    limits = [path.read_text().strip() for path in limit_paths if path.exists()]
    return [int(limit) for limit in limits if limit.isdigit()]


def get_memory_limit(root: Path = Path("/")) -> int:
    """In bytes: the machine's memory, or the lowest cgroup limit."""
    return min([psutil.virtual_memory().total, *read_cgroup_limits(root)])


def check_memory(name: str, value_count: int) -> None:
    """Refuse data from its declared size, before any of it is read."""
    required = FLOAT32_SIZE * MEMORY_FACTOR * value_count
    available = get_memory_limit()
    if required > available:
        raise ValueError(
            f"'{name}' declares so much data that training would need {required / 1e9:,.0f} GB of memory, "
            f"and this machine has {available / 1e9:,.0f} GB; use fewer rows"
        )
