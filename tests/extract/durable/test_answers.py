"""Which answers are kept, and who can read them."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from leyden.errors import LeydenError
from leyden.extract.durable import activities
from leyden.extract.results import Results
from tests.conftest import program
from tests.running import invoke

STORED = Path(__file__).parents[1] / "version-1"


@pytest.mark.parametrize("end", ["abort", "error event"])
def test_a_reply_that_ends_badly_is_asked_for_again(extract, reader, tmp_path, monkeypatch, end):
    monkeypatch.setattr(activities, "_MOST_FAILURES", 1)
    (tmp_path / "docs/a.md").write_text("Dogs bark.")
    reader.bad_end, reader.good_requests = end, 1
    with pytest.raises(LeydenError, match=r"abort|out of memory"):
        extract()
    assert list(Results(tmp_path / "out").facts()) == []
    reader.bad_end = None
    assert [(summary["asked"], summary["facts"]) for summary in (extract(), extract())] == [(1, 1), (0, 1)]


def test_version_1_resumes_and_only_its_aborted_answer_is_asked_for_again(extract, tmp_path):
    """The database is one that version 1 wrote for this document."""
    (tmp_path / "docs/a.md").write_text("# Doors\nGuests must sign in.\n# Hours\nIt opens at six.\n")
    (out := tmp_path / "out").mkdir()
    shutil.copy(STORED / "resumable.sqlite", out / "extraction.sqlite")
    with closing(sqlite3.connect(out / "extraction.sqlite")) as database, database:
        database.execute(
            "UPDATE answers SET answer = json_set(answer, '$.finish', 'abort') WHERE key = (SELECT min(key) FROM tasks)"
        )
    summary = extract()
    assert (summary["asked"], summary["facts"]) == (1, 2)


def test_other_weights_under_the_same_name_get_their_own_answers(extract, reader, tmp_path):
    (tmp_path / "docs/a.md").write_text("Dogs bark.")
    asked = []
    for reader.weights in ("one", "other", "one"):
        asked.append(extract()["asked"])
    assert asked == [1, 1, 0]


@pytest.mark.parametrize("dialect", ["ollama", "unknown"])
def test_a_server_that_cuts_a_section_fails_it(extract, reader, tmp_path, dialect):
    reader.dialect, reader.faults, reader.context = dialect, ["truncates"], 300
    (tmp_path / "docs/a.md").write_text(f"# Short\nDogs bark.\n# Long\n{'It is so. ' * 80}")
    with pytest.raises(LeydenError, match="context is too short"):
        extract()
    assert Results(tmp_path / "out").summary().states == {"whole": 1, "failed": 1}


def test_the_commands_own_temporal_never_has_the_text(reader, tmp_path):
    program("temporal")
    (tmp_path / "a.md").write_text("The password is swordfish.")
    out = tmp_path / "out"
    assert (
        json.loads(invoke("extract", tmp_path / "a.md", "-o", out, "--url", reader.url, "--json").stdout)["facts"] == 1
    )
    stored = b"".join(path.read_bytes() for path in (out / "work").glob("*.sqlite*"))
    assert b"binary/encrypted" in stored
    assert b"swordfish" not in stored
    assert [path.stat().st_mode & 0o77 for path in (out, out / "work", out / "work/history.key")] == [0, 0, 0]
