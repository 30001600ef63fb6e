"""leyden selftest"""

import json
from dataclasses import asdict
from typing import Annotated, Any

import typer

from leyden.cli.lab_options import AsJson
from leyden.errors import LeydenError


def _run(device_name: str, quiet: bool) -> dict[str, Any]:
    from leyden.backends.gpu import presence
    from leyden.selftest import verdicts

    presence.check_name(device_name)
    if device_name == "cpu":
        raise LeydenError("The self-test is of the GPU's kernels: pass --device cuda, or --device interpreter.")
    if device_name == "auto":
        if reason := presence.why_no_gpu():
            raise LeydenError(f"There is nothing to test: {reason}. --device interpreter and --compile need no GPU.")
        device_name = "cuda"
    device = presence.open_device(device_name)
    identity = verdicts.identity(device)
    if not quiet:
        print(", ".join(f"{name} {value}" for name, value in identity.items()), flush=True)
    outcomes = []
    for outcome in verdicts.self_test(device, device_name):
        outcomes.append(outcome)
        if not quiet:
            print(outcome, flush=True)
    verdicts.remember(device, outcomes)
    failed = sum(not outcome.passed for outcome in outcomes)
    if not quiet:
        print(f"{failed} of {len(outcomes)} checks failed." if failed else f"All {len(outcomes)} checks passed.")
    return identity | {"passed": not failed, "checks": [asdict(outcome) for outcome in outcomes]}


def _compile(target_name: str, quiet: bool) -> dict[str, Any]:
    from leyden.backends.gpu import presence
    from leyden.backends.gpu.devices.base import TARGETS
    from leyden.backends.gpu.identity import kernel_digest

    if target_name not in TARGETS:
        raise LeydenError(f"The target {target_name} is not known; there are {', '.join(TARGETS)}.")
    presence.require_triton()
    from leyden.selftest import compiling, variants

    def show(line: str) -> None:
        if not quiet:
            print(line, flush=True)

    target = TARGETS[target_name]
    launches = variants.variants(target)
    show(f"{'Kernel':20} {'Registers':>9} {'Spilled':>7} {'Shared':>7} {'A weight':>8}  {'Matrix':8} Variant")
    kernels = []
    problems = []
    for kernel in compiling.compile_all(target, launches):
        kernels.append(kernel)
        problems += [f"{kernel.kernel} ({kernel.variant}): {problem}" for problem in kernel.problems]
        if made := kernel.binary:
            a_weight = f"{made.instructions_a_weight:.2f}" if made.instructions_a_weight else ""
            figures = f"{made.registers:9} {made.spilled_bytes:7} {made.shared_bytes:7} {a_weight:>8}"
            show(f"{kernel.kernel:20} {figures}  {','.join(made.matrix_instructions):8} {kernel.variant}")

    problems += compiling.disagreements(launches, kernels)
    launches_a_token = variants.launches_a_token(target)
    if launches_a_token > compiling.MOST_LAUNCHES_A_TOKEN:
        problems.append(f"a token of Lightning may take {compiling.MOST_LAUNCHES_A_TOKEN} launches")
    show(f"\n{len(kernels)} variants for {target.name}. A token of Lightning takes {launches_a_token} launches.")
    for problem in problems:
        show(f"FAIL {problem}")
    return {
        "target": target.name,
        "kernels": kernel_digest(),
        "passed": not problems,
        "problems": problems,
        "launches_a_token": launches_a_token,
        "variants": [asdict(kernel) for kernel in kernels],
    }


def selftest(
    device: Annotated[str, typer.Option(metavar="auto|cuda[:N]|interpreter", help="Where to run them.")] = "auto",
    target: Annotated[
        str | None, typer.Option("--compile", metavar="TARGET", help="Only compile, for a GPU such as sm_90.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check the GPU's kernels against the reference, and bit for bit across tiles. Exits with 1 on a failure."""
    if target and device != "auto":
        raise typer.BadParameter("it needs no device.", param_hint="--compile")
    report = _compile(target, quiet=as_json) if target else _run(device, quiet=as_json)
    if as_json:
        print(json.dumps({"version": 1} | report, indent=2))
    raise typer.Exit(0 if report["passed"] else 1)
