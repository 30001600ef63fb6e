"""Everything that only a GPU can show, in one command that goes on after a failure and ends within its time."""

import argparse
import json
import platform
import sys
import time
from contextlib import closing, suppress
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from leyden.backends.gpu.presence import open_device
from leyden.child_process import ChannelClosedError, ChildProcess
from leyden.errors import LeydenError
from leyden.files import write_whole
from leyden.selftest import catalogue
from leyden.selftest.parallel import run_all
from leyden.selftest.results import Outcome
from leyden.selftest.verdicts import identity

_SECONDS = 450
_SECONDS_TO_BEGIN_CHECKS = 170  # and the last to begin has its own time to end
_MOST_PROCESSES = 12
_BYTES_A_PROCESS = 6 << 30


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("gpu-check", description=__doc__)
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N, or interpreter for a small rehearsal")
    parser.add_argument("--report", type=Path, default=Path("gpu-check.json"), help="default: %(default)s")
    parser.add_argument("--only", metavar="TEXT", help="only the checks with this in their name; `timings` is one")
    return parser.parse_args()


def _print_timing(name: str, figures: dict[str, Any]) -> None:
    if name == "ceilings":
        print("Ceilings: " + ", ".join(f"{kind} {rate / 1e12:.3g} T/s" for kind, rate in figures.items()), flush=True)
        return
    print(f"\n{name}: {figures['ms']:.2f} ms, {figures['tokens_per_second']:,.0f} tokens/s")
    for row in figures["ops"]:
        bound = f" {row['share_of_ceiling']:5.0%} of {row['limit']}" if "limit" in row else ""
        print(f"  {row['op']:28} {row['ms']:9.3f} ms{bound}", flush=True)


def _timings(device: str, seconds: float, into: dict[str, Any]) -> Outcome:
    began = time.monotonic()
    with closing(ChildProcess("leyden.selftest.timing")) as child, suppress(ChannelClosedError):
        child.channel.send(device)
        while child.channel.poll(max(0.0, began + seconds - time.monotonic())):
            message = child.channel.receive()
            if isinstance(message, Outcome):
                return message
            name, figures = message
            into[name] = figures
            _print_timing(name, figures)
    return Outcome("timings", False, time.monotonic() - began, "its process died or ran out of time", conclusive=False)


def check(device_name: str, path: Path, only: str | None) -> bool:
    began = time.monotonic()
    device = open_device(device_name)
    rehearsal = device_name == "interpreter"
    report: dict[str, Any] = identity(device) | {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "python": platform.python_version(),
        "only": only,
        "passed": False,
        "checks": [],
        "timings": {},
    }
    print(", ".join(f"{name} {value}" for name, value in identity(device).items()), flush=True)

    def note(outcome: Outcome) -> None:
        print(outcome, flush=True)
        report["checks"].append(asdict(outcome))
        write_whole(path, json.dumps(report, indent=1))  # as it goes, in case the whole command is ended

    # The longest first, so that they do not hold up the end.
    names = [*([] if rehearsal else catalogue.FULL_SIZE), *catalogue.SHORT]
    names = [name for name in names if (only or "") in name]
    timed = (only or "") in "timings"
    if not (names or timed):
        raise LeydenError(f"No check has {only!r} in its name.")
    processes = _MOST_PROCESSES if rehearsal else min(_MOST_PROCESSES, device.free_bytes() // _BYTES_A_PROCESS)
    for outcome in run_all(device_name, names, max(1, processes), _SECONDS_TO_BEGIN_CHECKS):
        note(outcome)
    if timed:
        note(_timings(device_name, began + _SECONDS - time.monotonic(), report["timings"]))

    failed = sum(not outcome["passed"] for outcome in report["checks"])
    report |= {"passed": not failed, "seconds": time.monotonic() - began}
    write_whole(path, json.dumps(report, indent=1))
    print(f"\n{failed} of {len(report['checks'])} failed, in {report['seconds']:.0f} s. The report is in {path}.")
    return not failed


def main() -> None:
    arguments = _arguments()
    try:
        passed = check(arguments.device, arguments.report, arguments.only)
    except LeydenError as error:
        sys.exit(f"gpu-check: {error}")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
