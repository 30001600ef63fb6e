"""Runs work on a client's grammar or schema in another process: it may recurse deeply, and has no bound on its time.

There are two lanes, so that quick work never waits long for slow work. All is tried in the quick lane first.
"""

import atexit
import os
import resource
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple, TypeVar, cast

from leyden.child_process import ChannelClosedError, ChildProcess, channel_to_parent
from leyden.errors import OverloadedError

MOST_SECONDS = 3  # of processor time
_QUICK_SECONDS = 0.15
_MOST_SLOW_JOBS = 32  # running or waiting
_SLOW_NICENESS = 5  # so that it takes little from the engine
_STACK_BYTES = 2 << 20  # less than the engine's thread has
_ENDINGS: dict[int, str] = {
    signal.SIGPROF: f"it takes over {MOST_SECONDS} seconds to compile",
    signal.SIGSEGV: "it is nested too deeply",
    signal.SIGBUS: "it is nested too deeply",
}

T = TypeVar("T")


class LimitError(Exception):
    """The work did not finish. The message says why, of the grammar."""


class _Job(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    seconds: float
    niceness: int


class _Outcome(NamedTuple):
    value: Any = None
    error: Exception | None = None
    signal: int | None = None  # that ended it before it had either


class _Lane:
    """A child that takes one job at a time. It starts with the first."""

    def __init__(self, seconds: float, niceness: int) -> None:
        self._seconds = seconds
        self._niceness = niceness
        self._lock = threading.Lock()
        self._child: ChildProcess | None = None
        atexit.register(self._stop)

    def run(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> _Outcome:
        with self._lock:
            if not (self._child and self._child.running):
                self._stop()
                self._child = ChildProcess(__name__, quiet=True, own_group=True)
            channel = self._child.channel
            try:
                channel.send((function, arguments, self._seconds, self._niceness))
                return _Outcome(*channel.receive())
            except ChannelClosedError:
                return _Outcome(signal=signal.SIGKILL)
            except BaseException:
                self._stop()  # after Ctrl-C, its answer would be taken for the next job's
                raise

    def _stop(self) -> None:
        if self._child:
            self._child.close()
            self._child = None


_quick = _Lane(_QUICK_SECONDS, niceness=0)
_slow = _Lane(MOST_SECONDS, _SLOW_NICENESS)
_slow_places = threading.Semaphore(_MOST_SLOW_JOBS)


def run_limited(function: Callable[..., T], *arguments: Any) -> T:
    """`function` must be one that can be imported by its name."""
    outcome = _quick.run(function, arguments)
    if outcome.signal == signal.SIGPROF:
        if not _slow_places.acquire(blocking=False):
            raise OverloadedError("Too many schemas and grammars that are slow to compile are waiting.")
        try:
            outcome = _slow.run(function, arguments)
        finally:
            _slow_places.release()
    if outcome.signal is not None:
        raise LimitError(_ENDINGS.get(outcome.signal, "its compiler ended without a result"))
    if isinstance(outcome.error, RecursionError):
        raise LimitError(_ENDINGS[signal.SIGSEGV])
    if outcome.error:
        raise outcome.error
    return cast(T, outcome.value)


# In a lane's child. Unpickling a job imports its modules there, once; the job runs in a fork, which may die.


def _work(job: _Job, results: Connection) -> None:
    signal.setitimer(signal.ITIMER_PROF, job.seconds)  # its signal ends this process
    try:
        outcome = _Outcome(job.function(*job.arguments))
    except Exception as error:
        outcome = _Outcome(error=error)
    results.send(tuple(outcome))


def _in_a_fork(job: _Job) -> tuple[Any, ...]:
    results, forks_end = Pipe(duplex=False)
    if (pid := os.fork()) == 0:
        try:
            os.nice(job.niceness)
            thread = threading.Thread(target=_work, args=(job, forks_end))  # only a new thread's stack can be sized
            thread.start()
            thread.join()
        finally:
            os._exit(0)
    forks_end.close()
    outcome = None
    with results, suppress(EOFError, OSError):
        outcome = results.recv()
    _, status = os.waitpid(pid, 0)
    return outcome or tuple(_Outcome(signal=os.WTERMSIG(status)))


def _serve() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    parent = channel_to_parent()
    with suppress(ChannelClosedError):
        while True:
            parent.send(_in_a_fork(_Job(*parent.receive())))


if __name__ == "__main__":
    _serve()
