"""How many threads and how much memory this process may use, within its affinity and cgroups."""

import itertools
import math
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_ROOT = Path("/")
_CPU = "sys/devices/system/cpu/cpu{}"
_FULL_CAPACITY = 1024  # Linux's scale for a core's speed, where cores differ
_LEAST_CAPACITY_SHARE = 1 / 3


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


def _worthwhile_cpus(root: Path) -> list[int]:
    """Those that it may use, less any so slow that the others would finish a whole op during its one task."""
    capacities = {
        cpu: int(next(iter(_words(root / _CPU.format(cpu) / "cpu_capacity")), _FULL_CAPACITY))
        for cpu in os.sched_getaffinity(0)
    }
    least = max(capacities.values()) * _LEAST_CAPACITY_SHARE
    return [cpu for cpu, capacity in capacities.items() if capacity >= least]


def default_threads(root: Path = _ROOT) -> int:
    """One for each physical core: the two threads of a core share its vector units."""
    if hasattr(os, "sched_getaffinity"):
        siblings = _CPU + "/topology/thread_siblings_list"
        cores = len({(*_words(root / siblings.format(cpu)),) or cpu for cpu in _worthwhile_cpus(root)})
    else:
        cores = psutil.cpu_count(logical=False) or 1
    # A fraction of a core is left unused: a throttled thread would hold up every step.
    return max(1, int(min(cores, _cpu_quota(root))))


def memory_nodes(root: Path = _ROOT) -> list[set[int]]:
    """The CPUs that it may use, grouped by NUMA node."""
    nodes: defaultdict[str, set[int]] = defaultdict(set)
    for cpu in sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else ():
        for link in (root / _CPU.format(cpu)).glob("node[0-9]*"):
            nodes[link.name].add(cpu)
    return list(nodes.values())


def on_each_node_in_turn(work: Iterator[bool], root: Path = _ROOT) -> Iterator[bool]:
    """A page goes to the node that first reads it. Were all the weights on one, the others' memory would lie idle."""
    nodes = memory_nodes(root)
    if len(nodes) < 2:
        yield from work
        return
    for cpus in itertools.cycle(nodes):
        allowed = os.sched_getaffinity(0)
        try:
            with suppress(OSError):  # the cgroup may have lost those CPUs since
                os.sched_setaffinity(0, cpus)
            more = next(work, False)
        finally:
            os.sched_setaffinity(0, allowed)
        if not more:
            return
        yield True


def memory_limit(root: Path = _ROOT) -> int:
    limit: int = psutil.virtual_memory().total
    for folder in _cgroups(root, "memory"):
        words = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        if words and words[0].isdigit():
            limit = min(limit, int(words[0]))
    return limit
