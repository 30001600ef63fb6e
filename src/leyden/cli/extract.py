"""leyden extract and leyden worker"""

import os
import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from leyden.cli import extract_options as shared
from leyden.cli.lab_options import AsJson, KeyFile
from leyden.cli.terminal import bars, run
from leyden.errors import LeydenError
from leyden.files import read_text

_MOST_KINDS = 64
_MOST_UNREADABLE = 10  # files that are listed; summary.json has them all


def _kinds(given: list[str]) -> dict[str, str]:
    """Each is NAME=MEANING, or names with commas between them."""
    kinds = {}
    for text in given:
        for entry in [text] if "=" in text else text.split(","):
            name, _, meaning = entry.partition("=")
            kinds[name.strip()] = meaning.strip()
    if len(kinds) > _MOST_KINDS or not all(name and len(name) <= 64 and name.isprintable() for name in kinds):
        raise typer.BadParameter(
            f"there may be {_MOST_KINDS}, each with a name of up to 64 characters.", param_hint="--kind"
        )
    return kinds


def _instructions(given: str) -> str:
    """One word that looks like a path is taken for one, so that a mistyped name does not reach the model."""
    if os.path.isfile(given) or re.fullmatch(r"\S*(/|\.\w+)\S*", given):  # noqa: PTH113  (pathlib's raises for a long text)
        return read_text(Path(given), "file of instructions", most_mib=1)
    return given


def _check_reading(encoding: str | None, ocr_language: str) -> None:
    try:
        b" ".decode(encoding or "ascii", "replace")
    except (LookupError, ValueError):
        raise typer.BadParameter(f"{encoding} is not known; cp1251 and gbk are.", param_hint="--encoding") from None
    if not re.fullmatch(r"\w[\w/+]*", ocr_language):
        raise typer.BadParameter("`tesseract --list-langs` has the names.", param_hint="--ocr-language")


def extract(
    paths: Annotated[
        list[Path], typer.Argument(help="Markdown, text, HTML, PDF, DOCX, XLSX, PPTX or e-mail, or folders.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="For the facts, and the run's state.")],
    model: shared.Model = None,
    url: shared.Url = None,
    api_key_file: KeyFile = None,
    kind: Annotated[
        list[str] | None, typer.Option(metavar="NAME[=MEANING]", show_default="Observation, Constraint")
    ] = None,
    schema: Annotated[Path | None, typer.Option(metavar="FILE", help="Your own record, as JSON Schema.")] = None,
    instructions: Annotated[str, typer.Option(metavar="TEXT|FILE", help="What to draw out, and how.")] = "",
    examples: Annotated[Path | None, typer.Option(metavar="FILE", help="Texts, each with its records.")] = None,
    encoding: Annotated[
        str | None, typer.Option(metavar="NAME", help="Of the files that are not Unicode.", show_default="detected")
    ] = None,
    ocr_language: Annotated[str, typer.Option(metavar="NAME", help="Tesseract's, such as deu or eng+fra.")] = "eng",
    section_tokens: Annotated[int, typer.Option(min=64, max=16384, help="The longest section.")] = 1024,
    max_tokens: shared.MaxTokens = 4096,
    temperature: Annotated[float, typer.Option(min=0, max=2)] = 0,
    thinking: shared.Thinking = False,
    thinking_budget: Annotated[int | None, typer.Option(min=0, help="Tokens; it turns thinking on.")] = None,
    constrain: Annotated[
        bool | None,
        typer.Option(help="Hold the evidence to the section while decoding.", show_default="where possible"),
    ] = None,
    compact: Annotated[bool, typer.Option(help="JSON without whitespace.")] = True,
    concurrency: shared.Concurrency = 8,
    as_json: AsJson = False,
    temporal: shared.Address = None,
    namespace: shared.Namespace = "default",
    task_queue: shared.TaskQueue = None,
    tls: shared.Tls = None,
    tls_ca: shared.TlsCa = None,
    tls_cert: shared.TlsCert = None,
    tls_key: shared.TlsKey = None,
    temporal_key_file: shared.TemporalKey = None,
    heartbeat: shared.Heartbeat = 10,
    work: shared.Work = True,
) -> None:
    """Turn documents into facts that each carry a quote. The same command resumes, and redoes only what has changed."""
    cluster = shared.cluster_of(
        temporal, namespace, task_queue, tls, tls_ca, tls_cert, tls_key, temporal_key_file, heartbeat
    )
    from leyden.extract import extraction, sentences
    from leyden.extract.documents.document import ReadingOptions
    from leyden.extract.documents.files import DATABASE_NAME, find_documents
    from leyden.extract.durable.session import open_session
    from leyden.extract.page import write_page
    from leyden.extract.question import KINDS, Question
    from leyden.extract.results import Results, Summary
    from leyden.extract.tasks import Decoding
    from leyden.lab.report.text import printable

    if not next(find_documents(paths), None):
        raise LeydenError(f"There is no file in {', '.join(map(str, paths))}.")
    if any(path.resolve() == output.resolve() for path in paths):
        raise typer.BadParameter(
            "it cannot be a folder of documents itself; a folder inside one will do.", param_hint="--output"
        )
    decoding = Decoding(
        max_tokens=max_tokens,
        temperature=temperature,
        thinking=thinking or thinking_budget is not None,
        thinking_budget=thinking_budget,
        compact=compact,
    )
    if kind and schema:
        raise typer.BadParameter("it contradicts --schema.", param_hint="--kind")
    _check_reading(encoding, ocr_language)
    question = Question.of(_kinds(kind) if kind else KINDS, schema, _instructions(instructions), examples)
    reading = ReadingOptions(encoding, ocr_language)
    settings = extraction.ExtractionSettings(decoding, question, section_tokens, constrain, reading=reading)
    source = shared.source_of(model, url, api_key_file, cluster, work)

    async def main() -> Summary:
        with bars() as progress:
            async with open_session(output / DATABASE_NAME, source, cluster, concurrency, progress) as session:
                summary = await extraction.extract(session, paths, settings, output)
                write_page(Results(output))
                return summary

    summary = run(main(), "Interrupted. The same command resumes.")
    unread = sentences.what_is_unread(summary)
    if as_json:
        print(summary.model_dump_json(indent=2))
    else:
        for line in sentences.describe_run(summary):
            print(printable(line))
        for line in unread[:_MOST_UNREADABLE]:
            print(printable(f"  {line}"))
    asked = sentences.counted(summary.asked, "section")
    print(f"{asked} went to the model. See {output / 'facts.html'}.", file=sys.stderr)
    if "failed" in summary.states:
        failed = next(row for row in Results(output).sections() if row.error)
        raise LeydenError(printable(f"A section of {failed.source} failed: {failed.error}"))
    if unread:
        more = f"; and {len(unread) - 1:,} more" if unread[1:] else ""
        raise LeydenError(printable(f"Not everything was read: {unread[0]}{more}. The rest has its results."))


def worker(
    temporal: Annotated[str, typer.Option(metavar="HOST", help="The server that the run uses.")],
    model: shared.Model = None,
    url: shared.Url = None,
    api_key_file: KeyFile = None,
    concurrency: shared.Concurrency = 8,
    folder: Annotated[
        Path | None,
        typer.Option("--dir", help="For its logs and the answers that it keeps.", show_default="a temporary one"),
    ] = None,
    namespace: shared.Namespace = "default",
    task_queue: shared.TaskQueue = None,
    tls: shared.Tls = None,
    tls_ca: shared.TlsCa = None,
    tls_cert: shared.TlsCert = None,
    tls_key: shared.TlsKey = None,
    temporal_key_file: shared.TemporalKey = None,
) -> None:
    """Answer the sections of runs that are started elsewhere, until it is stopped."""
    cluster = shared.cluster_of(temporal, namespace, task_queue, tls, tls_ca, tls_cert, tls_key, temporal_key_file)
    import tempfile

    from leyden.extract.durable.session import open_session

    source = shared.source_of(model, url, api_key_file, cluster)

    async def main(database: Path) -> None:
        with bars() as progress:
            async with open_session(database, source, cluster, concurrency, progress) as session:
                await session.work()

    with tempfile.TemporaryDirectory() as scratch:
        run(main((folder or Path(scratch)) / "worker.sqlite"), "Stopped.")
