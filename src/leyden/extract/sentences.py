"""A run's figures in sentences, for the terminal and the page."""

from collections.abc import Iterator
from typing import Any

from leyden.extract.results import AXES, Summary
from leyden.lab.analysis.measures import number

_STATES = {
    "cut off": "cut off at the limit of tokens; their whole facts are kept, and a higher --max-tokens gets the rest",
    "malformed": "answered with something other than the JSON that was asked for",
    "failed": "refused or failed by the server; the same command tries them again",
}


def counted(count: int, thing: str) -> str:
    return f"1 {thing}" if count == 1 else f"{count:,} {thing}s"


def describe_run(summary: Summary) -> Iterator[str]:
    sections = f"{counted(summary.sections, 'section')} of {counted(summary.documents, 'document')}"
    yield f"{counted(summary.facts, 'fact')} from {sections}."
    if summary.rejected:
        yield "Rejected: " + ", ".join(f"{count:,} {reason}" for reason, count in summary.rejected.items()) + "."
    for state, meaning in _STATES.items():
        if state in summary.states:
            yield f"{counted(summary.states[state], 'section')}: {meaning}."
    if summary.unreadable:
        yield f"{counted(len(summary.unreadable), 'file')} could not be read."
    outside = summary.outside_ms
    if outside.get("count"):
        times = f"{number(outside['p50'])} ms at p50 and {number(outside['p99'])} at p99"
        yield f"Outside the model, a call took {times}, with {counted(len(outside['stalls']), 'stall')}."
    yield from summary.notes


def describe_judgement(judge: str, found: dict[str, Any]) -> Iterator[str]:
    if found["judged"]:
        rate = f"{found['clean_rate']:.1%} ± {100 * found['standard_error']:.1f}"
        yield f"{judge} finds {found['clean']:,} of {counted(found['judged'], 'fact')} clean: {rate} (standard error)."
        yield ", ".join(f"{axis.replace('_', ' ')} {found[axis]:,}" for axis in AXES).capitalize() + "."
    yield (
        f"It lists {counted(found['missed'], 'missed assertion')}, skipped {counted(found['skipped'], 'fact')}, "
        f"and contradicted itself on {found['contradictory']:,}."
    )
    if cut := found["replies_cut_off"]:
        yield f"On {counted(cut, 'section')} it was cut off, so more may have been missed."


def describe_contrast(first: str, second: str, found: dict[str, Any]) -> str:
    if found["verdict"] == "undecided":
        return f"Undecided: the runs share {counted(found['sections'], 'section')}, or one has no judged fact."
    outcome = {"tie": "A tie", "first": f"{first} is cleaner", "second": f"{second} is cleaner"}[found["verdict"]]
    points = {name: f"{100 * found[name]:+.1f}" for name in ("gap", "low", "high")}
    return (
        f"{outcome}: {second} less {first} is {points['gap']} points "
        f"(standard error {100 * found['standard_error']:.1f}; "
        f"95% by paired bootstrap over {found['sections']:,} sections: {points['low']} to {points['high']})."
    )


def describe_calibration(found: dict[str, Any] | None) -> str:
    if not found:
        return "The judge is uncalibrated: it has not been checked against labels of your own."
    kappa = "undefined" if found["kappa"] is None else f"{found['kappa']:.2f}"
    rest = f" {counted(found['unmatched'], 'label')} matched no judged fact." if found["unmatched"] else ""
    share = f"{found['agreement']:.1%} of your {counted(found['labels'], 'label')}"
    return f"The judge agrees with {share} (Cohen's kappa {kappa}).{rest}"
