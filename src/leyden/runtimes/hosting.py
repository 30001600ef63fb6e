"""Bringing a service up and down."""

import asyncio
import shutil
import subprocess
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import psutil

from leyden.client.http import is_up
from leyden.client.target import Target
from leyden.errors import LeydenError
from leyden.files import home, write_whole
from leyden.hub.receipts import receipt_of, repository_folder
from leyden.hub.removal import remove, remove_unfinished
from leyden.hub.sources import Source
from leyden.keys import read_key, read_or_create_keys
from leyden.progress import Progress
from leyden.runtimes import docker, installation, launch, services
from leyden.runtimes.invocation import Invocation
from leyden.runtimes.launch import Member, Site
from leyden.runtimes.options import HostingOptions
from leyden.runtimes.plans import Choice
from leyden.runtimes.preflight import preflight, require_port
from leyden.runtimes.process import StartError, cause_of, free_ports, last_line
from leyden.runtimes.services import Pid, Service

_FOLLOWER_SECONDS = 5  # one that has no address counts as ready if it lives this long
_LOG_LINE_SECONDS = 3
_Started = dict[str, tuple[Member, subprocess.Popen[bytes]]]
Guard = Callable[[Target, list[str]], Awaitable[None]]  # also given the workers behind it; raises if one is broken


@dataclass(frozen=True)
class Deployment:
    options: HostingOptions
    choice: Choice | None  # None where all workers are remote, or all models are served
    site: Site
    port: int
    workers: list[str] = field(default_factory=list)  # remote ones
    invocation: Invocation | None = None
    foreground: bool = False

    @property
    def routed(self) -> bool:
        return bool(self.workers) or self.options.replicas > 1

    def members(self) -> list[Member]:
        """The router comes last."""
        options, choice, site = self.options, self.choice, self.site
        if not options.model:
            return [launch.server_of_all_models(options, site, self.port)]
        if choice and not self.routed:
            return [launch.server(choice, options, site, 0, site.host, self.port)]
        count = options.replicas
        ports = range(self.port + 1, self.port + 1 + count) if options.dry else free_ports(count)
        servers = []
        if choice:
            servers = [launch.server(choice, options, site, n, "127.0.0.1", port) for n, port in enumerate(ports)]
        workers = [*(str(server.url) for server in servers), *self.workers]
        return [*servers, launch.router(workers, site, self.port)]


def fetch(choice: Choice, note: Callable[[str, str], object]) -> None:
    """`note` is told first of each model and image that is not here yet."""
    for model in filter(None, (choice.model, choice.draft)):
        if model.source and not model.destination().exists():
            note("model", str(model.source.at(model.manifest.commit)))
        model.fetch()
    if choice.image and not docker.has_image(choice.image):
        note("image", choice.image)
        docker.pull(choice.image)


def _downloads_file(name: str) -> Path:
    """A line for each thing that a service's `up` has fetched. It outlives a start that fails."""
    return home() / "fetched" / services.folder_of(name).name


def _fetched(name: str) -> list[list[str]]:
    """Each is a kind, "model" or "image", and a name."""
    path = _downloads_file(name)
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def _note_fetched(name: str, kind: str, what: str) -> None:
    lines = [*_fetched(name), [kind, what]]
    write_whole(_downloads_file(name), "".join(" ".join(line) + "\n" for line in lines))


def gpus_of(members: list[Member]) -> list[str]:
    gpus = []
    for member in members:
        gpus += member.container.gpus if member.container else member.env.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return gpus


def _require_alive(service: Service, started: _Started) -> None:
    for name, (_, process) in started.items():
        if (status := process.poll()) is not None:
            raise StartError(cause_of(f"The {name}", status, service.log(name))) from None


async def _await_members(service: Service, started: _Started, seconds: float, progress: Progress) -> None:
    """Meanwhile it shows the last line of each one's log."""
    began = time.monotonic()

    async def is_ready(member: Member) -> bool:
        if member.url:
            return await is_up(member.url)
        return time.monotonic() >= began + _FOLLOWER_SECONDS

    shown_line, shown_at = "", 0.0
    for name, (member, _) in started.items():
        while not await is_ready(member):
            _require_alive(service, started)
            line = last_line(service.log(name))
            now = time.monotonic()
            if now > began + seconds:
                raise StartError(f"The {name} was not ready after {seconds:g} s. Its log ends: {line}")
            if line != shown_line and now > shown_at + _LOG_LINE_SECONDS:
                progress.step(f"{name}: {line[-100:]}")
                shown_line, shown_at = line, now
            await asyncio.sleep(0.1)


def _require_free(name: str) -> Service | None:
    earlier = services.read(name)
    if earlier and earlier.keeper and not earlier.keeper.process():  # it was killed, and left its servers behind
        earlier.stop()
    if earlier and earlier.active:
        raise LeydenError(
            f"{name} is already {earlier.state}; `leyden down {name}` stops it, and --name starts another."
        )
    return earlier


def _claim(deployment: Deployment) -> tuple[Service, Service | None]:
    site, options, choice = deployment.site, deployment.options, deployment.choice
    with services.claiming():
        earlier = _require_free(site.name)
        if earlier:
            earlier.stop()
        service = Service(
            name=site.name,
            model=launch.served_name(options),
            recipe=choice.recipe.name if choice else ("remote" if options.model else "leyden"),
            url=None if options.node_rank else launch.url_of(site.host, deployment.port),
            key_file=site.key_file,
            routed=deployment.routed,
            started=time.time(),
            starter=Pid.of(psutil.Process()),
            contained=bool(choice and choice.image),
            invocation=deployment.invocation,
            keeper=Pid.of(psutil.Process()) if deployment.foreground else None,
            unit=earlier.unit if earlier else None,
        )
        service.folder.mkdir(mode=0o700, exist_ok=True)
        service.rotate_logs()
        service.save()
    return service, earlier


def prepare(deployment: Deployment, warn: Callable[[str], object]) -> None:
    """Checks, and then downloads."""
    _require_free(deployment.site.name)
    require_port(deployment.site.host, deployment.port)
    if choice := deployment.choice:
        for warning in preflight(choice, gpus_of(deployment.members()), deployment.options.force):
            warn(warning)
        fetch(choice, partial(_note_fetched, deployment.site.name))


async def up(deployment: Deployment, guard: Guard | None, seconds: float, progress: Progress) -> Service:
    """If it fails, all that is left of it is what it has downloaded."""
    had_key = (services.folder_of(deployment.site.name) / "key").exists()  # a Compose file may use it
    service, earlier = _claim(deployment)
    key = ""
    try:
        key = next(iter(read_or_create_keys(service.key_file, quiet=True).values()))
        if deployment.choice and deployment.choice.recipe.runtime != "leyden":
            read_key(service.key_file)  # other runtimes know no named keys
        for url in deployment.workers:
            if not await is_up(url):
                raise LeydenError(f"The worker {url} does not answer.")
        members = deployment.members()
        started: _Started = {}
        if choice := deployment.choice:
            service.uses = [str(model.destination()) for model in (choice.model, choice.draft) if model]
        progress.step("starting")
        # A router starts once its servers are ready.
        batches = [members[:-1], members[-1:]] if deployment.routed else [members]
        for batch in batches:
            started |= {member.name: (member, service.spawn(member)) for member in batch}
            await _await_members(service, started, seconds, progress)
        service.note_children()
        service.save()
        if guard and service.url and service.model:
            behind = [*(str(member.url) for member in members[:-1]), *deployment.workers] if deployment.routed else []
            try:
                await guard(Target(service.url, service.model, key), behind)
            except LeydenError:
                await asyncio.sleep(1)  # its requests fail before it exits
                _require_alive(service, started)
                raise
        service.starter = None
        service.save()
        return service
    except BaseException as error:
        service.stop()
        if earlier:
            service.invocation = earlier.invocation  # the last that worked
        if earlier or had_key:
            service.save()
        else:
            purge_folder(service)
        if isinstance(error, LeydenError) and key:
            raise type(error)(str(error).replace(key, "[key]")) from None
        raise


def purge_folder(service: Service) -> None:
    if service.contained:
        docker.ask("volume", "rm", f"{docker.own_name(service.name)}-cache")
    shutil.rmtree(service.folder, ignore_errors=True)


def users_of(folder: str, among: list[Service]) -> list[str]:
    return [service.name for service in among if folder in service.uses]


def _remove_model(source: Source) -> str:
    receipt, root = receipt_of(source), repository_folder(source.repository)
    if receipt and (users := users_of(str(receipt.model), services.services())):
        return f"Kept {source}, since {' and '.join(users)} may use it."
    freed = remove_unfinished(root, lambda one: one.manifest.source.at(one.manifest.commit) == source)
    if receipt:
        freed += remove(receipt)
    return f"Removed {source}, which frees {freed / 1e6:,.0f} MB."


def _remove_fetched(name: str, say: Callable[[str], object]) -> None:
    for kind, what in dict.fromkeys(map(tuple, _fetched(name))):
        if kind == "image":
            removed = docker.ask("image", "rm", what) is not None  # Docker keeps one that a container uses
            say(f"{'Removed' if removed else 'Kept'} the image {what}.")
        else:
            say(_remove_model(Source.parse(what)))
    _downloads_file(name).unlink(missing_ok=True)


def down(given: str, purge: bool, say: Callable[[str], object]) -> str:
    """Gives the service's name."""
    name = services.name_for(given)
    # A start that failed leaves downloads to purge, but no service.
    service = None if purge and _fetched(name) and not services.read(name) else services.find(given)
    if service:
        name = service.name
        if purge and installation.is_installed(service):
            installation.uninstall(service)
        else:
            installation.stop(service)
        service = services.read(name)
    owner = service and (service.starter or service.keeper)
    if owner and (process := owner.process()):
        process.terminate()  # it clears up after itself
        services.wait_for_the_end_of([process], services.STOP_SECONDS + 15)
        service = services.read(name)
    if service:
        service.stop()
        if purge:
            purge_folder(service)
        else:
            service.save()
    if purge:
        _remove_fetched(name, say)
    return name
