"""A mapped file that is cut short under its readers. Each case has a process of its own, which SIGBUS may end."""

import signal
import subprocess
import sys
import textwrap

import numpy as np
import pytest

from leyden.backends.cpu import _kernels

PRELUDE = """
import faulthandler, importlib.util, mmap, os, resource, signal, sys, threading
import numpy as np

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
spec = importlib.util.spec_from_file_location("_kernels", sys.argv[1])
kernels = importlib.util.module_from_spec(spec)
spec.loader.exec_module(kernels)
PAGE = mmap.PAGESIZE

def mapped(name, pages=8):
    with open(name, "wb") as file:
        file.write(b"\\1" * pages * PAGE)
    return np.memmap(name, np.uint8, "r")
"""


@pytest.fixture
def run(tmp_path):
    def run(script, status=0):
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script), _kernels.__file__]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
        assert result.returncode == status, result.stderr
        return result

    return run


def test_lost_pages_read_as_zeros_and_only_their_guards_are_told(run):
    run("""
        files = [mapped(str(n)) for n in range(300)]
        guards = [kernels.MappingGuard(data[100:-100]) for data in files]
        del guards[200:250]
        os.truncate("7", 2 * PAGE)
        assert files[7][100 : 2 * PAGE].all() and not guards[7].faulted
        assert files[7][100:-100].sum() == 2 * PAGE - 100
        assert all(data.all() for data in files[8:])
        assert [n for n, guard in enumerate(guards) if guard.faulted] == [7]

        os.truncate("8", 0)
        assert files[8][100] == 0 and guards[8].faulted
    """)


def test_guards_that_share_a_page_are_both_told(run):
    run("""
        data = mapped("weights")
        first, second = kernels.MappingGuard(data[: PAGE + 9]), kernels.MappingGuard(data[PAGE + 9 :])
        os.truncate("weights", 0)
        assert data[0] == 0 and data[PAGE + 9] == 0
        assert first.faulted and second.faulted
    """)


def test_kernels_go_on_in_every_thread_while_other_guards_come_and_go(run):
    run("""
        def serve(name):
            cpu, x, y = kernels.Cpu(kernels.tiers()[0], 3, False), np.ones((1, 64), "f"), np.ones((1, PAGE), "f")
            for _ in range(20):
                data = mapped(name, 256)
                guard = kernels.MappingGuard(data)
                os.truncate(name, 0)
                cpu.linear(x, kernels.Matrix(kernels.Format.F32, data.reshape(-1, 256), None, 1), y)
                outcomes.append(guard.faulted and not y.any())

        outcomes = []
        threads = [threading.Thread(target=serve, args=[name]) for name in "abc"]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert outcomes == [True] * 60
    """)


@pytest.mark.skipif(sys.platform != "linux", reason="it counts mappings in /proc")
def test_scattered_faults_in_a_large_file_add_one_mapping(run):
    run("""
        def mappings():
            ranges = [line.split()[0].split("-") for line in open("/proc/self/maps")]
            return sum(int(begin, 16) < start + len(data) and int(end, 16) > start for begin, end in ranges)

        with open("sparse", "wb") as file:
            file.truncate(20 << 30)
        data = np.memmap("sparse", np.uint8, "r")
        start, guard = data.ctypes.data, kernels.MappingGuard(data)
        os.truncate("sparse", 0)
        assert not any(data[at] for at in range(len(data) - 1, 0, -(8 << 20)))  # backwards, so that each read faults
        assert guard.faulted and mappings() == 2
    """)


def test_a_guard_keeps_its_mapping_alive(run):
    run("""
        import weakref

        data = mapped("weights")
        guard, alive = kernels.MappingGuard(data), weakref.ref(data)
        del data
        assert alive() is not None
        del guard
        assert alive() is None
    """)


@pytest.mark.parametrize(
    "fault",
    ["other[0]", "data[0]", "del guard; data[3 * PAGE]", "os.kill(os.getpid(), signal.SIGBUS)"],
    ids=["another file", "outside the range", "after the guard", "sent"],
)
@pytest.mark.parametrize("faulthandler", ["never", "before", "between guards"])
def test_any_other_bus_error_ends_the_process_as_it_did(run, fault, faulthandler):
    script = f"""
        data, other = mapped("weights"), mapped("other")
        if {faulthandler == "between guards"}:
            earlier = kernels.MappingGuard(data[PAGE : 2 * PAGE])
        if {faulthandler != "never"}:
            faulthandler.enable()
        guard = kernels.MappingGuard(data[PAGE:])
        os.truncate("weights", 0)
        os.truncate("other", 0)
        print(data[4 * PAGE], flush=True)
        {fault}
    """
    result = run(script, -signal.SIGBUS)
    assert result.stdout == "0\n"
    assert result.stderr.count("Fatal Python error: Bus error") == (0 if faulthandler == "never" else 1)


def test_a_handler_that_returns_keeps_getting_its_signals(run):
    run("""
        received = []
        signal.signal(signal.SIGBUS, lambda number, frame: received.append(number))
        data = mapped("weights")
        guard = kernels.MappingGuard(data)
        signal.raise_signal(signal.SIGBUS)
        signal.raise_signal(signal.SIGBUS)
        os.truncate("weights", 0)
        assert len(received) == 2 and data[0] == 0 and guard.faulted
    """)


@pytest.mark.parametrize("array", [np.zeros(8, np.uint8)[::2], np.zeros(8, np.int8), np.zeros((2, 4), np.uint8)])
def test_an_array_that_would_have_to_be_copied_is_refused(array):
    with pytest.raises(TypeError):
        _kernels.MappingGuard(array)
