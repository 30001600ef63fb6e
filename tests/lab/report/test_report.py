import csv
import io
import json
import shutil
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from leyden.lab.analysis.claims import make_claims
from leyden.lab.records.folder import RecordFolder
from leyden.lab.report.study import studies
from leyden.lab.workloads import Depth, Rate, Sweep
from tests.lab.mock import Mock
from tests.lab.test_compare import BASE, REPLAY, compared
from tests.running import invoke

HOSTILE = "=<img src=x onerror=alert(1)>|$\\x$ [red]\x1b[2J日本"
STORED = Path(__file__).parents[1] / "version-1"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    small = {"prompt_tokens": 40, "output_tokens": 12, "warmup": 0}
    workloads = [Depth(depths=[0, 200], requests=1, **small), Sweep(concurrency=[1, 2], waves=1, **small)]
    mocks = {"steady": Mock(**BASE), HOSTILE: Mock(**BASE | {"decode": 0.02, "stall_every": 0.7})}
    compared(folder := tmp_path_factory.mktemp("lab"), mocks, [*workloads, Rate(requests=2, **small), REPLAY], starts=2)
    return folder


def report(*arguments):
    return invoke("report", *arguments).stdout


def test_the_terminal(folder):
    text = report(folder)
    assert "[red]" in text
    assert "\x1b" not in text
    assert all(f"- For {workload}, " in text for workload in ("depth", "sweep", "rate", "replay"))


def test_markdown(folder):
    html = MarkdownIt("commonmark").enable("table").render(report(folder, "--format", "markdown"))
    assert "<img" not in html
    assert "&lt;img src=x onerror=alert(1)&gt;|$\\x$ [red]" in html
    assert html.count("<table>") == 6


def test_csv(folder):
    rows = list(csv.DictReader(io.StringIO(report(folder, "--format", "csv"))))
    assert {row["arm"] for row in rows} == {"steady", f"'{HOSTILE}"}
    chosen = [
        row["value"] for row in rows if (row["arm"], row["cell"], row["metric"]) == ("steady", "replay", "itl_ms.p50")
    ]
    assert list(map(float, chosen)) == pytest.approx([10] * 3)


def test_the_page_in_a_browser(folder, tmp_path, browser):
    report(folder, "-o", tmp_path / "page.html", "--charts", tmp_path)
    page = browser(tmp_path / "page.html")
    titles = page.locator("[role=img]").evaluate_all("all => all.map(one => one.ariaLabel)")
    assert titles[:5] == [
        "depth: speed by depth",
        "sweep: speed against throughput",
        "rate: waits by arrival rate",
        "replay: first token and cache hit by turn",
        "Drift and stalls",
    ]
    assert len(list(tmp_path.glob("*.svg"))) == len(titles)
    assert all(svg.bounding_box()["height"] > 200 for svg in page.locator("svg").all())
    assert "<img src=x onerror=alert(1)>|$\\x$" in page.locator("svg").first.text_content()
    areas = page.locator("clipPath rect").evaluate_all(
        "all => all.map(one => [one.width, one.height].map(x => x.baseVal.value))"
    )
    assert min(map(min, areas)) > 120  # points, of each chart's axes
    assert page.locator("img, script").count() == 0
    ids = page.locator("[id]").evaluate_all("all => all.map(one => one.id)")
    links = page.locator("a").evaluate_all("all => all.map(one => one.hash.slice(1))")
    assert len(ids) == len(set(ids))
    assert {path.stem for path in folder.glob("*.json")} <= set(links) <= set(ids)
    page.locator(".advice summary").first.click()
    page.locator(".advice").first.get_by_role("link", name="steady start 2").click()
    assert "steady start 2" in page.locator(":target").inner_text()
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_records_of_version_1_open_whole(tmp_path):
    (study,) = studies(RecordFolder(shutil.copytree(STORED, tmp_path / "lab")))
    for record in (*study.evidence.runs, *study.evidence.configurations.values(), *study.claims):
        stored = json.loads((STORED / f"{record.id}.json").read_text())
        assert record.model_dump(mode="json", exclude_unset=True) | {"format": "leyden-lab", "version": 1} == stored
    assert [claim.verdict for claim in make_claims(study.id, study.evidence)] == [
        claim.verdict for claim in study.claims
    ]
