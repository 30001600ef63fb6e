"""What extract, judge and worker share: who answers, and how Temporal is reached."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from leyden.errors import LeydenError

if TYPE_CHECKING:
    from leyden.extract.durable.cluster import Cluster
    from leyden.extract.durable.session import ModelSource


def _temporal(meaning: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=meaning, rich_help_panel="Temporal", **more)


Model = Annotated[str | None, typer.Option(help="A model for Leyden to serve; or with --url, its name there.")]
Url = Annotated[str | None, typer.Option(help="Any OpenAI-compatible server, in place of starting one.")]
Concurrency = Annotated[int, typer.Option(min=1, max=256, help="Calls at once; for a run, over all its workers.")]
MaxTokens = Annotated[int, typer.Option(min=1, max=65536, help="The longest reply to a section.")]
Thinking = Annotated[bool, typer.Option(help="Let the model think first.")]
Address = Annotated[str | None, _temporal("A server of yours, in place of starting one.", "--temporal", metavar="HOST")]
Namespace = Annotated[str, _temporal("On that server.")]
TaskQueue = Annotated[str | None, _temporal("That the workers share.", show_default="named for the model")]
Tls = Annotated[bool | None, _temporal("Encrypt the connection.", show_default="with a key or a certificate")]
TlsCa = Annotated[Path | None, _temporal("The authority that signed the server's certificate.", metavar="FILE")]
TlsCert = Annotated[Path | None, _temporal("The client's certificate.", metavar="FILE")]
TlsKey = Annotated[Path | None, _temporal("And its key.", metavar="FILE")]
TemporalKey = Annotated[Path | None, _temporal("Temporal's API key.", metavar="FILE")]
Heartbeat = Annotated[
    float, _temporal("Of silence, before a worker counts as dead.", min=1, max=3600, metavar="SECONDS")
]
Work = Annotated[bool, _temporal("Answer sections here too. Without, --model is only a name.", "--worker/--no-worker")]


def cluster_of(address: str | None, *settings: Any) -> "Cluster":
    """`settings` are the other fields of a Cluster, in their order."""
    from leyden.extract import require_extra

    require_extra()
    from leyden.extract.durable.cluster import Cluster

    if address and ":" not in address.rpartition("]")[2]:  # the colons inside brackets are those of IPv6
        address += ":7233"
    cluster = Cluster(address, *settings)
    if not address and cluster != Cluster(heartbeat_seconds=cluster.heartbeat_seconds):
        raise typer.BadParameter("the other options for Temporal need it.", param_hint="--temporal")
    return cluster


def source_of(
    model: str | None, url: str | None, key_file: Path | None, cluster: "Cluster", work: bool = True
) -> "ModelSource":
    from leyden.client.target import Target, base_url
    from leyden.engine.loading import find_model
    from leyden.extract.durable.session import ModelSource
    from leyden.keys import read_key
    from leyden.runtimes.fit import Demand
    from leyden.runtimes.sizing import require_room

    if not work and (url or not (model and cluster.address)):
        raise typer.BadParameter("it needs --temporal and --model, and takes no --url.", param_hint="--no-worker")
    if url:
        return ModelSource(model, Target(base_url(url), model, read_key(key_file) if key_file else None))
    if not model:
        raise typer.BadParameter("give it, or --url.", param_hint="--model")
    path = Path(model).expanduser()
    name = path.absolute().name if path.exists() else model
    if not work:
        return ModelSource(name)
    try:
        require_room(model, "auto", Demand())
    except LeydenError as error:
        raise LeydenError(
            str(error).replace("--force tries", "`leyden serve --force`, with --url here, tries")
        ) from None
    return ModelSource(name, folder=find_model(model).absolute())
