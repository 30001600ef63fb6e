"""From a launch to Triton's function and its arguments."""

from functools import cache
from importlib import import_module
from typing import Any

from leyden.backends.gpu.devices.base import Launch


@cache
def kernel_named(name: str) -> Any:
    module, function = name.split(".")
    return getattr(import_module(f"leyden.backends.gpu.kernels.{module}"), function)


def run(launch: Launch, compile_only: bool = False) -> Any:
    """On Triton's active driver. Returns the compiled kernel."""
    return kernel_named(launch.kernel).run(
        *launch.arguments,
        **launch.constants,
        grid=launch.grid,
        warmup=compile_only,
        num_warps=launch.warps,
        num_stages=launch.stages,
        # Left to itself the compiler fuses a product into a sum in some binaries, and not in others.
        enable_fp_fusion=False,
    )
