"""The self-test's verdict on a GPU, remembered until the GPU, its driver or the kernels change."""

import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from leyden.backends.gpu.devices.base import RealDevice
from leyden.backends.gpu.identity import kernel_digest
from leyden.errors import LeydenError
from leyden.files import home, write_whole
from leyden.selftest import catalogue
from leyden.selftest.parallel import run_all
from leyden.selftest.results import Outcome

_MOST_PROCESSES = 4
_BYTES_A_PROCESS = 2 << 30  # of the GPU's memory: mostly the driver's context
log = logging.getLogger(__name__)


def identity(device: RealDevice) -> dict[str, str]:
    return {"gpu": device.model, "driver": device.driver(), "arithmetic": device.arithmetic, "kernels": kernel_digest()}


def self_test(device: RealDevice, name: str) -> Iterator[Outcome]:
    processes = max(1, min(_MOST_PROCESSES, device.free_bytes() // _BYTES_A_PROCESS))
    return run_all(name, list(catalogue.SHORT), processes)


def remember(device: RealDevice, outcomes: Sequence[Outcome]) -> None:
    """Not if an error left it open, as when another program had the GPU's memory."""
    failed = [outcome for outcome in outcomes if not outcome.passed]
    if failed and not any(outcome.conclusive for outcome in failed):
        return
    with suppress(LeydenError):  # then it is run again next time
        write_whole(_path(device), json.dumps(identity(device) | {"failed": [outcome.name for outcome in failed]}))


def objection(device: RealDevice, name: str) -> str | None:
    """None if it passes. The self-test is run only if its verdict is not remembered."""
    try:
        failed = json.loads(_path(device).read_text())["failed"]
    except (OSError, ValueError, KeyError, TypeError):
        log.warning("Testing the kernels on the %s. This takes a few minutes, and is done only once.", device.model)
        outcomes = []
        for outcome in self_test(device, name):
            outcomes.append(outcome)
            if not outcome.passed:
                break
        remember(device, outcomes)
        failed = [outcome.name for outcome in outcomes if not outcome.passed]
    return f"the {device.model} failed the self-test of {failed[0]}; `leyden selftest` says more" if failed else None


def _path(device: RealDevice) -> Path:
    key = hashlib.sha256(json.dumps(identity(device)).encode()).hexdigest()[:16]
    return home() / "selftest" / f"{key}.json"
