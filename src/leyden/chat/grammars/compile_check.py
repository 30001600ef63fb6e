"""Tries a client's grammar in a process of its own: llguidance's compiler recurses, and has no limit on its time."""

import atexit
import resource
import signal
import threading
from contextlib import suppress
from functools import lru_cache

from leyden.child_process import ChannelClosedError, ChildProcess, channel_to_parent

MOST_SECONDS = 3  # of processor time
_STACK_BYTES = 2 << 20  # less than the engine's thread has


class _CompilerProcess:
    """It starts with the first grammar, and again after one that ended it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: ChildProcess | None = None
        atexit.register(self._stop)

    def compile_error(self, grammar: str) -> str | None:
        with self._lock:
            child = self._running_child()
            try:
                child.channel.send(grammar)
                error: str = child.channel.receive()
            except ChannelClosedError:
                if child.wait() == -signal.SIGPROF:
                    return f"it takes over {MOST_SECONDS} seconds to compile"
                return "it is nested too deeply"
            except BaseException:
                self._stop()  # after Ctrl-C, its answer would be taken for the next grammar's
                raise
            return error or None

    def _running_child(self) -> ChildProcess:
        if not (self._child and self._child.running):
            self._stop()
            self._child = ChildProcess(__name__, quiet=True)
        return self._child

    def _stop(self) -> None:
        if self._child:
            self._child.close()
            self._child = None


_compiler = _CompilerProcess()


@lru_cache(32)  # an agent sends the same one every turn
def compile_error(grammar: str) -> str | None:
    """Why a grammar does not compile, or admits no text at all."""
    return _compiler.compile_error(grammar)


def _serve() -> None:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer

    parent = channel_to_parent()
    tokenizer = LLTokenizer("byte")
    with suppress(ChannelClosedError):
        while True:
            grammar = parent.receive()
            signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)  # its signal ends this process
            matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
            matcher.compute_bitmask()
            signal.setitimer(signal.ITIMER_PROF, 0)
            parent.send(matcher.get_error())


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)  # only a new thread's stack can be given a size
    threading.Thread(target=_serve).start()
