"""The servers that a run starts for itself, Temporal's and the model's. One that dies is started again."""

import asyncio
import fcntl
import hashlib
import shutil
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from leyden.client.http import status_of
from leyden.client.target import Target
from leyden.errors import LeydenError
from leyden.files import home
from leyden.keys import read_or_create_key
from leyden.progress import Progress
from leyden.runtimes.process import GRACE_SECONDS, Program, StartError, free_ports

_RESTARTS = 5
_START_SECONDS = 1800


async def temporal_program() -> str:
    """From the PATH, or else the build that the SDK downloads."""
    from temporalio.testing import WorkflowEnvironment

    if found := shutil.which("temporal") or shutil.which("temporal", path=Path(sys.executable).parent):
        return found
    folder = home() / "temporal"
    if not any(folder.glob("temporal*")):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            server = await WorkflowEnvironment.start_local(download_dest_dir=str(folder))  # its only way to download
            await server.shutdown()
        except (RuntimeError, OSError) as error:
            raise LeydenError(
                f"`temporal` is not on the PATH, and cannot be downloaded ({str(error)[:200]}). "
                "Install Temporal's CLI, for one from conda-forge's temporalio-cli, or give --temporal HOST."
            ) from None
    return str(max(folder.glob("temporal*"), key=lambda path: path.stat().st_mtime))


def _lock_within(file: IO[str], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while True:
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.05)


@contextmanager
def lock_folder(folder: Path) -> Iterator[int]:
    """One command at a time. Its servers inherit the second lock, so the next waits until they have gone."""
    try:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # results hold the documents' text
        folder.mkdir(exist_ok=True)
        folder.chmod(0o700)
        command_lock = (folder / "command.lock").open("w")
        servers_lock = (folder / "servers.lock").open("w")
    except OSError as error:
        raise LeydenError(f"{folder} cannot be written: {error.strerror}.") from None
    with command_lock, servers_lock:
        if not (_lock_within(command_lock, 0) and _lock_within(servers_lock, GRACE_SECONDS + 5)):
            raise LeydenError(f"Another command is at work in {folder.parent}.")
        yield servers_lock.fileno()


@dataclass
class OwnServers:
    folder: Path
    lock: int  # a file descriptor, which each server inherits
    progress: Progress
    failure: asyncio.Future[None] = field(default_factory=lambda: asyncio.get_running_loop().create_future())

    @asynccontextmanager
    async def _kept_running(
        self, name: str, command: Sequence[str], ready: Callable[[], Awaitable[bool]]
    ) -> AsyncIterator[None]:
        def start() -> Program:
            return Program(command, self.folder / f"{name}.log", {}, None, [self.lock])

        program = start()

        async def restart_when_it_dies() -> None:
            nonlocal program
            for _ in range(_RESTARTS):
                await program.ended()
                self.progress.say(f"The {name} server is started again. {program.cause()}")
                await program.stop()
                program = start()
            await program.ended()
            if not self.failure.done():
                self.failure.set_exception(StartError(f"The {name} server keeps dying. {program.cause()}"))

        self.progress.step(f"starting the {name} server")
        keeper = None
        try:
            while not await ready():
                if program.status is not None or time.monotonic() > program.started + _START_SECONDS:
                    raise StartError(f"The {name} server did not start. {program.cause()}")
                await asyncio.sleep(0.05)
            keeper = asyncio.create_task(restart_when_it_dies())
            yield
        finally:
            if keeper:
                keeper.cancel()
                await asyncio.gather(keeper, return_exceptions=True)
            await program.stop()

    def history_key(self) -> bytes:
        return hashlib.sha256(read_or_create_key(self.folder / "history.key", quiet=True).encode()).digest()

    @asynccontextmanager
    async def temporal(self) -> AsyncIterator[str]:
        port, http, metrics = map(str, free_ports(3))
        command = [await temporal_program(), "server", "start-dev", "--headless", "--ip", "127.0.0.1", "--port", port]
        command += ["--http-port", http, "--metrics-port", metrics, "--log-level", "error"]
        # Never version 1's temporal.sqlite, whose histories are not sealed, and would be open to every user.
        command += ["--db-filename", str(self.folder / "sealed.sqlite"), "--sqlite-pragma", "journal_mode=WAL"]
        command += ["--sqlite-pragma", "synchronous=NORMAL"]  # a power cut may lose its last events, but no answer
        command += ["--dynamic-config-value", "history.transferProcessorMaxPollRPS=1000"]  # 20 would add 50 ms a task

        async def ready() -> bool:
            return bool(await status_of(f"http://127.0.0.1:{http}"))

        async with self._kept_running("Temporal", command, ready):
            yield f"127.0.0.1:{port}"

    @asynccontextmanager
    async def model(self, folder: Path, name: str, streams: int) -> AsyncIterator[Target]:
        (port,) = free_ports(1)
        key_file = self.folder / "key"
        target = Target(f"http://127.0.0.1:{port}", name, read_or_create_key(key_file, quiet=True))
        command = [sys.executable, "-m", "leyden", "serve", str(folder), "--served-model-name", name]
        command += ["--port", str(port), "--api-key-file", str(key_file), "--max-num-seqs", str(streams)]

        async def ready() -> bool:
            return await status_of(target.url) == 200

        try:
            async with self._kept_running("model", command, ready):
                yield target
        finally:
            key_file.unlink(missing_ok=True)
