"""The protocol of a comparison: guards, then starts in turn, then the first arm again."""

from collections.abc import Sequence

from leyden.lab.analysis.claims import make_claims
from leyden.lab.analysis.evidence import Evidence
from leyden.lab.arms import Arm
from leyden.lab.guard import disqualifying
from leyden.lab.plan import Plan
from leyden.lab.records.folder import RecordFolder
from leyden.lab.records.schema import Claim, Configuration, Run, Slot
from leyden.lab.runs import run_arm
from leyden.progress import Progress


def schedule(arms: Sequence[Arm], starts: int) -> list[tuple[Arm, str, int]]:
    """A B, B A, A B, and A once more: a steady drift then favours neither, and shows in the repeat."""
    turns = []
    for round in range(1, starts + 1):
        order = arms if round % 2 else reversed(arms)
        turns += [(arm, "start", round) for arm in order]
    if len(arms) > 1 and starts > 1:
        turns.append((arms[0], "repeat", starts + 1))
    return turns


async def compare(plan: Plan, records: RecordFolder, progress: Progress, retry: bool = False) -> list[Claim]:
    """Runs that the folder already holds are not made again, unless they went wrong and `retry` is set."""
    for arm in plan.arms:
        arm.check()
    for workload in plan.workloads:
        workload.check(compared=len(plan.arms) > 1)
    with records.writing(alone=True):
        return await _Comparison(plan, records, progress, retry).run()


class _Comparison:
    def __init__(self, plan: Plan, records: RecordFolder, progress: Progress, retry: bool) -> None:
        self._plan = plan
        self._records = records
        self._progress = progress
        self._retry = retry
        self._id = plan.id()
        self._weight_hashes: dict[str, dict[str, str]] = {}  # by arm
        self._runs = [run for run in records.all(Run) if run.slot and run.slot.comparison == self._id]
        self._runs.sort(key=lambda run: run.started)

    async def run(self) -> list[Claim]:
        arms, starts = self._plan.arms, self._plan.starts
        if self._runs:
            self._progress.say(f"Resuming: {self._records.folder} holds {len(self._runs)} runs of this plan.")
        passed = []
        total = len(arms) + len(schedule(arms, starts))
        for done, arm in enumerate(arms):
            guard_run = await self._fill_slot(arm, "guard", 0, done, total)
            if not self._went_wrong(guard_run):
                passed.append(arm)
        turns = schedule(passed, starts)
        total = len(arms) + len(turns)
        for done, (arm, role, round) in enumerate(turns, len(arms)):
            await self._fill_slot(arm, role, round, done, total)
        configurations = {record.id: record for record in self._records.all(Configuration)}
        claims = make_claims(self._id, Evidence(self._runs, configurations))
        return [self._records.add(claim) for claim in claims]

    def _went_wrong(self, run: Run) -> bool:
        if run.outcome != "ok" or any(cell.failures for cell in run.cells):
            return True
        return self._plan.guard == "require" and bool(disqualifying(run.guard))

    async def _fill_slot(self, arm: Arm, role: str, round: int, done: int, total: int) -> Run:
        plan, progress = self._plan, self._progress
        slot = Slot.model_validate({"comparison": self._id, "title": plan.title, "role": role, "round": round})
        earlier = [run for run in self._runs if run.arm == arm.name and run.slot == slot]
        if earlier and not (self._retry and self._went_wrong(earlier[-1])):
            return earlier[-1]
        stage = f"{arm.name}: {slot.label}"
        progress.stage(stage, done, total)
        if arm.name not in self._weight_hashes:
            progress.step("hashing its weights" if arm.weights else "preparing")
            self._weight_hashes[arm.name] = await arm.weight_hashes()
        run = await run_arm(
            arm,
            self._records,
            plan.workloads,
            guard_settings=plan.check if role == "guard" else None,
            slot=slot,
            progress=progress,
            processes=plan.processes,
            weight_hashes=self._weight_hashes[arm.name],
        )
        self._runs.append(run)
        faults = " ".join(f"It fails {item.name}: {item.cause}" for item in disqualifying(run.guard))
        failure = next((f"A request failed: {failure}" for cell in run.cells for failure in cell.failures), None)
        progress.say(f"{stage}: {run.cause or faults or failure or 'done'}")
        return run
