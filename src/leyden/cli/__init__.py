"""The `leyden` command. Each command imports what it needs when it runs."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from leyden.cli.chat import chat
from leyden.cli.connect import connect
from leyden.cli.profile import profile
from leyden.cli.serve import serve
from leyden.errors import LeydenError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(chat)
app.command()(serve)
app.command()(connect)
app.command()(profile)


def _print_version(asked: bool) -> None:
    if asked:
        print("leyden", version("leyden"))
        raise typer.Exit


@app.callback()
def leyden(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Run hybrid language models on hardware you own."""


def main() -> None:
    try:
        app(prog_name="leyden")
    except LeydenError as error:
        sys.exit(f"leyden: {error}")
