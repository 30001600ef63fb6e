"""leyden judge"""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from leyden.cli import extract_options as shared
from leyden.cli.lab_options import AsJson, KeyFile
from leyden.cli.terminal import bars, run
from leyden.errors import LeydenError


def _print(report: dict[str, Any]) -> None:
    from leyden.extract import sentences
    from leyden.lab.report.text import printable

    lines = []
    for figures in report["runs"]:
        lines.append(f"{figures['folder']}: " + " ".join(sentences.describe_judgement(report["judge"], figures)))
    if "contrast" in report:
        first, second = (figures["folder"] for figures in report["runs"])
        lines.append(sentences.describe_contrast(first, second, report["contrast"]))
        if report["evidence_jaccard"] is not None:
            lines.append(f"Their evidence has a Jaccard index of {report['evidence_jaccard']:.2f}.")
    lines.append(sentences.describe_calibration(report["calibration"]))
    for line in lines:
        print(printable(line))


def judge(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="What `extract` wrote.")],
    other: Annotated[Path | None, typer.Argument(metavar="[OTHER]", help="A second run, to hold against it.")] = None,
    model: shared.Model = None,
    url: shared.Url = None,
    api_key_file: KeyFile = None,
    labels: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Yours, to check the judge: id and clean.")
    ] = None,
    max_tokens: shared.MaxTokens = 4096,
    thinking: shared.Thinking = False,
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
    """Have a model judge a run's facts, or those of two runs. The same command resumes."""
    cluster = shared.cluster_of(
        temporal, namespace, task_queue, tls, tls_ca, tls_cert, tls_key, temporal_key_file, heartbeat
    )
    from leyden.extract import sentences
    from leyden.extract.durable.session import open_session
    from leyden.extract.judging import judge as judging
    from leyden.extract.judging import quality
    from leyden.extract.judging.labels import calibration, read_labels
    from leyden.extract.page import write_page
    from leyden.extract.results import Judgement, Results
    from leyden.extract.tasks import Decoding

    runs = [Results(path) for path in (folder, other) if path]
    facts = [results.facts_by_section() for results in runs]  # a wrong folder is refused before any server starts
    user_labels = read_labels(labels) if labels else None
    source = shared.source_of(model, url, api_key_file, cluster, work)
    decoding = Decoding(max_tokens=max_tokens, thinking=thinking)

    async def main() -> list[Judgement]:
        with bars() as progress:
            async with open_session(folder / "judge.sqlite", source, cluster, concurrency, progress) as session:
                return [await judging.judge(session, results, decoding) for results in runs]

    judgements = run(main(), "Interrupted. The same command resumes.")
    agreement = calibration(judgements, user_labels) if user_labels else None
    report: dict[str, Any] = {"judge": judgements[0].judge, "calibration": agreement, "runs": []}
    for results, judgement in zip(runs, judgements, strict=True):
        write_page(results, agreement)
        report["runs"].append({"folder": str(results.folder)} | quality.figures(judgement))
    if other:
        report["contrast"] = quality.contrast(*judgements)
        report["evidence_jaccard"] = quality.jaccard(*facts)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _print(report)
    if failed := sum(judgement.failed_calls for judgement in judgements):
        calls = sentences.counted(failed, "call")
        raise LeydenError(f"{calls} of the judge failed; the same command tries them again.")
