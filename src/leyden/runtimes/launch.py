"""The exact commands that start a choice's servers, and the same as a Compose file."""

import csv
import io
import json
import os
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from leyden.errors import LeydenError
from leyden.runtimes.choice import Choice, Wishes
from leyden.runtimes.docker import LABEL, own_name

_KEY_INSIDE = "/run/secrets/key"
_REFUSED = {
    "--trust-remote-code": "no remote code is ever run",
    "--api-key": "a key does not belong in a command; --api-key-file names its file",
    "--host": "give it before the --",
    "--port": "give it before the --",
}
# The choice of GPUs and the sums of memory depend on these.
_OWN_OPTIONS = dict.fromkeys(("--tensor-parallel-size", "-tp", "--tp-size", "--tp"), "--tp")
_OWN_OPTIONS |= dict.fromkeys(("--max-model-len", "--context-length", "--ctx-size", "-c"), "--max-model-len")
_PASSED_ON = ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME")  # to a container, where machines talk to each other


@dataclass(frozen=True)
class Site:
    """Where a service lives."""

    name: str
    key_file: Path
    host: str = "127.0.0.1"


@dataclass(frozen=True)
class Container:
    name: str
    service: str
    image: str
    mounts: dict[str, str]  # read-only, by the path inside
    gpus: list[str]
    devices: list[str]
    published: str | None  # None shares the host's network

    @property
    def volume(self) -> str:
        """For compiled kernels, which take minutes to make."""
        return f"{self.service}-cache"


@dataclass(frozen=True)
class Member:
    name: str
    url: str | None  # None for a machine that only follows the head
    arguments: list[str]
    env: dict[str, str]
    container: Container | None = None

    @property
    def command(self) -> list[str]:
        if not (box := self.container):
            return self.arguments
        words = ["docker", "run", "--rm", "--init", "--ipc", "host"]
        words += ["--name", box.name, "--label", f"{LABEL}={box.service}"]
        words += ["--publish", box.published] if box.published else ["--network", "host"]
        words += [word for name in _PASSED_ON * (not box.published) for word in ("--env", name)]
        words += ["--gpus", _fields(f"device={','.join(box.gpus)}")] if box.gpus else []
        words += [word for device in box.devices for word in ("--device", device)]
        for inside, outside in box.mounts.items():
            words += ["--mount", _fields("type=bind", f"source={outside}", f"target={inside}", "readonly")]
        words += ["--mount", f"type=volume,source={box.volume},target=/root/.cache"]
        words += [word for name, value in self.env.items() for word in ("--env", f"{name}={value}")]
        return [*words, "--entrypoint", self.arguments[0], box.image, *self.arguments[1:]]

    @property
    def process_env(self) -> dict[str, str]:
        return {} if self.container else self.env

    def for_a_shell(self) -> str:
        lines = [" ".join(f"{name}={shlex.quote(value)}" for name, value in self.process_env.items())]
        for word in map(shlex.quote, self.command):
            if lines[-1] and (word.startswith("--") or len(word) > 80) and len(lines[-1] + word) > 64:
                lines.append("")
            lines[-1] = f"{lines[-1]} {word}".lstrip()
        return " \\\n  ".join(lines)


def _fields(*values: str) -> str:
    """Docker reads these options as a row of CSV."""
    csv.writer(text := io.StringIO(), lineterminator="").writerow(values)
    return text.getvalue()


def url_of(host: str, port: int | str) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def check_flags(flags: Sequence[str]) -> None:
    """These programs also take a flag by its first letters, and with underscores."""
    for word in flags:
        name = word.partition("=")[0].replace("_", "-")
        if name in _OWN_OPTIONS:
            raise LeydenError(f"{name} is refused: give {_OWN_OPTIONS[name]} before the --.")
        for flag, reason in _REFUSED.items():
            if (len(name) > 4 and flag.startswith(name)) or re.search("trust.remote.code", word):
                raise LeydenError(
                    f"{name} is refused: {_REFUSED['--trust-remote-code'] if 'trust' in word else reason}."
                )


def _mounted(path: Path, mounts: dict[str, str]) -> str:
    """A snapshot in the hub's cache is links into its repository's folder, so that is what is mounted."""
    root = next((folder.parent for folder in path.parents if folder.name == "snapshots"), None)
    root = root or (path.parent if path.suffix == ".gguf" else path)
    mounts[inside := f"/models/{len(mounts) - 1}"] = str(root)
    return str(inside / path.relative_to(root))


def server(choice: Choice, wishes: Wishes, site: Site, number: int, host: str, port: int | str) -> Member:
    recipe, engine, boxed = choice.recipe, choice.recipe.engine, choice.image is not None
    mounts, own_network = {_KEY_INSIDE: str(site.key_file)}, boxed and wishes.nodes == 1
    paths = {"model": choice.model.destination(wishes.dry)} | (
        {"draft": choice.draft.destination()} if choice.draft else {}
    )
    values = {name: _mounted(path, mounts) if boxed else str(path) for name, path in paths.items()}
    values |= {"name": served_name(wishes), "host": "0.0.0.0" if own_network else host, "port": str(port)}
    values["key_file"] = _KEY_INSIDE if boxed else str(site.key_file)

    def filled(word: str) -> str:
        escape = (lambda text: json.dumps(text)[1:-1]) if word.startswith('{"') else str
        return re.sub(r"\{(\w+)\}", lambda found: escape(values[found[1]]), word)

    flags = [word for flag, rest in choice.flags.items() for word in (flag, *rest)]
    flags += ["--force"] * (wishes.force and recipe.runtime == "leyden")
    arguments = [*choice.program, *map(filled, [*shlex.split(engine.arguments), *flags]), *wishes.flags]
    if engine.key_script:
        arguments = ["sh", "-c", engine.key_script.replace("\n", " "), values["key_file"], *arguments]
    each = max(1, choice.demand.devices // wishes.nodes)
    first = 0 if choice.device.unified else number * each
    gpus = visible_gpus(first, each) if choice.device.vendor == "nvidia" else []
    env, name = engine.env | recipe.env, f"server-{number}" if wishes.replicas > 1 else "server"
    url = None if wishes.node_rank else url_of(host, port)
    if not choice.image:
        return Member(name, url, arguments, env | ({"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {}))
    published = f"{f'[{host}]' if ':' in host else host}:{port}:{port}" if own_network else None
    box = Container(
        f"{own_name(site.name)}-{number}", own_name(site.name), choice.image, mounts, gpus, recipe.devices, published
    )
    return Member(name, url, arguments, env, box)


def visible_gpus(first: int, count: int) -> list[str]:
    allowed = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.strip()]
    if allowed and len(allowed) < first + count:
        raise LeydenError(f"CUDA_VISIBLE_DEVICES allows {len(allowed)} GPUs, and {first + count} are needed.")
    return (allowed or list(map(str, range(first + count))))[first : first + count]


def served_name(wishes: Wishes) -> str:
    path = Path(wishes.model).expanduser()
    return wishes.served_name or (path.absolute().name.removesuffix(".gguf") if path.exists() else wishes.model)


def router(workers: Sequence[str], host: str, port: int, metrics_port: int) -> Member:
    """vLLM's router hashes the header x-session-id. It passes each client's key on, and holds none itself."""
    arguments = [sys.executable, "-m", "vllm_router.launch_router", "--policy", "consistent_hash"]
    options = {"host": host, "port": port, "prometheus-host": "127.0.0.1", "prometheus-port": metrics_port}
    options |= {"worker-startup-check-interval": 1, "health-check-interval-secs": 2, "log-level": "warning"}
    options |= {"cb-failure-threshold": 2, "cb-timeout-duration-secs": 10, "request-timeout-secs": 86400}
    arguments += [word for name, value in options.items() for word in (f"--{name}", str(value))]
    return Member("router", url_of(host, port), [*arguments, "--worker-urls", *workers], {})


def compose(site: Site, members: Sequence[Member]) -> str:
    import yaml

    services: dict[str, Any] = {}
    for member in members:
        if not (box := member.container):
            continue
        service: dict[str, Any] = {"image": box.image, "init": True, "ipc": "host", "restart": "unless-stopped"}
        service |= {"entrypoint": member.arguments[:1], "command": member.arguments[1:]}
        service |= {"ports": [box.published]} if box.published else {"network_mode": "host"}
        service["environment"] = member.env | dict.fromkeys(_PASSED_ON * (not box.published))
        binds = [
            {"type": "bind", "source": a, "target": b, "read_only": True}
            for b, a in box.mounts.items()
            if b != _KEY_INSIDE
        ]
        service |= {"secrets": ["key"], "volumes": [*binds, "cache:/root/.cache"]}
        if box.gpus:
            reserved = {"driver": "nvidia", "device_ids": box.gpus, "capabilities": ["gpu"]}
            service["deploy"] = {"resources": {"reservations": {"devices": [reserved]}}}
        services[member.name] = service | ({"devices": box.devices} if box.devices else {})
    if not services:
        raise LeydenError("This recipe runs a local program, so there is no Compose file for it.")
    whole = {"name": f"leyden-{site.name}".replace(".", "-"), "services": services, "volumes": {"cache": {}}}
    plain = json.loads(json.dumps(whole | {"secrets": {"key": {"file": str(site.key_file)}}}).replace("$", "$$"))
    return yaml.safe_dump(plain, sort_keys=False, width=1000)
