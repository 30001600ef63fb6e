"""Tries a client's grammar in a process of its own: llguidance's compiler recurses, and has no limit on its time."""

import atexit
import json
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from functools import lru_cache

MOST_SECONDS = 3  # of processor time
_STACK_BYTES = 2 << 20  # less than the engine's thread has


class _Judge:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        atexit.register(self._end)

    def __call__(self, grammar: str) -> str | None:
        with self._lock:
            if not self._process or self._process.poll() is not None:
                self._end()
                command = [sys.executable, "-P", "-m", __name__]
                self._process = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
                )
            process = self._process
            assert process.stdin
            assert process.stdout
            with suppress(OSError, ValueError):
                print(json.dumps(grammar), file=process.stdin, flush=True)
                return str(json.loads(process.stdout.readline())) or None
            slow = process.wait() == -signal.SIGPROF
            return f"it takes over {MOST_SECONDS} seconds to compile" if slow else "it is nested too deeply"

    def _end(self) -> None:
        if self._process:
            self._process.kill()
            with suppress(OSError), self._process:
                self._process = None


_judge = _Judge()


@lru_cache(32)  # an agent sends the same one every turn
def flaw(grammar: str) -> str | None:
    """Why a grammar does not compile, or admits no text at all."""
    return _judge(grammar)


def _serve() -> None:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer

    tokenizer = LLTokenizer("byte")
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
        matcher = LLMatcher(tokenizer, json.loads(line), log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()
        print(json.dumps(matcher.get_error()), flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve).start()
