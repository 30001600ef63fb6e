"""The user's own record."""

import csv
import json

import pytest

from leyden.errors import LeydenError
from leyden.extract.facts import validate
from leyden.extract.question import Question
from leyden.extract.records.support import unsupported_fields
from tests.running import invoke

SCHEMA = {
    "title": "Fee",
    "type": "object",
    "properties": {"amount": {"type": "number"}, "terms": {"$ref": "#/$defs/terms"}},
    "required": ["amount"],
    "$defs": {"terms": {"type": "object", "properties": {"payer": {"type": "string", "description": "Who pays"}}}},
}


@pytest.fixture
def schema(tmp_path):
    (path := tmp_path / "fee.json").write_text(json.dumps(SCHEMA), "utf-16")
    return path


@pytest.mark.parametrize(
    ("quote", "given", "not_given"),
    [
        ("a fee of €1,200.50", [1200.5, "1200.50 euros"], [200, 1.2, 1200, -1200.5]),
        ("1.200,50 Euro", [1200.5], [1.2]),
        ("thirty days", [30], [3]),
        ("4% of $2.5 million", [4, 0.04, 2_500_000], [25, 2500]),
        ("at -5 °C", [-5], [5]),
        ("10³ litres", [1000], [103]),
        ("by 1 March 2027", ["2027-03-01", 2027], ["2027-01-03", "2028-03-01"]),
        ("am 3. März 2027", ["2027-03-03"], ["2027-05-03"]),
        ("in March 2027", ["March"], ["2027-03-01"]),
    ],
)
def test_a_number_or_a_date_must_be_in_its_quote(quote, given, not_given):
    record = {f"yes{n}": value for n, value in enumerate(given)} | {f"no{n}": v for n, v in enumerate(not_given)}
    assert unsupported_fields(record, quote) == [f"no{n}" for n in range(len(not_given))]


def test_a_record_must_fit_its_schema(schema):
    records = [
        {"amount": 5},
        {"amount": "5"},
        {"amount": 5, "more": 1},
        {},
        {"amount": 5, "terms": {"payer": "Who pays"}},
    ]
    reply = json.dumps({"facts": [{"evidence": "Pay 5.", "record": record} for record in records]})
    found = validate(reply, "Pay 5.", Question.of({}, schema, "", None))
    assert [fact.rejected for fact in found] == [None, "bad record", "bad record", "empty", "echo"]


@pytest.mark.parametrize(
    ("schema_text", "example", "words"),
    [
        ("{", None, "not JSON"),
        ('{"fee": "number"}', None, "properties"),
        ('{"properties": {"a": {"type": "money"}}}', None, "cannot be used"),
        ('{"properties": {"a": {"$ref": "other.json"}}}', None, "does not point into the file"),
        (json.dumps(SCHEMA), {"evidence": "Pay 6.", "record": {"amount": 6}}, "example 1: the evidence"),
        (json.dumps(SCHEMA), {"evidence": "Pay 5.", "record": {"amount": "5"}}, "example 1: a record does not fit"),
    ],
)
def test_mistakes_in_a_schema_or_an_example(tmp_path, schema_text, example, words):
    (tmp_path / "schema").write_text(schema_text)
    (tmp_path / "examples").write_text(json.dumps({"text": "Pay 5.", "records": [example]}))
    with pytest.raises(LeydenError, match=words):
        Question.of({}, tmp_path / "schema", "", example and tmp_path / "examples")


def test_records_through_extract_the_judge_and_a_sweep(extract, reader, temporal, schema, tmp_path, browser):
    (tmp_path / "docs/a.md").write_text("Guests pay 40 euros. We misread 70 euros.")
    example = {"text": "Pay 5.", "records": [{"evidence": "Pay 5.", "record": {"amount": 5}}]}
    (tmp_path / "examples.json").write_text(json.dumps([example], indent=1))
    summary = extract("--schema", schema, "--instructions", "Only fees.", "--examples", tmp_path / "examples.json")
    assert (summary["facts"], summary["flagged"]) == (2, 1)
    prompt = reader.bodies[-1]["messages"][0]["content"]
    assert all(part in prompt for part in ("Only fees.", "Pay 5.", '"amount"'))
    with (tmp_path / "out/facts.csv").open(encoding="utf-8-sig", newline="") as sheet:
        rows = [
            [row[name] for name in ("amount", "terms.payer", "unsupported", "evidence")]
            for row in csv.DictReader(sheet)
        ]
    assert rows == [["40", "Guests", "", "Guests pay 40 euros."], ["71", "We", "amount", "We misread 70 euros."]]

    judged = json.loads(invoke("judge", tmp_path / "out", "--url", reader.url, "--temporal", temporal, "--json").stdout)
    assert judged["runs"][0]["judged"] == 2
    settings = [f"paths={tmp_path / 'docs'}", f"schema={schema}", "judge_url=self"]
    flags = [flag for setting in settings for flag in ("--set", setting)]
    (cell,) = json.loads(invoke("bench", reader.url, "-w", "extract", *flags, "-o", tmp_path / "lab", "--json").stdout)[
        "cells"
    ]
    assert (cell["facts"], cell["flagged"], cell["clean"]) == (2, 1, 2)

    page = browser(tmp_path / "out/facts.html")
    page.get_by_label("Mark").select_option("flagged")
    assert page.locator("mark:visible").all_text_contents() == ["We misread 70 euros."]


def test_a_real_server_follows_the_schema_and_quotes_the_section(smollm, temporal, schema, tmp_path):
    (tmp_path / "a.md").write_text(text := "The tenant pays a fee of 40 euros.")
    flags = ["--model", smollm, "--schema", schema, "--temporal", temporal, "--max-tokens", 80, "--json"]
    summary = json.loads(invoke("extract", tmp_path / "a.md", "-o", tmp_path / "out", *flags).stdout)
    assert (summary["settings"]["constrain"], summary["notes"]) == (True, [])
    assert summary["rejected"].keys() <= {"duplicate", "echo"}
    reply = json.loads((tmp_path / "out/sections.jsonl").read_text())["reply"]
    assert reply == '{"facts":[]}' or reply.split('"')[5] in text
