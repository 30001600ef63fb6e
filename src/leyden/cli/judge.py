"""leyden judge"""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from leyden.cli import extract_options as shared
from leyden.cli.lab_options import AsJson, KeyFile, bars, run
from leyden.errors import LeydenError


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
    from leyden.extract.durable.session import session
    from leyden.extract.judging import judge as judging
    from leyden.extract.judging import quality
    from leyden.extract.page import write_page
    from leyden.extract.results import Judgement, Results
    from leyden.extract.tasks import Decoding
    from leyden.lab.report.text import printable

    runs = [Results(path) for path in (folder, other) if path]
    facts, given = [results.by_section() for results in runs], quality.read_labels(labels) if labels else None
    source = shared.source_of(model, url, api_key_file, cluster, work)

    async def main() -> list[Judgement]:
        with bars() as progress:
            async with session(folder / "judge.sqlite", source, cluster, concurrency, progress) as opened:
                return [
                    await judging.judge(opened, results, Decoding("", "", max_tokens, 0, thinking)) for results in runs
                ]

    judgements = run(main(), "Interrupted. The same command resumes.")
    checked = quality.calibration(judgements, given) if given else None
    found: dict[str, Any] = {"judge": judgements[0].judge, "calibration": checked, "runs": []}
    lines = []
    for results, judgement in zip(runs, judgements, strict=True):
        write_page(results, checked)
        found["runs"].append({"folder": str(results.folder)} | (figures := quality.figures(judgement)))
        lines += [f"{results.folder}: " + " ".join(sentences.of_a_judgement(judgement.judge, figures))]
    if other:
        found |= {
            "contrast": quality.contrast(*judgements),
            "evidence_jaccard": (shared_quotes := quality.jaccard(*facts)),
        }
        lines.append(sentences.of_a_contrast(str(folder), str(other), found["contrast"]))
        lines += [] if shared_quotes is None else [f"Their evidence has a Jaccard index of {shared_quotes:.2f}."]
    print(
        json.dumps(found, indent=2)
        if as_json
        else "\n".join(map(printable, [*lines, sentences.of_a_calibration(checked)]))
    )
    if failed := sum(judgement.failed_calls for judgement in judgements):
        raise LeydenError(
            f"{sentences.counted(failed, 'call')} of the judge failed; the same command tries them again."
        )
