"""How many threads and how much memory this process may use, within its affinity and cgroups."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_ROOT = Path("/")


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, version 1 or 2: a limit on any of them binds it."""
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            relative = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (relative, *relative.parents))


def _cpu_quota(root: Path) -> float:
    quota = math.inf
    for folder in _cgroups(root, "cpu"):
        words = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():
            quota = min(quota, int(words[0]) / int(words[1]))
    return quota


def default_threads(root: Path = _ROOT) -> int:
    """One for each physical core: the two threads of a core share its vector units."""
    if hasattr(os, "sched_getaffinity"):
        topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cores = len({(*_words(root / topology.format(cpu)),) or cpu for cpu in os.sched_getaffinity(0)})
    else:
        cores = psutil.cpu_count(logical=False) or 1
    # A fraction of a core is left unused: a throttled thread would hold up every step.
    return max(1, int(min(cores, _cpu_quota(root))))


def memory_limit(root: Path = _ROOT) -> int:
    limit: int = psutil.virtual_memory().total
    for folder in _cgroups(root, "memory"):
        words = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        if words and words[0].isdigit():
            limit = min(limit, int(words[0]))
    return limit
