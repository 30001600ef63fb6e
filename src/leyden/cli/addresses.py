"""Which running server a command is meant for."""

from dataclasses import dataclass
from pathlib import Path

import typer

from leyden.client.target import Target, base_url
from leyden.errors import LeydenError
from leyden.keys import read_key
from leyden.runtimes import services
from leyden.runtimes.services import Service


@dataclass(frozen=True)
class Address:
    url: str
    key_file: Path | None = None
    routed: bool = False

    def target(self, model: str | None = None) -> Target:
        return Target(self.url, model, read_key(self.key_file) if self.key_file else None)


def of_a_service(service: Service, key_file: Path | None = None) -> Address:
    if not service.url:
        raise LeydenError(f"{service.name} only follows its head, which has the address.")
    return Address(service.url, key_file or service.key_file, service.routed)


def address_of(url: str | None, name: str | None, key_file: Path | None) -> Address:
    """Of a service that is running, or as it is given. A service's key goes to no address but its own."""
    if name is None:
        return Address(base_url(str(url)), key_file)
    if url is not None:
        raise typer.BadParameter("it contradicts --name.", param_hint="--url")
    service = services.find(name)
    if not service.active:
        raise LeydenError(f"{service.name} has {service.state}; `leyden up {service.name}` starts it again.")
    return of_a_service(service, key_file)
