"""A program in a process group of its own, which ends with this process however that ends."""

import asyncio
import os
import random
import re
import signal
import socket
import subprocess
import threading
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import psutil

from leyden.errors import LeydenError

GRACE_SECONDS = 30
# Below those that the system hands out: any other program could be given one of those before ours has bound it.
_PORTS = range(15_000, 30_000)
# Its standard input closes when its parent dies.
_WATCHDOG = f'read _; kill -s TERM -- "-$0" || exit; sleep {GRACE_SECONDS}; kill -s KILL -- "-$0"'
_MENTIONS_ERROR = re.compile(r"error|exception|failed|fatal|out of memory|not found|no such|^leyden:", re.IGNORECASE)
_STATES_ERROR = re.compile(r"\b\w+(Error|Exception): |^leyden: |: error: ")
_ONLY_ANNOUNCES_EXIT = re.compile("root cause above|exiting due to|Received sigquit")
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class StartError(LeydenError):
    """A program could not be started, or ended before its work was done."""


def free_ports(count: int) -> list[int]:
    ports: list[int] = []
    for port in random.SystemRandom().sample(_PORTS, len(_PORTS)):
        if len(ports) == count:
            return ports
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.append(port)
    raise StartError(f"There are no {count} free ports from {_PORTS[0]} to {_PORTS[-1]}.")


def free_port() -> int:
    return free_ports(1)[0]


def _last_lines(log: Path) -> list[str]:
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - (1 << 16)))
            text = _ESCAPES.sub("", file.read().decode(errors="replace"))
    except OSError:
        return []
    return [line for line in map(str.strip, text.splitlines()) if line]


def last_line(log: Path) -> str:
    return "".join(_last_lines(log)[-1:])


def cause_of(name: str, status: int, log: Path) -> str:
    """With the line of its log that most likely says why it ended: the last ones often just say that it did."""
    how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
    if status in (-signal.SIGKILL, 128 + signal.SIGKILL):
        how += ", as it is when memory runs out"
    lines = [line for line in _last_lines(log) if not _ONLY_ANNOUNCES_EXIT.search(line)]
    if not lines:
        return f"{name} {how}."
    stated = [line for line in lines if _STATES_ERROR.search(line)]
    mentioned = [line for line in lines if _MENTIONS_ERROR.search(line)]
    chosen = stated[-1:] or mentioned[-3:] or lines[-1:]
    return f"{name} {how}: {' / '.join(chosen)[-600:]}"


def memory_of(process: psutil.Process) -> tuple[int, int]:
    """Bytes in RAM and swap: all of them, and those that are not mapped files."""
    try:
        lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    except OSError:
        resident = process.memory_info().rss
        return resident, resident
    sizes = {words[0]: int(words[1]) << 10 for words in map(str.split, lines) if words[-1] == "kB"}
    private = sum(sizes.get(name, 0) for name in ("RssAnon:", "RssShmem:", "VmSwap:", "VmPTE:"))
    return private + sizes.get("RssFile:", 0), private


class Program:
    def __init__(
        self,
        command: Sequence[str],
        log: Path,
        env: Mapping[str, str],
        folder: Path | None,
        inherited: Sequence[int] = (),
    ) -> None:
        self.name = Path(command[0]).name
        self.log = log
        self.started = time.monotonic()
        self.peak_bytes = self.peak_private_bytes = 0
        try:
            log.parent.mkdir(parents=True, exist_ok=True)
            with log.open("wb") as file:
                self._process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=file, stderr=file,
                    env=os.environ | dict(env), cwd=folder, start_new_session=True, pass_fds=inherited,
                )  # fmt: skip
        except (OSError, ValueError) as error:
            raise StartError(f"{command[0]} cannot be started: {getattr(error, 'strerror', error)}.") from None
        self.pid = self._process.pid
        self._watchdog = subprocess.Popen(
            ["sh", "-c", _WATCHDOG, str(self.pid)],
            stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True,
        )  # fmt: skip
        self._stopping = threading.Event()
        threading.Thread(target=self._watch_memory, daemon=True).start()

    def tree(self) -> list[psutil.Process]:
        try:
            root = psutil.Process(self.pid)
            return [root, *root.children(recursive=True)]
        except psutil.Error:
            return []

    def _watch_memory(self) -> None:
        while not self._stopping.wait(0.25):
            self.note_memory()

    def note_memory(self) -> None:
        with suppress(psutil.Error):
            sizes = list(map(memory_of, self.tree()))
            self.peak_bytes = max(self.peak_bytes, sum(whole for whole, _ in sizes))
            self.peak_private_bytes = max(self.peak_private_bytes, sum(private for _, private in sizes))

    @property
    def status(self) -> int | None:
        return self._process.poll()

    async def ended(self) -> int:
        while (status := self.status) is None:
            await asyncio.sleep(0.1)
        return status

    def cause(self) -> str:
        return cause_of(self.name, self.status or 0, self.log)

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)

    async def stop(self) -> None:
        """Asks, and then insists. It returns when the whole tree has given its memory back."""
        self._stopping.set()
        tree = self.tree() if self.status is None else []
        self._signal(signal.SIGTERM)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(GRACE_SECONDS):
                    while self.status is None or any(map(is_alive, tree)):
                        await asyncio.sleep(0.02)
        finally:
            self._signal(signal.SIGKILL)
            for process in tree:  # some leave the group
                with suppress(psutil.Error):
                    process.kill()
            self._process.wait()
            self._watchdog.kill()
            self._watchdog.communicate()


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


@asynccontextmanager
async def running(
    command: Sequence[str], log: Path, env: Mapping[str, str] | None = None, folder: Path | None = None
) -> AsyncIterator[Program]:
    program = Program(command, log, env or {}, folder)
    try:
        yield program
    finally:
        await program.stop()
