"""Who wins on one measure, if anyone does."""

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import Any, Literal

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
        """Who leads, by how much, and how sure that is."""
        if not self.contrasts:
            return self.obstacle
        measure, closest = self.measure, self.contrasts[0]
        assert closest.figures
        own, others = (measure.show(figure) for figure in closest.figures)
        unit = "" if measure.additive else f" {measure.unit}"
        if closest.gap == closest.low == closest.high == 0:
            return f"{self.leader} and {closest.against} both have {own}{unit}"
        lead = measure.show_lead(measure.lead(closest.gap))
        low, high = map(measure.show_lead, sorted(map(measure.lead, (closest.low, closest.high))))
        figures = f"{self.leader} has {own}{unit} and {closest.against} has {others}{unit}"
        times = "" if measure.additive else " times"
        return f"{figures}, so {self._comparison(lead)}; {self._sureness(f'between {low} and {high}{times}')}"

    def _comparison(self, lead: str) -> str:
        measure, other = self.measure, self.contrasts[0].against
        if measure.additive:
            return f"{self.leader} is ahead by {lead}"
        if measure.is_a_speed:
            return f"{self.leader} is {lead} times as fast"
        return (
            f"{self.leader} takes {lead} times the load"
            if measure.more_is_better
            else f"{other} takes {lead} times as much"
        )

    def _sureness(self, interval: str) -> str:
        closest = self.contrasts[0]
        confidence = f"with 95% confidence it is {interval}"
        if self.verdict == "winner":
            return confidence
        if self.obstacle:
            return f"but {self.obstacle}"
        if closest.low <= 0 <= closest.high:
            return f"but that may be chance: {confidence}"
        if self.drift and not _exceeds(self.measure, closest.gap, self.drift):
            return f"but one arm's own figures differed by as much ({show_drift(self.measure, self.drift)})"
        return "but another arm shares too few starts with it to be ruled out"


def _exceeds(measure: Measure, gap: float, drift: float) -> bool:
    return measure.lead(gap) - (0 if measure.additive else 1) > drift + 1e-9


def show_drift(measure: Measure, drift: float) -> str:
    return measure.show_lead(drift) if measure.additive else f"{drift:.1%}"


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


def _mean(measure: Measure, values: Iterable[float]) -> float:
    """The one that goes with the gaps: a ratio of geometric means is the mean of the ratios."""
    return fmean(values) if measure.additive else math.exp(fmean(change(measure, 1, value) for value in values))


def _standing(measure: Measure, arm: str, by_start: Mapping[int, float]) -> Standing:
    values = [value for _, value in sorted(by_start.items())]
    cv = variation(values)
    scattered = (cv or 0) > MOST_SCATTER
    return Standing(
        arm=arm, median=median(values), mean=_mean(measure, values), values=values, cv=cv, scattered=scattered
    )


def judge(
    measure: Measure,
    values: Mapping[str, Mapping[int, float]],
    drift: float | None = None,
    tasks: Mapping[str, Mapping[str, float]] | None = None,
    obstacle: str = "",
) -> Verdict:
    """`values` are by arm and start. With `tasks`, those are paired instead, since they vary more than starts do."""
    standings = [_standing(measure, arm, by_start) for arm, by_start in values.items()]
    if obstacle or len(values) < 2:
        return Verdict(measure, "undecided", standings, obstacle=obstacle or "fewer than two arms were measured")

    paired: Mapping[str, Mapping[Any, float]] = tasks or values
    merits: dict[str, dict[Hashable, float]] = {
        arm: {unit: _merit(measure, value) for unit, value in by_unit.items()} for arm, by_unit in paired.items()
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
        shared = [unit for unit in paired[leader] if unit in paired[arm]]
        own, others = (_mean(measure, (paired[one][unit] for unit in shared)) for one in (leader, arm))
        shown = _shown_gap(measure, gap.mean)
        contrasts.append(Contrast(against=arm, gap=shown, low=low, high=high, pairs=gap.pairs, figures=(own, others)))
    shown_drift = drift if drift is None or measure.additive else math.expm1(drift)
    return Verdict(measure, "winner" if beaten == set(rivals) else "draw", standings, leader, contrasts, shown_drift)
