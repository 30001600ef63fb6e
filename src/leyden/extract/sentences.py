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
    yield f"{counted(summary.facts, 'record' if summary.record_schema else 'fact')} from {sections}."
    if summary.flagged:
        yield f"Flagged: {counted(summary.flagged, 'record')} with a number or a date that its quote does not give."
    if summary.rejected:
        yield "Rejected: " + ", ".join(f"{count:,} {reason}" for reason, count in summary.rejected.items()) + "."
    for state, meaning in _STATES.items():
        if state in summary.states:
            yield f"{counted(summary.states[state], 'section')}: {meaning}."
    if summary.unreadable:
        yield f"{counted(len(summary.unreadable), 'file')} could not be read."
    if summary.partly_read:
        yield f"{counted(len(summary.partly_read), 'file')} could be read only in part."
    if pages := sum(map(len, summary.ocr_pages.values())):
        yield f"OCR read {counted(pages, 'page')}; check their quotes against the scans."
    for encoding in dict.fromkeys(summary.encodings.values()):
        first, *others = (source for source, its_own in summary.encodings.items() if its_own == encoding)
        files = f"{first} and {counted(len(others), 'other file')}" if others else first
        yield f"Read as {encoding}: {files}. If that is wrong, give --encoding."
    outside = summary.outside_ms
    if outside.get("count"):
        times = f"{number(outside['p50'])} ms at p50 and {number(outside['p99'])} at p99"
        yield f"Outside the model, a call took {times}, with {counted(len(outside['stalls']), 'stall')}."
    yield from summary.notes


def what_is_unread(summary: Summary) -> list[str]:
    whole = [f"{source}: {why}" for source, why in summary.unreadable.items()]
    return whole + [f"{source}: {part}" for source, parts in summary.partly_read.items() for part in parts]


def describe_judgement(judge: str, found: dict[str, Any]) -> Iterator[str]:
    if found["judged"]:
        rate = f"{found['clean_rate']:.1%} (95%, by Wilson's interval: {found['low']:.1%} to {found['high']:.1%})"
        yield f"{judge} finds {found['clean']:,} of {counted(found['judged'], 'fact')} clean: {rate}."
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
        f"(95% by paired bootstrap over {found['sections']:,} sections: {points['low']} to {points['high']})."
    )


def describe_calibration(found: dict[str, Any] | None) -> str:
    if not found:
        return "The judge is uncalibrated: it has not been checked against labels of your own."
    kappa = "undefined" if found["kappa"] is None else f"{found['kappa']:.2f}"
    rest = f" {counted(found['unmatched'], 'label')} matched no judged fact." if found["unmatched"] else ""
    share = f"{found['agreement']:.1%} of your {counted(found['labels'], 'label')}"
    return f"The judge agrees with {share} (Cohen's kappa {kappa}).{rest}"
