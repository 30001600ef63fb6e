"""Who wins on one measure, if anyone does."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from statistics import median
from typing import Literal

from leyden.lab.analysis.measures import Measure
from leyden.lab.analysis.statistics import MOST_SCATTER, decisive, paired_interval, variation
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
        measure = self.measure
        closest = self.contrasts[0]
        medians = {standing.arm: measure.show(standing.median) for standing in self.standings}
        figures = f"{self.leader} {medians[str(self.leader)]} against {closest.against} {medians[closest.against]}"
        if not measure.additive:
            figures += f" {measure.unit}"
        uncertainty = f"95%: {measure.show_gap(closest.low)} to {measure.show_gap(closest.high)}"
        if self.drift is not None:
            uncertainty += f"; drift {measure.show_gap(self.drift).lstrip('+')}"
        return f"{figures}, a gap of {measure.show_gap(closest.gap)} ({uncertainty})"


def change(measure: Measure, before: float, after: float) -> float:
    """On the scale that `judge` works on: a difference, or the logarithm of a ratio."""
    return after - before if measure.additive else math.log(max(after, 1e-9) / max(before, 1e-9))


def _merit(measure: Measure, value: float) -> float:
    """A value on that scale, with the sign that makes more better."""
    scaled = change(measure, 0 if measure.additive else 1, value)
    return scaled if measure.more_is_better else -scaled


def _shown_gap(measure: Measure, merit: float) -> float:
    """A gap in merit as records give it: a difference, or a relative change."""
    scaled = merit if measure.more_is_better else -merit
    gap = scaled if measure.additive else math.expm1(min(scaled, 50))
    return gap + 0.0  # never -0.0


def _standing(arm: str, by_start: Mapping[int, float]) -> Standing:
    values = [value for _, value in sorted(by_start.items())]
    cv = variation(values)
    return Standing(arm=arm, median=median(values), values=values, cv=cv, scattered=(cv or 0) > MOST_SCATTER)


def judge(
    measure: Measure,
    values: Mapping[str, Mapping[int, float]],
    drift: float | None = None,
    tasks: Mapping[str, Mapping[str, float]] | None = None,
    obstacle: str = "",
) -> Verdict:
    """`values` are by arm and start. With `tasks`, those are paired instead, since they vary more than starts do."""
    standings = [_standing(arm, by_start) for arm, by_start in values.items()]
    if obstacle or len(values) < 2:
        return Verdict(measure, "undecided", standings, obstacle=obstacle or "fewer than two arms were measured")

    merits: dict[str, dict[Hashable, float]] = {
        arm: {unit: _merit(measure, value) for unit, value in by_unit.items()}
        for arm, by_unit in (tasks or values).items()
    }
    leader = max(merits, key=lambda arm: sum(merits[arm].values()) / len(merits[arm]))
    rivals = [arm for arm in merits if arm != leader]
    least_pairs = LEAST_TASKS if tasks else 2
    gaps = {arm: gap for arm in rivals if (gap := paired_interval(merits[leader], merits[arm], least_pairs))}
    if not gaps:
        obstacle = f"an interval needs {least_pairs} {'tasks' if tasks else 'starts'} that the arms share"
        return Verdict(measure, "undecided", standings, obstacle=obstacle)

    beaten = {arm for arm, gap in gaps.items() if decisive(gap, drift or 0)}
    contrasts = []
    for arm in sorted(gaps, key=lambda arm: (arm in beaten, gaps[arm].mean)):
        gap = gaps[arm]
        low, high = sorted((_shown_gap(measure, gap.low), _shown_gap(measure, gap.high)))
        contrasts.append(Contrast(against=arm, gap=_shown_gap(measure, gap.mean), low=low, high=high, pairs=gap.pairs))
    shown_drift = drift if drift is None or measure.additive else math.expm1(drift)
    return Verdict(measure, "winner" if beaten == set(rivals) else "draw", standings, leader, contrasts, shown_drift)
