"""A study's charts, drawn by Matplotlib as SVG."""

import io
import math
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, median

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from leyden.lab.analysis.measures import DECODE, PREFILL, TTFT, TTFT_TAIL, Measure, number
from leyden.lab.analysis.stalls import stalls
from leyden.lab.records.schema import Cell, Request, Run
from leyden.lab.report.study import Study
from leyden.lab.report.tables import slot_label
from leyden.lab.report.text import printable

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")  # safe for the colour-blind
_MARKERS = "osD^v"
_MOST_POINTS = 2000
_LEGEND_COLUMNS = 3
_LONGEST_LABEL = 48
_MOST_TICKS = 12
_MOST_LABELLED_BARS = 8
_READINGS = ("gpu0_sm_mhz", "gpu0_celsius", "cpu_mhz", "cpu_celsius")  # the first two that vary are drawn
_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
}


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    caption: str
    svg: str


def _label(arm: str) -> str:
    """Long names mostly differ at their ends."""
    name, half = printable(arm), _LONGEST_LABEL // 2
    return name if len(name) <= _LONGEST_LABEL else f"{name[: half - 1]}…{name[-half:]}"


class _Drawing:
    def __init__(self, study: Study) -> None:
        self.study = study
        self.arms = list(study.evidence.starts)
        self.colour = {arm: _COLOURS[n % len(_COLOURS)] for n, arm in enumerate(self.arms)}
        self.marker = {arm: _MARKERS[n % len(_MARKERS)] for n, arm in enumerate(self.arms)}

    def line(self, axes: Axes, arm: str, points: Sequence[tuple[float, float]], style: str = "-") -> None:
        if not points:
            return
        points = points[:: 1 + len(points) // _MOST_POINTS]
        size = 5 if len(points) < 60 else 2
        xs, ys = [x for x, _ in points], [y for _, y in points]
        axes.plot(
            xs,
            ys,
            clip_on=False,
            in_layout=False,  # or the layout would shrink the axes to make room for what is not clipped
            color=self.colour[arm],
            marker=self.marker[arm],
            markersize=size,
            linestyle=style,
            linewidth=1.2,
        )

    def pareto(self, figure: Figure, cells: Sequence[Cell]) -> None:
        axes = figure.subplots()
        points = self.study.pareto(cells)
        for arm in self.arms:
            own = [(cell, *points[arm, cell.name]) for cell in cells if (arm, cell.name) in points]
            self.line(axes, arm, [(point.per_user, point.per_gpu) for _, point, _ in own])
            for cell, point, on_front in own:
                where = (point.per_user, point.per_gpu)
                axes.annotate(
                    str(cell.concurrency), where, xytext=(7, 6), textcoords="offset points", color=self.colour[arm]
                )
                if on_front:
                    axes.plot(*where, "o", markersize=12, markerfacecolor="none", color="#555")
        axes.margins(0.12)
        axes.set(xlabel="Decode, tokens/s a user", ylabel="Throughput, tokens/s a GPU or host", xlim=0, ylim=0)

    def bars(self, figure: Figure, cells: Sequence[Cell], measures: Sequence[Measure], across: str) -> None:
        width = 0.8 / len(self.arms)
        crowded = len(self.arms) * len(cells) > _MOST_LABELLED_BARS
        for axes, measure in zip(figure.subplots(1, len(measures), squeeze=False)[0], measures, strict=True):
            for n, arm in enumerate(self.arms):
                for x, cell in enumerate(cells):
                    if values := self.study.values(arm, cell.name, measure):
                        at = x - 0.4 + (n + 0.5) * width
                        axes.bar(at, median(values), 0.92 * width, color=self.colour[arm])
                        axes.vlines(at, min(values), max(values), color="#222", linewidth=1)
                        label = number(median(values))
                        axes.annotate(
                            label,
                            (at, max(values)),
                            xytext=(0, 2),
                            textcoords="offset points",
                            ha="center",
                            rotation=90 * crowded,
                        )
            axes.set_xticks(range(len(cells)), [f"{next(iter(cell.point.values())):,}" for cell in cells])
            axes.margins(y=0.25 if crowded else 0.12)
            axes.set(xlabel=across, ylabel=measure.heading.capitalize(), xlim=(-0.6, len(cells) - 0.4), ylim=0)
            axes.grid(False, axis="x")

    def _by_request(self, arm: str, cell: Cell, value: Callable[[Request], float | None]) -> list[tuple[float, float]]:
        """Each request's number, and its median over starts."""
        found: dict[tuple[int, int], list[float]] = {(r.session, r.turn): [] for r in cell.requests}
        for start in self.study.cells(arm, cell.name):
            for request in start.requests:
                if (one := value(request)) is not None:
                    found.setdefault((request.session, request.turn), []).append(one)
        return [(n, median(values)) for n, values in enumerate(found.values(), 1) if values]

    def turns(self, figure: Figure, cell: Cell) -> None:
        def percent(tokens: int | None, request: Request) -> float | None:
            return 100 * tokens / request.prompt_tokens if tokens is not None and request.prompt_tokens else None

        waits, hits = figure.subplots(1, 2, squeeze=False)[0]
        for arm in self.arms:
            self.line(waits, arm, self._by_request(arm, cell, lambda r: r.ttft_ms and r.ttft_ms / 1000))
            self.line(hits, arm, self._by_request(arm, cell, lambda r: percent(r.cached_tokens, r)))
        if measured := [arm for arm in self.arms if self.study.cells(arm, cell.name)]:  # all had the same prompts
            best = self._by_request(measured[0], cell, lambda r: percent(r.reusable_tokens, r))[:_MOST_POINTS]
            hits.plot([x for x, _ in best], [y for _, y in best], ":", color="#555")
        waits.set(xlabel="Request", ylabel="First token, s", ylim=0)
        hits.set(xlabel="Request", ylabel="Cache hit, %", ylim=(-3, 103))
        for axes in (waits, hits):
            axes.locator_params("x", integer=True)

    def steadiness(self, figure: Figure) -> None:
        runs = [run for run in self.study.evidence.runs if run.cells and run.arm in self.arms]
        if self.study.compared:
            drift_axes, stall_axes = figure.subplots(1, 2, squeeze=False)[0]
            self._drift(drift_axes, runs)
        else:
            stall_axes = figure.subplots()
        self._stalls(stall_axes, runs)

    def _drift(self, axes: Axes, runs: Sequence[Run]) -> None:
        def mean_time(run: Run) -> float:
            times = [request.latency_ms for cell in run.cells for request in cell.requests if request.latency_ms]
            return fmean(times) if times else 0

        for arm in self.arms:
            own = [(n, run) for n, run in enumerate(runs) if run.arm == arm and run.outcome == "ok"]
            times = [(n, time) for n, run in own if (time := mean_time(run))]
            self.line(axes, arm, [(n, 100 * (time / times[0][1] - 1)) for n, time in times])
        axes.axhline(0, color="#555", linewidth=0.8)
        labels = [slot_label(run).removeprefix("start ") for run in runs]
        ticks = [n for n, label in enumerate(labels) if len(runs) <= _MOST_TICKS or labels.index(label) == n]
        ticks = ticks[:: math.ceil(len(ticks) / _MOST_TICKS) or 1]
        axes.set_xticks(ticks, [labels[n].replace("repeat", "again") for n in ticks])
        low, high = axes.get_ylim()
        axes.set_ylim(min(low, -1), max(high, 1))  # or rounding errors would fill the chart
        axes.set(xlabel="Start, in the order run", ylabel="Request time against start 1, %")

    def _stalls(self, axes: Axes, runs: Sequence[Run]) -> None:
        points: dict[str, list[tuple[float, float]]] = {arm: [] for arm in self.arms}
        for run in runs:
            for cell in run.cells:
                for stall in stalls(cell):
                    if moment := stall.wall_time(cell):
                        points[run.arm].append(((moment - run.started).total_seconds(), stall.ms))
        for arm in self.arms:
            self.line(axes, arm, points[arm], "none")
        if not any(points.values()):
            axes.text(0.5, 0.5, "No stalls", ha="center", transform=axes.transAxes)
            axes.set(xticks=[], yticks=[])
        axes.set(xlabel="Seconds into a run", ylabel="Stall, ms", xlim=0, ylim=0)

    def clocks(self, figure: Figure, names: Sequence[str]) -> None:
        first = self.study.evidence.runs[0].started
        for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
            for run in (run for run in self.study.evidence.runs if run.arm in self.arms):
                since = (run.started - first).total_seconds()
                self.line(axes, run.arm, [((since + r["at_s"]) / 60, r[name]) for r in run.readings if name in r])
            axes.set(xlabel="Minutes", ylabel=name.replace("_", " "))

    def chart(self, name: str, title: str, caption: str, draw: Callable[..., None], *arguments: object) -> Chart:
        style = _STYLE | {"svg.hashsalt": self.study.id + name}
        text = io.StringIO()
        with matplotlib.rc_context(style), warnings.catch_warnings():  # type: ignore[arg-type]
            warnings.simplefilter("ignore", UserWarning)  # of glyphs that its font lacks; the reader's draws them
            figure = Figure((8.5, 3.1 + 0.2 * math.ceil(len(self.arms) / _LEGEND_COLUMNS)), layout="constrained")
            draw(figure, *arguments)
            keys = [Line2D([], [], color=self.colour[arm], marker=self.marker[arm]) for arm in self.arms]
            figure.legend(
                keys,
                [_label(arm) + " (broken)" * bool(self.study.evidence.fault(arm)) for arm in self.arms],
                loc="outside upper left",
                ncols=_LEGEND_COLUMNS,
                frameon=False,
            )
            figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        svg = re.sub(r'<g id="[^"]*"', "<g", text.getvalue())  # these ids would repeat on a page
        return Chart(name, title, caption, svg[svg.index("<svg") :])


def charts(study: Study) -> Iterator[Chart]:
    drawing = _Drawing(study)
    chart = drawing.chart
    timed = study.workloads(lambda cell: any(c.requests for arm in drawing.arms for c in study.cells(arm, cell.name)))
    ranges = "Bars are medians over starts, and lines their ranges."
    for n, (workload, cells) in enumerate(timed.items(), 1):
        match cells[0].kind:
            case "sweep":
                caption = "Labels give the concurrency. Rings mark the Pareto front."
                yield chart(f"{n}-pareto", f"{workload}: speed against throughput", caption, drawing.pareto, cells)
            case "depth":
                title = f"{workload}: speed by depth"
                yield chart(f"{n}-depth", title, ranges, drawing.bars, cells, (PREFILL, DECODE), "Depth, tokens")
            case "rate":
                title = f"{workload}: waits by arrival rate"
                yield chart(f"{n}-rate", title, ranges, drawing.bars, cells, (TTFT, TTFT_TAIL), "Requests a second")
            case "replay" | "trace":
                caption = "Medians over starts. The dotted line is about what earlier prompts share with each."
                yield chart(
                    f"{n}-turns", f"{workload}: first token and cache hit by turn", caption, drawing.turns, cells[0]
                )
    if not timed:
        return
    title = "Drift and stalls" if study.compared else "Stalls"
    yield chart("steadiness", title, "A stall is a wait over four times the usual one.", drawing.steadiness)
    readings = [reading for run in study.evidence.runs for reading in run.readings]
    varying = [name for name in _READINGS if len({reading[name] for reading in readings if name in reading}) > 1]
    if varying:
        yield chart("clocks", "Clocks and temperature", "Of the machine that ran the lab.", drawing.clocks, varying[:2])
