"""What the lab's commands share: their options, their progress bars, and how they end on a signal."""

import signal
import sys
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

if TYPE_CHECKING:
    from rich.console import Console

    from leyden.lab.workloads import Workload
    from leyden.progress import Progress

T = TypeVar("T")
RESULTS = Path("leyden-lab")

Url = Annotated[str, typer.Argument(metavar="URL", help="Any OpenAI-compatible server.")]
ServedModel = Annotated[str | None, typer.Option(help="Its name in the API.", show_default="the only one served")]
KeyFile = Annotated[Path | None, typer.Option(metavar="FILE", help="The server's key.")]
Output = Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder of records.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Extra = Annotated[str | None, typer.Option(metavar="JSON", help="Fields to lay over every request.")]
Silence = Annotated[
    float, typer.Option(min=0.1, max=1e6, metavar="SECONDS", help="The longest wait for a reply's next byte.")
]


def json_object(text: str | None, flag: str) -> dict[str, Any]:
    import json

    try:
        if isinstance(value := json.loads(text or "{}"), dict):
            return value
    except (ValueError, RecursionError):
        pass
    raise typer.BadParameter("it must be a JSON object.", param_hint=flag)


def listed(values: list[str] | None) -> list[str] | None:
    """An option may be repeated, or list its values with commas."""
    return [part.strip() for value in values or () for part in value.split(",") if part.strip()] or None


def workload_kinds() -> "dict[str, type[Workload]]":
    from leyden.extract.workload import Extract
    from leyden.lab.workloads import KINDS

    return KINDS | {Extract.kind: Extract}


def screen() -> "Console":
    from rich.console import Console

    return Console(highlight=False, width=None if sys.stdout.isatty() else 160)


@contextmanager
def bars() -> Iterator["Progress"]:
    """On stderr. Where that is no terminal, each step is a line."""
    import rich.progress as parts
    from rich.console import Console

    from leyden.lab.report.text import printable
    from leyden.progress import Progress

    console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)
    columns = (parts.TextColumn("{task.description}", markup=False), parts.BarColumn(), parts.TaskProgressColumn())
    drawn = parts.Progress(
        *columns, parts.TimeElapsedColumn(), parts.TimeRemainingColumn(), console=console, transient=True,
        refresh_per_second=1, redirect_stdout=False, disable=not console.is_terminal,
    )  # fmt: skip

    class Bars(Progress):
        def __init__(self) -> None:
            self._stage, self._step = drawn.add_task("", visible=False), drawn.add_task("", visible=False)

        def stage(self, text: str, done: int, total: int) -> None:
            drawn.update(self._stage, description=printable(text), completed=done, total=total, visible=True)
            if not console.is_terminal:
                self.say(f"[{done + 1}/{total}] {text}")

        def step(self, text: str, total: int | None = None) -> None:
            drawn.remove_task(self._step)
            self._step = drawn.add_task(printable(text), total=total)
            if not console.is_terminal:
                self.say(f"  {text}")

        def advance(self) -> None:
            drawn.advance(self._step)

        def say(self, text: str) -> None:
            console.print(printable(text))

    with drawn:
        yield Bars()


def run(work: Coroutine[Any, Any, T], interrupted: str = "Interrupted.") -> T:
    """A signal cancels the work, which then stops what it has started."""
    import asyncio
    import resource
    from contextlib import suppress

    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # each stream is a socket; macOS reports no limit, and has one
        resource.setrlimit(resource.RLIMIT_NOFILE, (10_240 if most == resource.RLIM_INFINITY else most, most))
    caught = [signal.SIGINT]

    async def main() -> T:
        task = asyncio.ensure_future(work)

        def stop(number: signal.Signals) -> None:
            caught.append(number)
            task.cancel()

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                asyncio.get_running_loop().add_signal_handler(number, stop, number)
        return await task

    try:
        return asyncio.run(main())
    except asyncio.CancelledError:
        print(interrupted, file=sys.stderr)
        raise typer.Exit(128 + caught[-1]) from None
