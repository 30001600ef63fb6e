"""A service in the care of the system's manager."""

import asyncio
import time
from contextlib import suppress
from pathlib import Path

from leyden.errors import LeydenError
from leyden.files import write_whole
from leyden.runtimes import services
from leyden.runtimes.managers import manager_of
from leyden.runtimes.process import StartError, cause_of
from leyden.runtimes.services import Service

_POLL_SECONDS = 0.5


def is_installed(service: Service) -> bool:
    return service.unit is not None and service.unit.exists()


def install(service: Service) -> Service:
    """The manager starts it anew. If that fails, nothing of the installation is left."""
    manager = manager_of(service.name)
    manager.require_present()
    write_whole(manager.path, manager.text())
    try:
        manager.stop()  # in case it has been installed before
        service = services.find(service.name)
        service.stop()
        service.unit = manager.path
        service.save()
        return start(service)
    except BaseException:
        _remove(service.name, manager.path)
        raise


def start(service: Service) -> Service:
    """Returns once it is ready."""
    manager = manager_of(service.name)
    manager.start()
    while True:
        time.sleep(_POLL_SECONDS)
        now = services.find(service.name)
        if now.started > service.started and now.state == "ready":
            return now
        if not manager.is_running():
            raise StartError(f"{service.name} did not start; {manager.where_it_logs} says why.")


def stop(service: Service) -> None:
    """So that the manager does not take a stop for a crash."""
    if is_installed(service):
        manager_of(service.name).stop()


def uninstall(service: Service) -> None:
    if not (service.unit and is_installed(service)):
        raise LeydenError(f"{service.name} is not installed.")
    stop(service)
    _remove(service.name, service.unit)


def _remove(name: str, unit: Path) -> None:
    with suppress(LeydenError):
        manager_of(name).stop()
    unit.unlink(missing_ok=True)
    service = services.find(name)
    service.unit = None
    service.save()


async def keep(service: Service) -> None:
    """Stays until it is cancelled, or until a member dies. Either way it leaves nothing running."""
    try:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            for member in service.members:
                if not member.leader.process():
                    raise StartError(cause_of(f"The {member.name}", member.exit_status(), service.log(member.name)))
    finally:
        service.stop()
        service.save()
