"""One set-up under test: a server that is already running, or a command that starts one."""

import asyncio
import hashlib
import os
import re
import shlex
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from leyden.client.http import is_up
from leyden.client.target import SILENCE_SECONDS, Target, base_url
from leyden.errors import LeydenError
from leyden.keys import read_key
from leyden.lab.settings import Body, File, Name, OneOrMore, Seconds, Settings
from leyden.runtimes.process import Program, StartError, free_port, running

_SECRET = r"[\w-]*(?:key|token|secret|password)"
_SECRET_NAME = re.compile(_SECRET, re.IGNORECASE)
_SECRET_SETTING = re.compile(rf"((?<!\S)-{_SECRET}[= ]|\b{_SECRET}=)\S+", re.IGNORECASE)


@dataclass(frozen=True)
class Started:
    url: str
    program: Program | None


class Arm(Settings):
    name: Name
    url: str | None = None
    command: list[str] | None = Field(None, min_length=1)  # {port} stands for a free port
    env: dict[str, str] = Field({})
    model: str | None = None
    api_key_file: File | None = None
    extra: Body = Field({})
    weights: OneOrMore[File] | None = None  # files and folders whose hashes are recorded
    gpus: int = Field(1, ge=1)
    start_timeout: Seconds = 1800
    timeout: Seconds | None = None  # for a whole run
    silence: Seconds = SILENCE_SECONDS
    folder: File = Field(Path(), validate_default=True)  # where the command runs

    @field_validator("command", mode="before")
    @classmethod
    def _split_command(cls, command: Any) -> Any:
        return shlex.split(command.replace("\\\n", " ")) if isinstance(command, str) else command

    @model_validator(mode="after")
    def _reachable(self) -> Self:
        if not (self.url or self.command):
            raise ValueError("it needs a url or a command")
        texts = [*(self.command or ()), *self.env.values()]
        if not self.url and not any("{port}" in text for text in texts):
            raise ValueError("the command needs {port} where its port goes, or the arm a url")
        try:
            self.address(1)
        except LeydenError as error:
            raise ValueError(str(error).rstrip(".")) from None
        return self

    def address(self, port: int) -> str:
        return base_url((self.url or "127.0.0.1:{port}").replace("{port}", str(port)))

    def target(self, url: str) -> Target:
        key = read_key(self.api_key_file) if self.api_key_file else None
        return Target(url, self.model, key, self.extra, self.silence)

    def check(self) -> None:
        for path in self.weights or ():
            if not path.exists():
                raise LeydenError(f"The weights {path} of the arm {self.name} do not exist.")
        if self.api_key_file and not self.command:  # a command may create it
            read_key(self.api_key_file)

    @asynccontextmanager
    async def start(self, log: Path) -> AsyncIterator[Started]:
        """It does not wait for the server."""
        if not self.command:
            yield Started(self.address(0), None)
            return
        port = free_port()
        command = [os.path.expanduser(word).replace("{port}", str(port)) for word in self.command]  # noqa: PTH111
        env = {name: value.replace("{port}", str(port)) for name, value in self.env.items()}
        async with running(command, log, env, self.folder) as program:
            yield Started(self.address(port), program)

    async def ready(self, server: Started) -> None:
        try:
            async with asyncio.timeout(self.start_timeout):
                while not await is_up(server.url):
                    if server.program and server.program.status is not None:
                        raise StartError(server.program.cause())
                    await asyncio.sleep(0.05)
        except TimeoutError:
            raise TimeoutError(f"it was not ready after {self.start_timeout:g} s") from None

    def _secrets(self) -> Iterator[str]:
        """The values of flags, variables and fields that are named like secrets."""
        flags = [(flag, value) for flag, value in pairwise(self.command or []) if flag.startswith("-")]
        for name, value in (*flags, *self.env.items(), *self.extra.items()):
            if _SECRET_NAME.fullmatch(name) and isinstance(value, str) and value:
                is_small_number = value.isdigit() and len(value) < 6  # such as a token's id
                if not is_small_number:
                    yield value

    def without_secrets(self, text: str) -> str:
        """A record holds no key, and no home folder."""
        for secret in self._secrets():
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "[hidden]", text)
        if home := str(Path.home()).rstrip("/"):
            text = re.sub(rf"(?<![\w/]){re.escape(home)}/", "~/", text)
        return _SECRET_SETTING.sub(r"\1[hidden]", text)

    def public(self) -> dict[str, Any]:
        clean = self.without_secrets
        return {
            "arm": self.name,
            "url": self.url,
            "command": self.command and list(map(clean, self.command)),
            "env": {name: clean(value) for name, value in self.env.items()},
            "extra": {name: clean(value) if isinstance(value, str) else value for name, value in self.extra.items()},
            "gpus": self.gpus,
        }

    async def weight_hashes(self) -> dict[str, str]:
        def sha256(path: Path) -> str:
            try:
                with path.open("rb") as file:
                    return hashlib.file_digest(file, "sha256").hexdigest()
            except OSError as error:
                raise LeydenError(f"{path} cannot be read: {error.strerror}.") from None

        paths: list[Path] = []
        for path in self.weights or ():
            paths += [path] if path.is_file() else sorted(path.iterdir())
        return {path.name: await asyncio.to_thread(sha256, path) for path in paths if path.is_file()}
