import asyncio
import json
import os
import signal
import subprocess
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import psutil
import pytest

from leyden.errors import LeydenError
from leyden.lab.arms import Arm
from leyden.lab.compare import compare
from leyden.lab.guard import GuardSettings
from leyden.lab.plan import Plan
from leyden.lab.records.folder import RecordFolder
from leyden.lab.records.schema import Claim, Configuration, Run
from leyden.lab.report.study import studies
from leyden.lab.workloads import Depth, Replay
from leyden.progress import Progress
from leyden.runtimes.process import is_alive
from tests.lab.mock import BAD_ENDS, Mock
from tests.lab.virtual import in_virtual_time, serving
from tests.running import command, invoke, leyden, wait_for

ROOT = Path(__file__).parents[2]
BASE = {"prefill": 0.001, "decode": 0.01}
REPLAY = Replay(turns=3, conversations=1, prompt_tokens=300, result_tokens=40, output_tokens=12, pause=0)
DEPTH = Depth(depths=0, requests=2, prompt_tokens=30, output_tokens=8, warmup=0)
BRIEF = GuardSettings(only=["answer"])


def compared(folder, mocks, workloads=(REPLAY,), steps=({},), **plan):
    """Runs the comparison once for each step, with that step's changes to the plan."""

    async def main():
        async with AsyncExitStack() as stack:
            urls = {name: await stack.enter_async_context(serving(mock.application())) for name, mock in mocks.items()}
            arms = [Arm(name=name, url=url) for name, url in urls.items()]
            plans = [Plan(**{"check": BRIEF} | plan | step, arms=arms, workloads=list(workloads)) for step in steps]
            return [await compare(one, RecordFolder(folder), Progress()) for one in plans][-1]

    return in_virtual_time(main())


def order(folder):
    return [f"{r.arm} {r.slot.role}" for r in sorted(RecordFolder(folder).all(Run), key=lambda run: run.started)]


@pytest.mark.parametrize(
    ("a", "b", "leader", "decider"),
    [
        ({}, {"prefill": 0.0005}, "b", "prefill"),
        ({"decode": 0.002}, {"prefill": 0.0008}, "a", "decode"),
        ({}, {"cache": 0, "prefill": 0.0007}, "a", "cache"),
        ({}, {}, None, None),
    ],
)
def test_the_recommendation_names_what_decided(tmp_path, a, b, leader, decider):
    advice = compared(tmp_path, {"a": Mock("llama.cpp", **BASE | a), "b": Mock("llama.cpp", **BASE | b)})[-1]
    assert ((advice.verdict == "winner" and advice.leader) or None, advice.decided_by) == (leader, decider)
    assert (f"use {leader}: {decider} decided it" if leader else "it is a draw") in advice.statement


def test_the_protocol_and_its_records(tmp_path):
    mocks = {"a": Mock(**BASE), "b": Mock(**BASE | {"decode": 0.02})}
    claims = compared(tmp_path, mocks, steps=[{}, {}])
    assert order(tmp_path) == ["a guard", "b guard", *(f"{arm} start" for arm in "abbaab"), "a repeat"]
    store = RecordFolder(tmp_path)
    assert sorted(store.all(Claim), key=lambda claim: claim.order) == claims
    decode = next(claim for claim in claims if claim.metric == "tps_per_user.p50")
    assert [(s.arm, s.median) for s in decode.standings] == [("a", pytest.approx(100)), ("b", pytest.approx(50))]
    assert (decode.leader, decode.contrasts[0].gap, decode.drift) == ("a", pytest.approx(1), pytest.approx(0))
    assert set(decode.runs) == {run.id for run in store.all(Run)}
    assert set(decode.configurations) == {record.id for record in store.all(Configuration)}
    assert any("a was not restarted" in line for line in decode.not_tested)
    assert max(run.cells[0].requests[0].cached_tokens for run in store.all(Run) if run.cells) < 8  # before the run's id


def test_more_starts_add_to_a_finished_comparison(tmp_path):
    compared(tmp_path, {"a": Mock(**BASE), "b": Mock(**BASE)}, [DEPTH], [{"starts": 2}, {"starts": 3}])
    assert order(tmp_path)[6:] == ["a repeat", "a start", "b start", "a repeat"]
    (study,) = studies(RecordFolder(tmp_path))
    assert {len(standing.values) for claim in study.claims for standing in claim.standings} == {3}


@pytest.mark.parametrize(
    ("guard", "words"), [("require", "b was skipped, since it failed"), ("record", "just records it")]
)
def test_an_arm_that_fails_its_guard(tmp_path, guard, words):
    claims = compared(tmp_path, {"a": Mock(**BASE), "b": Mock(faults=["wrong answer"], **BASE)}, [DEPTH], guard=guard)
    assert ("b start" in order(tmp_path)) == (guard == "record")
    assert all(any(words in line for line in claim.not_tested) for claim in claims)


def test_drift_makes_a_draw_of_a_gap(tmp_path):
    mocks = {"a": Mock(slowing=0.0003, **BASE), "b": Mock(**BASE | {"slowing": 0.0003, "decode": 0.0105})}
    advice = compared(tmp_path, mocks, [DEPTH])[-1]
    assert (advice.verdict, advice.leader) == ("draw", "a")
    assert advice.contrasts[0].high < 0 < -advice.contrasts[0].gap < advice.drift


def test_failing_and_stopping_early_are_not_speed(tmp_path):
    mocks = {"a": Mock(**BASE), "short": Mock("ollama", **BASE), "flaky": Mock(faults=["every third fails", "updates"])}
    advice = compared(tmp_path, mocks, [Depth(depths=0, requests=3, prompt_tokens=30, output_tokens=80)], starts=2)[-1]
    assert [s.arm for s in advice.standings] == ["a", "short"]
    assert advice.standings[0].median == pytest.approx(advice.standings[1].median, rel=0.02)
    for words in (
        "1 of 3 requests failed",
        "different lengths",
        "version or the hardware of flaky",
        "only from documents",
    ):
        assert words in " ".join(advice.not_tested)


def test_a_gap_is_said_in_the_figures_that_stand_beside_it(tmp_path):
    claims = compared(tmp_path, {"a": Mock(**BASE | {"decode": 0.02}), "b": Mock(**BASE)}, [DEPTH])
    decode = next(claim for claim in claims if claim.metric == "tps_per_user.p50")
    figures = "b has 100 tokens/s a user and a has 50.0 tokens/s a user"
    assert f"{figures}, so b is 2.00 times as fast; with 95% confidence it is between" in decode.statement


@pytest.mark.parametrize("end", BAD_ENDS)
@pytest.mark.parametrize("good_requests", [0, 14], ids=["always", "later"])
def test_a_broken_arm_wins_nothing(tmp_path, end, good_requests):
    mocks = {"broken": Mock(decode=0.001, bad_end=end, good_requests=good_requests), "sound": Mock(**BASE)}
    claims = compared(tmp_path, mocks, [DEPTH], guard="record", starts=4)
    assert [claim.statement for claim in claims if (claim.verdict, claim.leader) == ("winner", "broken")] == []
    assert claims[-1].statement.startswith("For depth, only sound gave a result.")
    (study,) = studies(RecordFolder(tmp_path))
    assert [line.split()[0] for line in study.troubles] == ["broken"]
    assert study.troubles[0] in invoke("report", tmp_path, "--format", "markdown").stdout.replace("\\", "")[:400]


def test_two_urls_need_no_plan_even_under_an_ascii_locale(served, tmp_path):
    urls = [served(serving(mock.application())) for mock in (Mock(), Mock(), Mock(bad_end="abort"))]
    flags = ["--quick", "--depth", 0, "--starts", 1, "-o", tmp_path]
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    for arguments in (
        ["compare", *urls[:2], *flags],
        ["bench", urls[0], "--quick", "-o", tmp_path],
        ["report", tmp_path],
    ):
        result = leyden(*arguments, env=env)
        assert (result.returncode, "Traceback" in result.stderr) == (0, False), result.stderr
    with pytest.raises(LeydenError, match="abort"):
        invoke("compare", *urls[1:], *flags)
    with pytest.raises(LeydenError, match="abort"):
        invoke("bench", urls[2], "--depth", 0, "-o", tmp_path)


def test_one_comparison_at_a_time(tmp_path):
    with RecordFolder(tmp_path).writing(alone=True), pytest.raises(LeydenError, match="Another comparison"):
        compared(tmp_path, {"a": Mock()})


def launch(**mock):
    return [sys.executable, "-m", "tests.lab.mock", "{port}", json.dumps(mock)]


def test_crashes_and_timeouts_are_results(tmp_path):
    arms = [
        Arm(name="sound", command=launch(), folder=ROOT),
        Arm(name="dies", command=launch(die_after=3), folder=ROOT),
        Arm(name="missing", command=["no-such-program", "{port}"]),
        Arm(name="exits", command=["sh", "-c", "echo 'error: no GPU'; echo bye; exit 2", "{port}"]),
        Arm(name="mute", command=["sh", "-c", "sleep 600", "{port}"], start_timeout=0.2),
    ]
    plan, before = Plan(arms=arms, workloads=[DEPTH], starts=1, check=BRIEF), set(psutil.Process().children())
    advice = asyncio.run(compare(plan, RecordFolder(tmp_path), Progress()))[-1]
    runs = {run.arm: run for run in sorted(RecordFolder(tmp_path).all(Run), key=lambda run: run.started)}
    assert {arm: (run.outcome, (run.cause or "").rpartition(": ")[2]) for arm, run in runs.items()} == {
        "sound": ("ok", ""),
        "dies": ("crashed", "out of memory"),
        "missing": ("crashed", "No such file or directory."),
        "exits": ("crashed", "no GPU"),
        "mute": ("timed out", "it was not ready after 0.2 s."),
    }
    assert runs["dies"].cells[0].requests[0].output_tokens == 8
    assert runs["sound"].cold_start_s > 0
    assert 10e6 < runs["sound"].peak_private_bytes < runs["sound"].peak_ram_bytes < 500e6
    assert advice.statement.startswith("For depth, only sound gave a result. dies failed")
    assert advice.statement.count("cannot be recommended") == 4
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=["interrupted", "killed"])
def test_an_interrupted_comparison_leaves_no_server_and_resumes(tmp_path, how):
    gate, plan, folder = tmp_path / "gate", tmp_path / "plan.toml", tmp_path / "lab"
    gated = ["sh", "-c", f'[ -e {gate} ] || {{ echo $$ > {gate}; exec sleep 600; }}; exec "$@"', "sh", *launch()]
    arms = "".join(
        f'[[arm]]\nname = "{n}"\nfolder = "{ROOT}"\ncommand = {json.dumps(c)}\n'
        for n, c in [("a", launch()), ("b", gated)]
    )
    plan.write_text(
        f'starts = 1\ncheck.only = "answer"\n{arms}[[workload]]\nkind = "depth"\nquick = true\ndepths = 0\n'
    )
    with subprocess.Popen(command("compare", plan, "-o", folder), stderr=subprocess.DEVNULL) as first:
        server = psutil.Process(int(wait_for(lambda: gate.exists() and gate.read_text())))
        wait_for(lambda: len(psutil.Process(first.pid).children()) == 2)  # and its watchdog
        first.send_signal(how)
    wait_for(lambda: not is_alive(server))
    assert order(folder) == ["a guard"]
    second = leyden("compare", plan, "-o", folder, "--json")
    assert order(folder) == ["a guard", "b guard", "a start", "b start"]
    assert json.loads(second.stdout)["claims"][-1]["verdict"] == "undecided"
