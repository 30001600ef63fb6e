"""Who wins on one measure, if anyone does."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from statistics import median
from typing import Literal

from leyden.lab.analysis.measures import Measure
from leyden.lab.analysis.statistics import MOST_SCATTER, decisive, paired, variation
from leyden.lab.records.schema import Contrast, Standing

LEAST_TASKS = 5


@dataclass(frozen=True)
class Verdict:
    measure: Measure
    verdict: Literal["winner", "draw", "undecided"]
    standings: list[Standing]
    leader: str | None = None
    contrasts: list[Contrast] = field(default_factory=list)  # the closest first
    drift: float | None = None
    obstacle: str = ""

    @property
    def grounds(self) -> str:
        if not self.contrasts:
            return self.obstacle
        closest, show = self.contrasts[0], self.measure.show_gap
        medians = {standing.arm: self.measure.show(standing.median) for standing in self.standings}
        unit = "" if self.measure.additive else f" {self.measure.unit}"
        figures = (
            f"{self.leader} {medians[str(self.leader)]} against {closest.against} {medians[closest.against]}{unit}"
        )
        drift = "" if self.drift is None else f"; drift {show(self.drift).lstrip('+')}"
        return f"{figures}, a gap of {show(closest.gap)} (95%: {show(closest.low)} to {show(closest.high)}{drift})"


def change(measure: Measure, before: float, after: float) -> float:
    """On the scale that `judge` works on."""
    return after - before if measure.additive else math.log(max(after, 1e-9) / max(before, 1e-9))


def judge(
    measure: Measure,
    values: Mapping[str, Mapping[int, float]],
    drift: float | None = None,
    tasks: Mapping[str, Mapping[str, float]] | None = None,
    obstacle: str = "",
) -> Verdict:
    """`values` are by arm and start. With `tasks`, those are paired instead, since they vary more than starts do."""
    standings = []
    for arm, by_start in values.items():
        ordered = [value for _, value in sorted(by_start.items())]
        cv = variation(ordered)
        standings.append(
            Standing(arm=arm, median=median(ordered), values=ordered, cv=cv, scattered=(cv or 0) > MOST_SCATTER)
        )
    if obstacle or len(values) < 2:
        return Verdict(measure, "undecided", standings, obstacle=obstacle or "fewer than two arms were measured")

    sign = 1 if measure.more_is_better else -1
    merits: dict[str, dict[Hashable, float]] = {
        arm: {unit: sign * change(measure, 0 if measure.additive else 1, value) for unit, value in by_unit.items()}
        for arm, by_unit in (tasks or values).items()
    }
    leader = max(merits, key=lambda arm: sum(merits[arm].values()) / len(merits[arm]))
    least = LEAST_TASKS if tasks else 2
    gaps = {arm: gap for arm in merits if arm != leader and (gap := paired(merits[leader], merits[arm], least))}
    if not gaps:
        obstacle = f"an interval needs {least} {'tasks' if tasks else 'starts'} that the arms share"
        return Verdict(measure, "undecided", standings, obstacle=obstacle)

    def plain(merit: float) -> float:
        return sign * merit + 0.0 if measure.additive else math.expm1(min(sign * merit, 50)) + 0.0

    contrasts = []
    for arm, gap in sorted(gaps.items(), key=lambda item: (decisive(item[1], drift or 0), item[1].mean)):
        low, high = sorted((plain(gap.low), plain(gap.high)))
        contrasts.append(Contrast(against=arm, gap=plain(gap.mean), low=low, high=high, pairs=gap.pairs))
    wins = len(gaps) == len(merits) - 1 and all(decisive(gap, drift or 0) for gap in gaps.values())
    shown = drift if drift is None or measure.additive else math.expm1(drift)
    return Verdict(measure, "winner" if wins else "draw", standings, leader, contrasts, shown)
