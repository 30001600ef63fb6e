"""The commands, on a real Temporal server."""

import asyncio
import csv
import json
import shutil
import ssl
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from pytest import approx
from temporalio.client import Client, WorkflowHistory
from temporalio.worker import Replayer

from leyden.errors import LeydenError
from leyden.extract.durable.database import open_database
from leyden.extract.durable.workflow import ExtractionWorkflow
from leyden.extract.page import write_page
from leyden.extract.results import Results
from tests.conftest import program
from tests.extract.documents.samples import drawn
from tests.running import invoke

TEXT = "# Café\n\nGuests must “sign” in.\nIt costs €5 — daily.\n\n"
TEXT += "## Rest\n\n=1+1 is <img src=x onerror=alert(1)> two. We paraphrase this.\n"
STORED = Path(__file__).parent / "version-1"


def lines(path):
    return list(map(json.loads, path.read_text().splitlines()))


def test_copies_give_the_same_facts_at_true_offsets(extract, reader, tmp_path):
    savings = {"plain": "utf-8", "bom": "utf-8-sig", "wide": "utf-16", "windows": "cp1252"}
    for name, encoding in savings.items():
        (tmp_path / f"docs/{name}.md").write_text(TEXT, encoding, newline="\n" if name == "plain" else "\r\n")
    (tmp_path / "docs/photo.jpg").write_bytes(b"\xff\xd8")
    (tmp_path / "docs/paper.pdf").write_bytes(drawn(["Dogs bark."], ["Cats sleep."]))
    with pytest.raises(LeydenError, match=r"Not everything was read: .*photo\.jpg"):
        extract("--no-constrain")
    summary = Results(tmp_path / "out").summary().model_dump()
    assert summary["encodings"] == {str(tmp_path / "docs/windows.md"): "Windows-1252"}
    assert (summary["asked"], summary["facts"], summary["rejected"]) == (3, 14, {"not found": 4})
    assert list(summary["unreadable"]) == [str(tmp_path / "docs/photo.jpg")]
    facts = {}
    for fact in lines(tmp_path / "out/facts.jsonl"):
        facts.setdefault(Path(fact.pop("source")).stem, []).append(fact)
    assert facts["plain"] == facts["bom"] == facts["wide"] == facts["windows"]
    assert [(TEXT[f["start"] : f["end"]], f["line"], f["kind"]) for f in facts["plain"][:2]] == [
        ("Guests must “sign” in.", 3, "Constraint"),
        ("It costs €5 — daily.", 4, "Observation"),
    ]
    converted = (tmp_path / "out" / summary["texts"][str(tmp_path / "docs/paper.pdf")]).read_text()
    assert [(converted[f["start"] : f["end"]], f["page"]) for f in facts["paper"]] == [
        ("Dogs bark.", 1),
        ("Cats sleep.", 2),
    ]
    assert "docs" not in json.dumps(reader.bodies).replace("document", "")
    with (tmp_path / "out/facts.csv").open(encoding="utf-8-sig", newline="") as sheet:
        assert [row["evidence"][:5] for row in csv.DictReader(sheet)][:3] == ["Guest", "It co", "'=1+1"]
    assert 0 < summary["outside_ms"]["p50"] <= summary["outside_ms"]["p99"]


def test_only_what_changed_or_failed_is_done_again(extract, reader, tmp_path):
    (path := tmp_path / "docs/a.md").write_text(TEXT)
    assert [extract()["asked"], extract()["asked"]] == [2, 0]
    path.rename(path := path.with_name("b.md")).write_text(f"New words.\n\n{TEXT}")
    assert extract()["asked"] == 1
    extract(output="fresh")
    assert (tmp_path / "out/facts.jsonl").read_text() == (tmp_path / "fresh/facts.jsonl").read_text()
    cut = extract("--max-tokens", 2)
    assert (cut["states"], cut["facts"]) == ({"whole": 1, "cut off": 2}, 3)

    path.write_text(f"# A\npoison\n{TEXT}")
    for _ in range(2):
        reader.bodies.clear()
        with pytest.raises(LeydenError, match=r"b\.md failed: 400: too long"):
            extract()
        assert sum("Section:" in json.dumps(body) for body in reader.bodies) == 1  # a refusal is not retried
    assert Results(tmp_path / "out").summary().states == {"failed": 1, "whole": 2}


def histories(address, name):
    async def fetch():
        client = await Client.connect(address)
        found, run = [], None
        while not found or run:  # from the latest, back through those that it continues
            history = await client.get_workflow_handle(f"leyden-extraction-{name}", run_id=run).fetch_history()
            found.append(history)
            run = history.events[0].workflow_execution_started_event_attributes.continued_execution_run_id
        return found

    return asyncio.run(fetch())


def test_a_long_run_keeps_its_histories_short_and_free_of_keys(extract, reader, temporal, tmp_path):
    (tmp_path / "key").write_text(key := "sk-secret-4242")
    reader.key = key
    (tmp_path / "docs/a.md").write_text("".join(f"# {n}\nFact {n}.\n" for n in range(300)))
    assert extract("--api-key-file", tmp_path / "key")["facts"] == 300
    with open_database(tmp_path / "out/extraction.sqlite") as database:
        found = histories(temporal, database.name)
    stored = b"".join(event.SerializeToString() for history in found for event in history.events)
    assert len(found) == 2
    assert b"Fact 299." in stored
    assert key.encode() not in stored
    assert reader.url.encode() not in stored
    assert max(len(history.events) for history in found) < 2500


def test_what_version_1_stored_still_opens(tmp_path):
    history = WorkflowHistory.from_json("stored", (STORED / "history.json").read_text())
    assert asyncio.run(Replayer(workflows=[ExtractionWorkflow]).replay_workflow(history)).replay_failure is None
    results = Results(shutil.copytree(STORED, tmp_path / "out"))
    assert [fact.model_dump(exclude_unset=True) for fact in results.facts()] == lines(STORED / "facts.jsonl")
    write_page(results)
    assert "facts clean" in (results.folder / "facts.html").read_text()
    with open_database(results.folder / "extraction.sqlite") as database:
        assert [answer.text for _, answer in database.results()] == [row.reply for row in results.sections()]


def test_the_judge_and_the_page(extract, reader, temporal, tmp_path, browser):
    kinds = "This is false. A and b. It is torn. It is shy. It is never judged. Much is missed."
    (tmp_path / "docs/a.md").write_text(f"{TEXT}# Kinds\n{kinds}\n" + "".join(f"# {n}\nFact {n}.\n" for n in range(4)))
    extract("--no-constrain", output="first")
    extract()
    with (tmp_path / "out/facts.csv").open(encoding="utf-8-sig", newline="") as sheet:
        ids = [row["id"] for row in csv.DictReader(sheet)]
    (tmp_path / "labels.csv").write_text(
        f"Clean;ID\r\nYes;{ids[0]}\r\nno;{ids[1]}\r\n;{ids[2]}\r\n\r\nFALSE;{ids[4]}\r\n", "utf-16"
    )
    flags = ["--url", reader.url, "--temporal", temporal, "--labels", tmp_path / "labels.csv"]
    found = json.loads(invoke("judge", tmp_path / "first", tmp_path / "out", *flags, "--json").stdout)
    expected = {"judged": 13, "clean": 11, "supported": 12, "atomic": 12, "skipped": 1, "contradictory": 1, "missed": 1}
    assert {name: found["runs"][1][name] for name in expected} == expected
    assert found["runs"][1]["standard_error"] == approx((11 * 2 / 13**3) ** 0.5)
    assert (found["runs"][1]["low"], found["runs"][1]["high"]) == approx((0.5777, 0.9567), abs=1e-4)  # Wilson's
    assert (found["contrast"]["verdict"], found["contrast"]["gap"]) == ("tie", approx(11 / 13 - 10 / 12))
    assert found["evidence_jaccard"] == approx(6.5 / 7)
    assert found["calibration"] == {"labels": 3, "unmatched": 0, "agreement": approx(2 / 3), "kappa": approx(0.4)}
    schema = reader.bodies[-1]["response_format"]["json_schema"]["schema"]["properties"]
    assert (list(schema), next(iter(schema["verdicts"]["items"]["properties"]))) == (["verdicts", "missed"], "fact")
    assert "uncalibrated" in invoke("judge", tmp_path / "out", *flags[:4]).stdout

    page = browser(tmp_path / "out/facts.html")
    assert page.locator("mark").all_text_contents() == [
        fact["evidence"] for fact in lines(tmp_path / "out/facts.jsonl")
    ]
    assert page.locator("img").count() == 0
    statement, quote = (page.locator(".fact").first.locator(part).first.bounding_box() for part in ("p", "blockquote"))
    assert (statement["y"], statement["x"] + statement["width"] < quote["x"]) == (quote["y"], True)
    assert "not supported" in page.locator(".fact", has_text="This is false.").first.text_content()


def test_the_page_searches_and_filters_ten_thousand_facts(extract, tmp_path, browser):
    (tmp_path / "docs/a b#.pdf").write_bytes(drawn(["Dogs bark."], ["The café must shut."]))
    rules = (" ".join(f"Rule r{50 * s + n}x holds." for n in range(50)) for s in range(200))
    (tmp_path / "docs/rules.md").write_text("".join(f"# Part\n{text}\n" for text in rules))
    assert extract()["facts"] == 10_002
    page = browser(tmp_path / "out/facts.html")

    def shown():
        return page.evaluate(
            "[...document.querySelectorAll('mark')].filter(m => !m.closest('[hidden]')).map(m => m.textContent)"
        )

    for words, quotes in [("R9876x", ["Rule r9876x holds."]), ("shut cafe", ["The café must shut."])]:
        page.fill("[name=search]", words)
        assert (shown(), page.text_content("output")) == (quotes, "1 of 10,002")
    assert (
        page.evaluate("document.querySelectorAll('.fact a')[1].href")
        == (tmp_path / "docs/a b#.pdf").as_uri() + "#page=2"
    )
    page.fill("[name=search]", "")
    page.select_option("[name=source]", str(tmp_path / "docs/a b#.pdf"))
    page.select_option("[name=kind]", "Observation")
    assert shown() == ["Dogs bark."]


def test_a_sweep_sets_quality_beside_speed(reader, tmp_path):
    program("temporal")
    (tmp_path / "a.md").write_text(f"{TEXT}# Short\nYes.")
    flags = [
        "-w",
        "extract",
        "--set",
        f"paths={tmp_path / 'a.md'}",
        "--set",
        "max_tokens=[2,99]",
        "--set",
        "judge_url=self",
    ]
    low, high = json.loads(invoke("bench", reader.url, *flags, "-o", tmp_path / "lab", "--json").stdout)["cells"]
    assert [(c["max_tokens"], c["cut_off"], c["clean"]) for c in (low, high)] == [(2, 2, 3), (99, 0, 5)]
    assert (high["changed_though_uncut"], high["outside_ms"]["count"]) == (0, 3)
    assert "| clean rate | 100.0% | 100.0% |" in invoke("report", tmp_path / "lab", "--format", "markdown").stdout


@asynccontextmanager
async def behind_tls(address, pem, key):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=pem)
    context.load_cert_chain(pem, key)
    context.verify_mode = ssl.CERT_REQUIRED
    context.set_alpn_protocols(["h2"])

    async def pipe(reader, writer):
        while data := await reader.read(1 << 16):
            writer.write(data)
        writer.close()

    async def relay(reader, writer):
        inner = await asyncio.open_connection(*address.split(":"))
        await asyncio.gather(pipe(reader, inner[1]), pipe(inner[0], writer), return_exceptions=True)

    server = await asyncio.start_server(relay, "127.0.0.1", 0, ssl=context)
    yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
    server.close()


def test_temporal_behind_mutual_tls(extract, served, temporal, tmp_path):
    pem, key = tmp_path / "pem", tmp_path / "key"
    made = "req -x509 -newkey rsa:2048 -nodes -subj /CN=t"
    made += " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:false"
    subprocess.run([program("openssl"), *made.split(), "-keyout", key, "-out", pem], check=True, capture_output=True)
    (tmp_path / "docs/a.md").write_text(TEXT)
    (tmp_path / "token").write_text("token")
    flags = [
        "--temporal",
        served(behind_tls(temporal, pem, key)),
        "--tls-ca",
        pem,
        "--temporal-key-file",
        tmp_path / "token",
    ]
    with pytest.raises(LeydenError, match="cannot be used"):
        extract(*flags)
    assert extract(*flags, "--tls-cert", pem, "--tls-key", key)["facts"] == 4
