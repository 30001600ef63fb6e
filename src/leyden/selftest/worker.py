"""Checks in a child process, where a fault that poisons the GPU's context, or a hang, costs only that process."""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress

from leyden.backends.gpu.presence import open_device
from leyden.child_process import ChannelClosedError, ChildProcess, channel_to_parent
from leyden.errors import DeviceError
from leyden.selftest import catalogue
from leyden.selftest.results import Outcome

PATIENCE_SECONDS = 150  # for one check, with the compiling of its kernels


def run_apart(
    device: str, names: Iterator[str] | Sequence[str], seconds: float = PATIENCE_SECONDS
) -> Iterator[Outcome]:
    """After a check that ends in an error, the rest get a new process."""
    remaining = iter(names)
    for name in remaining:
        with closing(ChildProcess("leyden.selftest.worker")) as child:
            yield (outcome := _ask(child, device, name, seconds))
            while outcome.conclusive and (following := next(remaining, None)):
                yield (outcome := _ask(child, device, following, seconds))


def _ask(child: ChildProcess, device: str, name: str, seconds: float) -> Outcome:
    try:
        child.channel.send((device, name))
        if not child.channel.poll(seconds):
            return Outcome(name, False, seconds, "it did not end", conclusive=False)
        outcome: Outcome = child.channel.receive()
    except ChannelClosedError:
        return Outcome(name, False, 0, f"its process ended with status {child.wait()}", conclusive=False)
    return outcome


def main() -> None:
    parent = channel_to_parent()
    device = None
    with suppress(ChannelClosedError, KeyboardInterrupt):
        while True:
            device_name, name = parent.receive()
            try:
                device = device or open_device(device_name)
            except DeviceError as error:
                parent.send(Outcome(name, False, 0, str(error), conclusive=False))
            else:
                parent.send(*catalogue.run(device, [name]))


if __name__ == "__main__":
    main()
