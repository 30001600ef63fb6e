"""Running checks, and what comes of them."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


class MismatchError(Exception):
    """The device computed something, and it was wrong."""


@dataclass(frozen=True)
class Outcome:
    name: str
    passed: bool
    seconds: float
    problem: str | None = None
    conclusive: bool = True  # an error, unlike a wrong value, may not come again

    def __str__(self) -> str:
        verdict = "ok  " if self.passed else "FAIL"
        return f"{verdict} {self.name} ({self.seconds:.1f} s)" + (f": {self.problem}" if self.problem else "")


def root_cause(error: BaseException) -> str:
    """Triton wraps an error once for each function that it was compiling."""
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {error}"[-2000:]


def attempt(name: str, check: Callable[[], object]) -> Outcome:
    began = time.perf_counter()
    try:
        check()
    except MismatchError as error:
        return Outcome(name, False, time.perf_counter() - began, str(error))
    except Exception as error:
        return Outcome(name, False, time.perf_counter() - began, root_cause(error), conclusive=False)
    return Outcome(name, True, time.perf_counter() - began)


def expect_close(what: str, found: NDArray[Any], expected: NDArray[Any], tolerance: float) -> None:
    """`tolerance` is a share of the root mean square of what is expected."""
    if found.shape != expected.shape:
        raise MismatchError(f"{what} has the shape {found.shape}, not {expected.shape}")
    error = np.abs(found - expected).max() / np.sqrt(np.mean(np.square(expected, dtype=np.float64)))
    if not error <= tolerance:
        raise MismatchError(f"{what} is off by {error:.2g} of a typical value, and {tolerance:.2g} is allowed")


def expect_same(what: str, found: NDArray[Any], expected: NDArray[Any]) -> None:
    """NaN is the same as nothing, so that two wrong results cannot agree."""
    if found.shape != expected.shape:
        raise MismatchError(f"{what}: the shapes {found.shape} and {expected.shape} differ")
    if differing := int(np.count_nonzero(found != expected)):
        raise MismatchError(f"{what}: {differing:,} of {found.size:,} values differ")
