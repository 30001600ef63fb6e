"""The protocol of a comparison: guards, then starts in turn, then the first arm again."""

from collections.abc import Sequence

from leyden.lab.analysis.claims import make_claims
from leyden.lab.analysis.evidence import Evidence
from leyden.lab.arms import Arm
from leyden.lab.guard import barring
from leyden.lab.plan import Plan
from leyden.lab.records.folder import RecordFolder
from leyden.lab.records.schema import Claim, Configuration, Run, Slot
from leyden.lab.runs import run_arm
from leyden.progress import Progress


def schedule(arms: Sequence[Arm], starts: int) -> list[tuple[Arm, str, int]]:
    """A B, B A, A B, and A once more: a steady drift then favours neither, and shows in the repeat."""
    turns = [(arm, "start", n) for n in range(1, starts + 1) for arm in arms[:: 1 if n % 2 else -1]]
    return turns + ([(arms[0], "repeat", starts + 1)] if len(arms) > 1 and starts > 1 else [])


async def compare(plan: Plan, store: RecordFolder, progress: Progress, retry: bool = False) -> list[Claim]:
    """Runs that the store already holds are not made again, unless they went wrong and `retry` is set."""
    for arm in plan.arms:
        arm.check()
    for workload in plan.workloads:
        workload.check(compared=len(plan.arms) > 1)
    with store.writing(alone=True):
        id, hashes = plan.id(), {}
        runs = sorted(
            (run for run in store.all(Run) if run.slot and run.slot.comparison == id), key=lambda r: r.started
        )
        if runs:
            progress.say(f"Resuming: {store.folder} holds {len(runs)} runs of this plan.")

        def unfit(run: Run) -> bool:
            return run.outcome != "ok" or (plan.guard == "require" and bool(barring(run.guard)))

        async def fill(arm: Arm, role: str, round: int, done: int, total: int) -> Run:
            slot = Slot.model_validate({"comparison": id, "title": plan.title, "role": role, "round": round})
            earlier = [run for run in runs if (run.arm, run.slot) == (arm.name, slot)]
            if earlier and not (retry and unfit(earlier[-1])):
                return earlier[-1]
            what = f"{arm.name}: {f'start {round}' if role == 'start' else role}"
            progress.stage(what, done, total)
            if arm.name not in hashes:
                progress.step("hashing its weights" if arm.weights else "preparing")
                hashes[arm.name] = await arm.weight_hashes()
            guarded = plan.check if role == "guard" else None
            run = await run_arm(
                arm,
                store,
                plan.workloads,
                guard_settings=guarded,
                slot=slot,
                progress=progress,
                processes=plan.processes,
                weight_hashes=hashes[arm.name],
            )
            runs.append(run)
            faults = " ".join(f"It fails {item.name}: {item.cause}" for item in barring(run.guard))
            progress.say(f"{what}: {run.cause or faults or 'done'}")
            return run

        most = len(plan.arms) + len(schedule(plan.arms, plan.starts))
        fit = [arm for n, arm in enumerate(plan.arms) if not unfit(await fill(arm, "guard", 0, n, most))]
        turns = schedule(fit, plan.starts)
        for n, turn in enumerate(turns, len(plan.arms)):
            await fill(*turn, n, len(plan.arms) + len(turns))
        evidence = Evidence(runs, {record.id: record for record in store.all(Configuration)})
        return [store.add(claim) for claim in make_claims(id, evidence)]
