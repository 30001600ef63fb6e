"""leyden connect"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from leyden.cli.options import service_names
from leyden.client.connect import ClientName, Endpoint, configuration
from leyden.client.listing import served_models
from leyden.errors import LeydenError

if TYPE_CHECKING:
    from leyden.cli.addresses import Address

USUAL_URL = "http://127.0.0.1:8000"


def _the_running_server(key_file: Path | None) -> "Address":
    """What is at the usual address, or else the one service that is running."""
    import asyncio

    from leyden.cli.addresses import Address, of_a_service
    from leyden.client.http import status_of
    from leyden.runtimes.services import services

    running = [service for service in services() if service.active and service.url]
    at_the_usual_address = [service for service in running if service.url == USUAL_URL]
    if not running or (not at_the_usual_address and asyncio.run(status_of(USUAL_URL)) == 200):
        return Address(USUAL_URL, key_file)
    service, *others = at_the_usual_address or running
    if others:
        names = ", ".join(service.name for service in running)
        raise LeydenError(f"Several services are running, so choose one with --name: {names}.")
    print(f"This is for the service {service.name}.", file=sys.stderr)
    return of_a_service(service, key_file)


def connect(
    client: Annotated[ClientName, typer.Argument(case_sensitive=False)],
    url: Annotated[
        str | None, typer.Option(help="The server.", show_default=f"{USUAL_URL}, or the one running service")
    ] = None,
    api_key_file: Annotated[Path | None, typer.Option(metavar="FILE", help="A file with this client's key.")] = None,
    name: Annotated[
        str | None, typer.Option(help="A service of `leyden up`, in place of those two.", autocompletion=service_names)
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="The one to start with, or a part of its name.", show_default="the first")
    ] = None,
) -> None:
    """Print a client's configuration. Where it belongs goes to stderr."""
    from leyden.cli.addresses import address_of, of_a_service
    from leyden.hub.downloaded import listed, only_match
    from leyden.runtimes.services import find

    if name:
        address = of_a_service(find(name), api_key_file)
    else:
        address = _the_running_server(api_key_file) if url is None else address_of(url, None, api_key_file)
    models = served_models(address.url, address.target().key)
    if models is None:
        print(
            f"No server answers at {address.url}, so the model's name and context are not filled in.", file=sys.stderr
        )
        models = {model or "leyden": None}
    chosen = only_match(model, models) if model else next(iter(models), None)
    if chosen is None:
        raise LeydenError(
            f"{address.url} serves {listed(models) or 'no model'}" + (f", and no {model}." if model else ".")
        )
    if len(models) > 1 and not model:
        print(f"It starts with {chosen}; --model chooses another.", file=sys.stderr)
    key_file = address.key_file.expanduser().resolve() if address.key_file else None
    note, config = configuration(client, Endpoint(address.url, chosen, models, key_file, address.routed))
    print(note, file=sys.stderr)
    print(config)
