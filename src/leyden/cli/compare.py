"""leyden compare"""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from leyden.cli.lab_options import RESULTS, AsJson, Output, workload_kinds
from leyden.cli.terminal import bars, run, screen
from leyden.errors import LeydenError


def compare(
    plan: Annotated[Path, typer.Argument(metavar="PLAN", help="A TOML file of arms and workloads.")],
    output: Output = RESULTS,
    starts: Annotated[int | None, typer.Option(min=1, max=100, help="Of each arm.", show_default="the plan's")] = None,
    retry: Annotated[bool, typer.Option("--retry", help="Make again the runs that went wrong.")] = False,
    as_json: AsJson = False,
) -> None:
    """Compare set-ups on a workload, and recommend one. The same command again resumes."""
    from leyden.lab import compare as protocol
    from leyden.lab.plan import read_plan
    from leyden.lab.records.folder import RecordFolder
    from leyden.lab.report.study import studies
    from leyden.lab.report.text import print_study

    chosen = read_plan(plan, workload_kinds())
    store = RecordFolder(output)
    chosen = chosen.model_copy(update={"starts": starts or chosen.starts})
    with bars() as progress:
        claims = run(protocol.compare(chosen, store, progress, retry), "Interrupted. The same command resumes.")
    study = next(study for study in studies(store) if study.id == chosen.id())
    if as_json:
        fields = {"id", "arm", "slot", "outcome", "cause", "guard"}
        runs = [record.model_dump(mode="json", include=fields) for record in study.evidence.runs]
        found = [claim.model_dump(mode="json") for claim in claims]
        print(json.dumps({"comparison": study.id, "runs": runs, "claims": found}, indent=2))
    else:
        print_study(screen(), study, leave_out=("Runs", "Configurations"))
    print(f"The records are in {store.folder}; `leyden report` turns them into a page.", file=sys.stderr)
    if not any(claim.standings for claim in study.advice):
        raise LeydenError("No arm gave a result. Once the cause is put right, --retry makes those runs again.")
