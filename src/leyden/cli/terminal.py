"""How commands meet the terminal: its width, progress bars, and ending on a signal."""

import signal
import sys
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeVar

import typer

if TYPE_CHECKING:
    from rich.console import Console

    from leyden.progress import Progress

T = TypeVar("T")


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
    drawn = parts.Progress(
        parts.TextColumn("{task.description}", markup=False),
        parts.BarColumn(),
        parts.TaskProgressColumn(),
        parts.TimeElapsedColumn(),
        parts.TimeRemainingColumn(),
        console=console,
        transient=True,
        refresh_per_second=1,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )

    class Bars(Progress):
        def __init__(self) -> None:
            self._stage = drawn.add_task("", visible=False)
            self._step = drawn.add_task("", visible=False)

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


def _allow_many_sockets() -> None:
    import resource

    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 10_240 if most == resource.RLIM_INFINITY else most  # macOS reports no limit, and has one
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, most))


def run(work: Coroutine[Any, Any, T], interrupted: str = "Interrupted.") -> T:
    """A signal cancels the work, which then stops what it has started."""
    import asyncio

    _allow_many_sockets()  # each stream is one
    caught = signal.SIGINT

    async def main() -> T:
        task = asyncio.ensure_future(work)

        def stop(number: signal.Signals) -> None:
            nonlocal caught
            caught = number
            task.cancel()

        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup it stays ignored
            numbers.append(signal.SIGHUP)
        for number in numbers:
            asyncio.get_running_loop().add_signal_handler(number, stop, number)
        return await task

    try:
        return asyncio.run(main())
    except asyncio.CancelledError:
        print(interrupted, file=sys.stderr)
        raise typer.Exit(128 + caught) from None
