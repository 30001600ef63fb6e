"""How a service was started, so that it can be started again. `leyden up`'s command line is its stable form."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, Self

from pydantic import BaseModel

from leyden.files import home

# They choose files, programs and devices. None holds a secret.
_VARIABLES = (
    "PATH", "LD_LIBRARY_PATH", "HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME", "OLLAMA_MODELS", "LEYDEN_KERNELS",
    "CUDA_VISIBLE_DEVICES", "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME", "DOCKER_HOST",
)  # fmt: skip
LEYDEN = (sys.executable, "-P", "-m", "leyden")


class Invocation(BaseModel):
    model: str | None  # None for all that are downloaded
    options: dict[str, list[str]]  # the words of each, by its flag
    flags: list[str]  # for the runtime itself
    folder: Path
    env: dict[str, str]

    @classmethod
    def here(cls, model: str | None, options: dict[str, list[str]], flags: list[str]) -> Self:
        env = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
        return cls(model=model, options=options, flags=flags, folder=Path.cwd(), env=env)

    def repeat(self, changes: dict[str, list[str]], flags: list[str]) -> NoReturn:
        """In place of this process, since libraries have read its environment by now."""
        options = [word for words in (self.options | changes).values() for word in words]
        env = {name: value for name, value in os.environ.items() if name not in _VARIABLES} | self.env
        env["LEYDEN_HOME"] = str(home())
        with suppress(OSError):  # it matters only to a program or flags with relative paths, which then say so
            os.chdir(self.folder)
        sys.stdout.flush()
        arguments = [*([self.model] if self.model else []), *(flags or self.flags)]
        os.execve(sys.executable, [*LEYDEN, "up", *options, "--", *arguments], env)
