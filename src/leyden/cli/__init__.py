"""The `leyden` command. Each command imports what it needs when it runs."""

import io
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Annotated

import typer

from leyden.cli.bench import bench
from leyden.cli.chat import chat
from leyden.cli.check import check
from leyden.cli.compare import compare
from leyden.cli.connect import connect
from leyden.cli.extract import extract, worker
from leyden.cli.fit import fit
from leyden.cli.judge import judge
from leyden.cli.models import models, pull, remove, verify
from leyden.cli.profile import profile
from leyden.cli.record import record
from leyden.cli.report import report
from leyden.cli.selftest import selftest
from leyden.cli.serve import serve
from leyden.cli.services import down, install, logs, ps, recipes, restart, uninstall
from leyden.cli.up import up
from leyden.cli.vllm_flags import TakesVllmFlags
from leyden.errors import LeydenError

_PANELS: dict[str, Sequence[Callable[..., None]]] = {
    "Engine": (chat, serve, connect, profile, selftest),
    "Models": (pull, verify, models, remove, fit),
    "Hosting": (up, ps, logs, down, restart, install, uninstall, recipes),
    "Lab": (check, bench, record, compare, report),
    "Extraction": (extract, judge, worker),
}

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)
for panel, commands in _PANELS.items():
    for command in commands:
        app.command(rich_help_panel=panel, cls=TakesVllmFlags if command is serve else None)(command)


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
    if isinstance(sys.stdout, io.TextIOWrapper):  # under an ASCII locale it would raise for a name with an accent
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="leyden")
    except LeydenError as error:
        sys.exit(f"leyden: {error}")
