"""The rows of a table that holds Leyden against its peer and a target."""

import statistics
from collections.abc import Sequence


def spread(values: Sequence[float], digits: int = 1) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def header(title: str) -> None:
    print(f"\n| {title}: median (range) | Leyden | llama.cpp | Ratio of pairs | Target |\n|---|---|---|---|---|")


def verdict(holds: bool) -> str:
    """What follows a target where it is printed."""
    return "" if holds else ": missed"


def target(text: str, holds: bool) -> bool:
    """Prints a target under its table, and returns whether it holds."""
    print(f"\nTarget: {text}{verdict(holds)}.", flush=True)
    return holds


def compared(name: str, ours: Sequence[float], theirs: Sequence[float], least: float, less: bool = False) -> bool:
    """Prints a row, and returns whether the target holds."""
    ratios = [b / a if less else a / b for a, b in zip(ours, theirs, strict=True)]
    holds = statistics.median(ratios) >= least
    print(f"| {name} | {spread(ours)} | {spread(theirs)} | {spread(ratios, 2)} | {least}x{verdict(holds)} |")
    return holds
