"""What a user asks of `up` or `fit`."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class HostingOptions:
    """What the user has asked for. None leaves it to the recipe."""

    model: str  # empty for all that are downloaded
    runtime: str = "auto"
    recipe: str | None = None
    gpu: str | None = None  # plan for this one, and not for what is here
    context: int | None = None
    concurrency: int | None = None
    speculate: str | None = None
    kv_cache_dtype: str | None = None
    threads: int | None = None
    tensor_parallel: int | None = None
    nodes: int = 1
    node_rank: int = 0
    head: str | None = None
    replicas: int = 1
    program: str | None = None
    image: str | None = None
    served_name: str | None = None
    flags: list[str] = field(default_factory=list)
    force: bool = False
    dry: bool = False  # nothing will be started, and the hub may be out of reach
    as_if_installed: bool = False  # Docker, and any program
    all_streams_full: bool = False  # there must be room for each stream's whole context, even where they could queue
