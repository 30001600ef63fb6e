"""leyden connect"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from leyden.client.connect import ClientName, Endpoint, configuration, served_model
from leyden.keys import read_key


def connect(
    client: Annotated[ClientName, typer.Argument(case_sensitive=False)],
    url: Annotated[str, typer.Option(help="The server, which is asked for its model.")] = "http://127.0.0.1:8000",
    api_key_file: Annotated[Path | None, typer.Option(metavar="FILE", help="A file with this client's key.")] = None,
    name: Annotated[str | None, typer.Option(help="A service of `leyden up`, in place of those two.")] = None,
) -> None:
    """Print a client's configuration. Where it belongs goes to stderr."""
    url = url.rstrip("/").removesuffix("/v1")
    routed = False
    if name:
        from leyden.runtimes.services import find

        service = find(name)
        url = service.url or url
        api_key_file = api_key_file or service.key_file
        routed = service.routed
    served = served_model(url, read_key(api_key_file) if api_key_file else None)
    if not served:
        print(f"No server answers at {url}, so the model's name and context are not filled in.", file=sys.stderr)
    model, context = served or ("leyden", None)
    key_file = api_key_file.expanduser().resolve() if api_key_file else None
    note, config = configuration(client, Endpoint(url, model, context, key_file, routed))
    print(note, file=sys.stderr)
    print(config)
