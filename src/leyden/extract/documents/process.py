"""Reads documents in a process of their own, so that one file can neither crash a run nor keep it from stopping."""

import resource
from collections.abc import AsyncIterator, Iterable
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from leyden.child_process import AsyncChannel, ChannelClosedError, ChildProcess, channel_to_parent
from leyden.extract.documents.document import Document, ReadingOptions, UnreadableError
from leyden.extract.documents.files import read_document

MOST_MEMORY_GIB = 4


async def read_each(
    paths: Iterable[Path], options: ReadingOptions
) -> AsyncIterator[tuple[Path, Document | UnreadableError]]:
    channel: AsyncChannel | None = None
    with ExitStack() as stack:
        for path in paths:
            if channel is None:
                child = stack.enter_context(closing(ChildProcess(__name__, quiet=True, own_group=True)))
                channel = stack.enter_context(closing(await child.open_async_channel()))
            channel.send((path, options))
            try:
                outcome = await channel.receive()
            except ChannelClosedError:
                outcome = UnreadableError(f"its reader crashed, or needed more than {MOST_MEMORY_GIB} GiB")
                channel = None
            yield path, outcome


def _serve() -> None:
    with suppress(ValueError, OSError):  # not every system has this limit
        resource.setrlimit(resource.RLIMIT_DATA, (MOST_MEMORY_GIB << 30, MOST_MEMORY_GIB << 30))
    parent = channel_to_parent()
    with suppress(ChannelClosedError):
        while True:
            try:
                parent.send(read_document(*parent.receive()))
            except UnreadableError as error:
                parent.send(error)


if __name__ == "__main__":
    _serve()
