"""Starting either server on a free loopback port, and watching its memory and page faults."""

import ctypes
import mmap
import os
import re
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import psutil

_START_SECONDS = 900


def _files(model: Path) -> list[Path]:
    return sorted(model.glob("*.safetensors")) if model.is_dir() else [model]


def read_through(model: Path, alone: bool = True) -> None:
    """Brings a model into the page cache; if `alone`, in place of the other models beside it."""
    for other in model.parent.iterdir() if alone else ():
        for file in _files(other) if other != model else []:
            with file.open("rb") as stream:
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    buffer = bytearray(16 << 20)
    for file in _files(model):
        with file.open("rb", buffering=0) as stream:
            while stream.readinto(buffer):
                pass


@contextmanager
def resident(model: Path) -> Iterator[None]:
    """Reads a model through, and locks it in the page cache if it may: some virtual machines reclaim idle pages."""
    read_through(model)
    with ExitStack() as stack:
        for path in _files(model):
            file = stack.enter_context(path.open("rb"))
            mapping = stack.enter_context(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
            address = np.frombuffer(mapping, np.uint8).ctypes.data
            ctypes.CDLL(None).mlock(ctypes.c_void_p(address), ctypes.c_size_t(len(mapping)))
        yield


class Server:
    def __init__(self, process: subprocess.Popen[bytes], client: httpx.Client) -> None:
        self._process, self.client = process, client
        self.peak_private_bytes, self.started = 0, time.perf_counter()
        threading.Thread(target=self._watch, daemon=True).start()

    def _proc(self, name: str) -> list[str]:
        root = psutil.Process(self._process.pid)
        return [Path(f"/proc/{process.pid}/{name}").read_text() for process in (root, *root.children())]

    def _watch(self) -> None:
        """All resident memory but mapped files, page tables included, over the server and its children."""
        while self._process.returncode is None:
            with suppress(OSError, psutil.Error):
                lines = [line.split() for status in self._proc("status") for line in status.splitlines()]
                used = sum(int(words[1]) << 10 for words in lines if words[0] in ("RssAnon:", "RssShmem:", "VmPTE:"))
                self.peak_private_bytes = max(self.peak_private_bytes, used)
            time.sleep(0.25)

    def major_faults(self) -> int:
        return sum(int(stat.rpartition(")")[2].split()[9]) for stat in self._proc("stat"))

    def metric(self, name: str) -> float:
        return float(re.search(rf"^{name}\S* (\S+)", self.client.get("/metrics").text, re.MULTILINE)[1])

    def timed(self, route: str, body: dict[str, Any]) -> tuple[float, dict[str, Any]]:
        start = time.perf_counter()
        response = self.client.post(route, json=body)
        seconds = time.perf_counter() - start
        if response.is_error:
            sys.exit(f"{route} answered {response.status_code}: {response.text[:300]}")
        return seconds, response.json()


@contextmanager
def running(command: Sequence[str | Path], log: Path) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with log.open("w") as file:
        process = subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], stdout=file, stderr=file)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=3600, trust_env=False) as client:
            server, deadline = Server(process, client), time.monotonic() + _START_SECONDS
            while True:
                with suppress(httpx.TransportError):
                    if client.get("/health").is_success:
                        break
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"{command[0]} did not start; see {log}.")
                time.sleep(0.05)
            yield server
    finally:
        process.terminate()
        process.wait()


def leyden_command(checkpoint: Path, threads: int, *flags: str, module: str = "leyden") -> list[str | Path]:
    return [sys.executable, "-m", module, "serve", checkpoint, "--threads", str(threads), *flags]


def peer_command(program: Path, gguf: Path, threads: int) -> list[str | Path]:
    """It repacks most weights into private memory anyway; unmapped, the rest cannot be paged out meanwhile."""
    return [program, "--model", gguf, "--threads", str(threads), "--offline", "--load-mode", "none"]
