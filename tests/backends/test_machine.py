import os
import time

import numpy as np
import psutil
import pytest

from leyden.backends import machine
from leyden.backends.cpu.backend import CpuBackend
from leyden.backends.host import HostStore
from leyden.errors import LeydenError


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path

    return write


def test_threads_follow_affinity_and_count_each_core_once(root):
    assert machine.default_threads(root({})) == 8
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    assert machine.default_threads(root({siblings.format(n): f"{n % 4},{n % 4 + 4}\n" for n in range(8)})) == 4


@pytest.mark.parametrize(("capacity", "threads"), [(600, 8), (280, 4)])
def test_efficiency_cores_count_unless_they_are_very_slow(root, capacity, threads):
    files = {f"sys/devices/system/cpu/cpu{n}/cpu_capacity": f"{1024 if n >= 4 else capacity}\n" for n in range(8)}
    assert machine.default_threads(root(files)) == threads


def test_weights_are_first_read_from_each_memory_node_in_turn(tmp_path):
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
    if len(allowed) < 2:
        pytest.skip("it takes two CPUs to stand for two nodes")
    first, others = {min(allowed)}, allowed - {min(allowed)}
    for cpu in allowed:
        (tmp_path / f"sys/devices/system/cpu/cpu{cpu}/node{int(cpu in others)}").mkdir(parents=True)
    read_on = []

    def work():
        for _ in range(3):
            read_on.append(os.sched_getaffinity(0))
            yield True

    assert [os.sched_getaffinity(0) for _ in machine.on_each_node_in_turn(work(), tmp_path)] == [allowed] * 3
    assert read_on == [first, others, first]


def test_a_limit_on_any_ancestor_cgroup_binds(root):
    files = {
        "proc/self/cgroup": "0::/a/b\n",
        "sys/fs/cgroup/a/cpu.max": "350000 100000\n",
        "sys/fs/cgroup/a/b/cpu.max": "max 100000\n",
        "sys/fs/cgroup/a/memory.max": "max\n",
        "sys/fs/cgroup/a/b/memory.max": "123456789\n",
    }
    assert (machine.default_threads(root(files)), machine.memory_limit(root(files))) == (3, 123456789)


@pytest.mark.parametrize(("quota", "threads"), [(50000, 1), (-1, 8)])
def test_version_1_cgroups_seen_from_a_container(root, quota, threads):
    files = {
        "proc/self/cgroup": "4:memory:/docker/1f\n2:cpu,cpuacct:/docker/1f\n",
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": f"{quota}\n",
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000000\n",
    }
    assert (machine.default_threads(root(files)), machine.memory_limit(root(files))) == (threads, 1000000)


def test_an_idle_pool_uses_no_cpu_and_wakes_again():
    process = psutil.Process()
    before = {thread.id for thread in process.threads()}
    ops, x = CpuBackend(4), np.full((512, 1024), 3, np.float32)

    def seconds():
        return {t.id: t.user_time + t.system_time for t in process.threads() if t.id not in before}

    ops.relu2(x)
    time.sleep(0.1)
    resting = seconds()
    time.sleep(0.3)
    assert len(resting) == 3
    assert seconds() == resting
    assert (ops.relu2(x) == 9).all()


def test_a_store_takes_memory_only_for_blocks_in_use():
    process, store = psutil.Process(), HostStore(32, [40 << 20, 24 << 20])
    empty = process.memory_info().rss
    store.part(0)[3] = store.part(1)[3] = 1
    assert 60 << 20 < process.memory_info().rss - empty < 70 << 20
    store.discard(3)
    assert process.memory_info().rss - empty < 4 << 20


def test_an_unknown_tier_is_refused_with_those_on_offer():
    with pytest.raises(LeydenError, match=r"'sse9'.*portable"):
        CpuBackend(1, "sse9")
