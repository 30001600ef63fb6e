"""Which of the facts or records in a reply are accepted."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from leyden.extract.documents.encoding import valid_unicode
from leyden.extract.question import FOR_FACTS, FOR_RECORDS, KINDS, Question
from leyden.extract.quotes import Quotable
from leyden.extract.records.schema import in_words, leaves
from leyden.extract.records.support import unsupported_fields

_LEAST_ECHO_WORDS = 3
_LONGEST_COMMONPLACE = 20  # characters of a record's value that may be in the prompt by chance


def list_items(reply: str, name: str) -> Iterator[Any]:
    """The whole items of the list of that name in a JSON reply, even if the reply was cut off."""
    decoder = json.JSONDecoder(strict=False)
    before_item = re.search(rf'"{name}"\s*:\s*\[\s*', reply)
    while before_item:
        try:
            item, end = decoder.raw_decode(reply, before_item.end())
        except (ValueError, RecursionError):
            return
        yield item
        before_item = re.compile(r"\s*,\s*").match(reply, end)


@dataclass(frozen=True)
class Fact:
    statement: str
    kind: str
    evidence: str  # of an accepted fact, the section's own characters
    start: int = 0  # in the section
    rejected: str | None = None
    record: dict[str, Any] | None = None
    unsupported: tuple[str, ...] = ()  # its fields whose numbers or dates the evidence does not give


def _words(text: str) -> str:
    return " ".join(re.findall(r"\w+", text.lower()))


_PLACEHOLDERS = [_words(line.partition(": ")[2]) for line in FOR_FACTS.splitlines()[2:4]]
_FOR_RECORDS = _words(FOR_RECORDS)
_OUR_WORDS = _words(" ".join([FOR_FACTS, *KINDS.values()]))


def is_an_echo(statement: str, section: str) -> bool:
    """Whether it only repeats the prompt, as a weak model's does."""
    words = _words(statement)
    if words in ("", "statement", "evidence"):
        return True
    is_ours = len(words.split()) >= _LEAST_ECHO_WORDS and words in _OUR_WORDS
    return (is_ours or any(placeholder in words for placeholder in _PLACEHOLDERS)) and words not in _words(section)


def _text_field(item: object, name: str) -> str:
    value = item.get(name) if isinstance(item, dict) else None
    return valid_unicode(value).strip() if isinstance(value, str) else ""


def _as_a_fact(item: object, text: str, question: Question) -> Fact:
    fact = Fact(_text_field(item, "statement"), _text_field(item, "kind"), _text_field(item, "evidence"))
    if not fact.statement:
        return replace(fact, rejected="empty")
    if fact.kind not in question.kinds:
        return replace(fact, rejected="bad kind")
    return replace(fact, rejected="echo") if is_an_echo(fact.statement, text) else fact


def _as_a_record(item: object, text: str, question: Question) -> Fact:
    assert question.schema
    fact = Fact("", question.schema.title, _text_field(item, "evidence"))
    try:
        given = item.get("record") if isinstance(item, dict) else None
        record = json.loads(valid_unicode(json.dumps(given, ensure_ascii=False, allow_nan=False)))
    except ValueError:
        return replace(fact, rejected="bad record")
    if not (isinstance(record, dict) and (statement := in_words(record))):
        return replace(fact, rejected="empty")
    fact = replace(fact, statement=statement, record=record)
    if question.schema.violation(record) or not record.keys() <= {path[0] for path in question.schema.columns}:
        return replace(fact, rejected="bad record")
    texts = {value.lower() for _, value in leaves(record) if isinstance(value, str) and value not in text}
    repeats_ours = any(len(words := _words(one)) > _LONGEST_COMMONPLACE and words in _FOR_RECORDS for one in texts)
    return replace(fact, rejected="echo") if repeats_ours or texts & question.schema.descriptions else fact


def validate(reply: str, text: str, question: Question) -> Iterator[Fact]:
    """Each fact of a reply about the section `text`, accepted or with the reason why it is not."""
    accepted = set()
    quotable = Quotable(text)
    for item in list_items(reply, "facts"):
        fact = (_as_a_record if question.schema else _as_a_fact)(item, text, question)
        if not any(map(str.isalnum, fact.evidence)):
            yield replace(fact, rejected="empty")
        elif fact.rejected:
            yield fact
        elif not (span := quotable.locate(fact.evidence)):
            yield replace(fact, rejected="not found")
        elif (identity := (" ".join(fact.statement.lower().split()), span)) in accepted:
            yield replace(fact, rejected="duplicate")
        else:
            accepted.add(identity)
            quote = text[slice(*span)]
            unsupported = unsupported_fields(fact.record, quote) if fact.record else ()
            yield replace(fact, evidence=quote, start=span[0], unsupported=tuple(unsupported))
