"""The engine's own process. It saves and ends when the server hangs up or dies."""

import gc
import signal
import threading
from contextlib import suppress

from leyden.child_process import Channel, ChannelClosedError, channel_to_parent
from leyden.engine.engine import Engine
from leyden.engine.process.heartbeat import Heartbeat
from leyden.engine.process.logs import log_to_stderr
from leyden.engine.process.messages import Beat, Cancel
from leyden.engine.types import LookAhead, Output, Request
from leyden.errors import LeydenError

_IDLE_SECONDS = 0.5  # after which the engine is asked again, since a failed write to the disk falls due by itself


def _serve(engine: Engine, server: Channel) -> None:
    """Takes every waiting message before each step, and uses idle time to warm up."""
    sending = threading.Lock()

    def send(message: object) -> None:
        with sending:
            server.send(message)

    def report(outputs: list[Output]) -> None:
        send((outputs, engine.load()))

    heartbeat = Heartbeat(lambda: send(Beat()))
    while True:
        heartbeat.turns += 1
        if server.poll():
            match server.receive():
                case Request() as request:
                    engine.submit(request)
                case LookAhead() as guess:
                    engine.look_ahead(guess)
                case Cancel(request_id):
                    engine.cancel(request_id)
                    report([])  # the load has changed, and no step may follow
        elif engine.busy:
            report(engine.step())
        elif not engine.warm():
            if engine.failure:
                report([])  # which may have come about while it warmed up
            server.poll(timeout=_IDLE_SECONDS)


def main() -> None:
    log_to_stderr()
    # A signal to the whole process group is the server's to act on.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    server = channel_to_parent()
    with suppress(ChannelClosedError):
        folder, options = server.receive()
        gc.disable()  # loading makes many objects and no garbage
        try:
            engine = Engine(folder, options)
            engine.prepare_grammars()
        except LeydenError as error:
            server.send(error)
            return
        server.send(engine.info)
        gc.freeze()  # the model's thousands of objects stay for good
        gc.enable()
        with suppress(ChannelClosedError):
            _serve(engine, server)
        engine.close()


if __name__ == "__main__":
    main()
