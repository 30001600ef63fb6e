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
from pathlib import Path, PurePosixPath
from typing import Any

from leyden.errors import LeydenError
from leyden.runtimes.docker import LABEL, own_name
from leyden.runtimes.invocation import LEYDEN
from leyden.runtimes.mounts import mount
from leyden.runtimes.options import HostingOptions
from leyden.runtimes.plans import Choice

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
        container = self.container
        if not container:
            return self.arguments
        words = ["docker", "run", "--rm", "--init", "--ipc", "host"]
        words += ["--name", container.name, "--label", f"{LABEL}={container.service}"]
        if container.published:
            words += ["--publish", container.published]
        else:
            words += ["--network", "host"]
            for name in _PASSED_ON:
                words += ["--env", name]
        if container.gpus:
            words += ["--gpus", _csv_row(f"device={','.join(container.gpus)}")]
        for device in container.devices:
            words += ["--device", device]
        for inside, outside in container.mounts.items():
            words += ["--mount", _csv_row("type=bind", f"source={outside}", f"target={inside}", "readonly")]
        words += ["--mount", f"type=volume,source={container.volume},target=/root/.cache"]
        for name, value in self.env.items():
            words += ["--env", f"{name}={value}"]
        return [*words, "--entrypoint", self.arguments[0], container.image, *self.arguments[1:]]

    @property
    def process_env(self) -> dict[str, str]:
        return {} if self.container else self.env

    def for_a_shell(self) -> str:
        lines = [" ".join(f"{name}={shlex.quote(value)}" for name, value in self.process_env.items())]
        for word in map(shlex.quote, self.command):
            may_begin_line = word.startswith("--") or len(word) > 80
            if lines[-1] and may_begin_line and len(lines[-1] + word) > 64:
                lines.append("")
            lines[-1] = f"{lines[-1]} {word}".lstrip()
        return " \\\n  ".join(lines)


def _csv_row(*values: str) -> str:
    """Docker reads these options as a row of CSV."""
    text = io.StringIO()
    csv.writer(text, lineterminator="").writerow(values)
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
        if re.search("trust.remote.code", word):  # also as a key in a flag's JSON
            raise LeydenError(f"{name} is refused: {_REFUSED['--trust-remote-code']}.")
        for flag, reason in _REFUSED.items():
            if len(name) > 4 and flag.startswith(name):
                raise LeydenError(f"{name} is refused: {reason}.")


def _arguments(choice: Choice, options: HostingOptions, values: dict[str, str]) -> list[str]:
    """The program and its flags, with `values` for {model}, {port} and so on."""

    def filled(word: str) -> str:
        def value(placeholder: re.Match[str]) -> str:
            text = values[placeholder[1]]
            return json.dumps(text)[1:-1] if word.startswith('{"') else text  # some flags take JSON

        return re.sub(r"\{(\w+)\}", value, word)

    spec = choice.recipe.runtime_spec
    words = shlex.split(spec.arguments)
    for flag, rest in choice.flags.items():
        words += [flag, *rest]
    if options.force and choice.recipe.runtime == "leyden":
        words.append("--force")
    arguments = [*choice.program, *map(filled, words), *options.flags]
    if spec.key_script:
        return ["sh", "-c", spec.key_script.replace("\n", " "), values["key_file"], *arguments]
    return arguments


def _gpus_of_replica(choice: Choice, options: HostingOptions, number: int) -> list[str]:
    if choice.device.vendor != "nvidia":
        return []
    each = max(1, choice.demand.devices // options.nodes)
    return visible_gpus(0 if choice.device.unified else number * each, each)


def server(choice: Choice, options: HostingOptions, site: Site, number: int, host: str, port: int | str) -> Member:
    """Replica `number` of a service, as a local program or a container."""
    recipe = choice.recipe
    name = f"server-{number}" if options.replicas > 1 else "server"
    url = None if options.node_rank else url_of(host, port)
    env = recipe.runtime_spec.env | recipe.env
    gpus = _gpus_of_replica(choice, options, number)
    paths = {"model": choice.model.destination(options.dry)}
    if choice.draft:
        paths["draft"] = choice.draft.destination()
    if choice.recipe.runtime_spec.side_file in choice.flags and (side_file := choice.model.side_file()):
        paths["side_file"] = side_file
    values = {"name": served_name(options), "host": host, "port": str(port)}

    if not choice.image:
        values["key_file"] = str(site.key_file)
        values |= {role: str(path) for role, path in paths.items()}
        if gpus:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        return Member(name, url, _arguments(choice, options, values), env)

    mounts = {_KEY_INSIDE: str(site.key_file)}
    values["key_file"] = _KEY_INSIDE
    for place, (role, path) in enumerate(paths.items()):
        values[role] = mount(path, PurePosixPath(f"/models/{place}"), mounts)
    published = None
    if options.nodes == 1:  # several machines need the host's network
        values["host"] = "0.0.0.0"
        published = f"[{host}]:{port}:{port}" if ":" in host else f"{host}:{port}:{port}"
    service = own_name(site.name)
    container = Container(f"{service}-{number}", service, choice.image, mounts, gpus, recipe.devices, published)
    return Member(name, url, _arguments(choice, options, values), env, container)


def visible_gpus(first: int, count: int) -> list[str]:
    allowed = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.strip()]
    if allowed and len(allowed) < first + count:
        raise LeydenError(f"CUDA_VISIBLE_DEVICES allows {len(allowed)} GPUs, and {first + count} are needed.")
    if allowed:
        return allowed[first : first + count]
    return [str(number) for number in range(first, first + count)]


def served_name(options: HostingOptions) -> str:
    if not options.model:
        return ""
    path = Path(options.model).expanduser()
    return options.served_name or (path.absolute().name.removesuffix(".gguf") if path.exists() else options.model)


def server_of_all_models(options: HostingOptions, site: Site, port: int) -> Member:
    settings = {
        "--host": site.host,
        "--port": port,
        "--api-key-file": site.key_file,
        "--max-model-len": options.context,
        "--max-num-seqs": options.concurrency,
        "--speculate": options.speculate,
        "--kv-cache-dtype": options.kv_cache_dtype,
        "--threads": options.threads,
    }
    words = [str(word) for flag, value in settings.items() if value for word in (flag, value)]
    return Member("server", url_of(site.host, port), [*LEYDEN, "serve", *words, *options.flags], {})


def router(workers: Sequence[str], site: Site, port: int) -> Member:
    arguments = [
        sys.executable,
        "-P",
        "-m",
        "leyden.server.replicas.router",
        site.host,
        str(port),
        str(site.key_file),
        *workers,
    ]
    return Member("router", url_of(site.host, port), arguments, {})


def _compose_service(member: Member, container: Container) -> dict[str, Any]:
    service: dict[str, Any] = {
        "image": container.image,
        "init": True,
        "ipc": "host",
        "restart": "unless-stopped",
        "entrypoint": member.arguments[:1],
        "command": member.arguments[1:],
    }
    if container.published:
        service["ports"] = [container.published]
        service["environment"] = member.env
    else:
        service["network_mode"] = "host"
        service["environment"] = member.env | dict.fromkeys(_PASSED_ON)
    binds = [
        {"type": "bind", "source": outside, "target": inside, "read_only": True}
        for inside, outside in container.mounts.items()
        if inside != _KEY_INSIDE
    ]
    service["secrets"] = ["key"]
    service["volumes"] = [*binds, "cache:/root/.cache"]
    if container.gpus:
        reserved = {"driver": "nvidia", "device_ids": container.gpus, "capabilities": ["gpu"]}
        service["deploy"] = {"resources": {"reservations": {"devices": [reserved]}}}
    if container.devices:
        service["devices"] = container.devices
    return service


def compose(site: Site, members: Sequence[Member]) -> str:
    import yaml

    services = {member.name: _compose_service(member, member.container) for member in members if member.container}
    if not services:
        raise LeydenError("This recipe runs a local program, so there is no Compose file for it.")
    document = {
        "name": f"leyden-{site.name}".replace(".", "-"),
        "services": services,
        "volumes": {"cache": {}},
        "secrets": {"key": {"file": str(site.key_file)}},
    }
    escaped = json.loads(json.dumps(document).replace("$", "$$"))  # Compose would expand variables
    return yaml.safe_dump(escaped, sort_keys=False, width=1000)
