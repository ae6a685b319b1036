"""The host's memory: how much more a recording may take before something kills the process, and returning it."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")
# By a line's controllers in /proc/self/cgroup: the mount, the limit, and the use that cannot be reclaimed.
_CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", ("anon", "shmem")),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


def _table(path: Path) -> dict[str, int]:
    return {row[0]: int(row[1]) for row in map(str.split, path.read_text().splitlines())}


def _rooms() -> Iterator[int]:
    with contextlib.suppress(OSError, LookupError, ValueError):
        yield _table(_ROOT / "proc/meminfo")["MemAvailable:"] * 1024
    with contextlib.suppress(OSError, ValueError):
        for line in (_ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers not in _CGROUPS:
                continue
            mount, limit, uses = _CGROUPS[controllers]
            group = Path(path.lstrip("/"))
            for folder in (_ROOT / mount / each for each in (group, *group.parents)):
                with contextlib.suppress(OSError, ValueError):  # a container hides the group, or its limit is "max"
                    most, used = int((folder / limit).read_text()), _table(folder / "memory.stat")
                    yield most - sum(used.get(use, 0) for use in uses)


def share_of_free_bytes() -> int | None:
    """The least that the machine and any limit of Slurm's or a container's leave, shared among the machine's ranks."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    room = min(_rooms(), default=None)
    return None if room is None else room // max(int(ranks) if ranks.isdecimal() else 1, 1)


def give_back_free_pages() -> None:
    """glibc keeps those that lie below anything still in use."""
    if (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)) is not None:
        trim(ctypes.c_size_t(0))
