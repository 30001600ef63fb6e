"""GET /status: the models, their memory, and the viewer's own requests."""

import asyncio
from contextlib import suppress

import psutil

from leyden.server.door.access import Caller
from leyden.server.roster import Roster
from leyden.server.served_model import ServedModel
from leyden.server.transport import Json


def _resident_bytes(pid: int | None) -> int | None:
    with suppress(psutil.Error):
        return psutil.Process(pid).memory_info().rss if pid else None
    return None


def _model(served: ServedModel) -> Json:
    engine = served.engine
    loaded = engine.state == "loaded"
    return {
        "id": served.name,
        "state": engine.state,
        "max_model_len": engine.info.max_model_len,
        "place": engine.info.place if loaded else None,
        "allotted_bytes": served.allotted_bytes,
        "resident_bytes": _resident_bytes(engine.pid),
        "cache_bytes": engine.load.cache_bytes if loaded else None,
    }


async def status(roster: Roster, caller: Caller, salt: str) -> Json:
    return {
        "memory_bytes": roster.memory_bytes,
        "models": [_model(served) for served in await asyncio.to_thread(roster.all)],
        "running": roster.activity.running(caller.digest, salt),
        "recent": roster.activity.recent(caller.digest, salt),
    }
