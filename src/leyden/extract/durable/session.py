"""Everything that a command needs to have a model answer tasks: the servers, the connection and the database."""

import hashlib
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from leyden.checkpoint.weights import Weights
from leyden.client.http import Client
from leyden.client.reply import CHAT
from leyden.client.runtime import Runtime, identify
from leyden.client.target import Target
from leyden.extract.durable.activities import ModelActivities
from leyden.extract.durable.cluster import Cluster
from leyden.extract.durable.coordinator import Coordinator, model_worker
from leyden.extract.durable.database import AnswerDatabase, open_database
from leyden.extract.durable.sealing import sealing_converter
from leyden.extract.durable.servers import OwnServers, lock_folder
from leyden.extract.requests import takes_grammars
from leyden.extract.tasks import Decoding, Task
from leyden.hub.locate import Reference
from leyden.lab.runs import first_token
from leyden.progress import Progress


@dataclass(frozen=True)
class ModelSource:
    """Who answers: a server at `target`, Leyden on the files in `folder`, or else only workers elsewhere."""

    name: str | None
    target: Target | None = None
    folder: Path | None = None


class Session:
    """It starts a server only when that is first needed, so a run with nothing to do starts none."""

    def __init__(
        self,
        stack: AsyncExitStack,
        servers: OwnServers,
        database: AnswerDatabase,
        source: ModelSource,
        cluster: Cluster,
        concurrency: int,
    ) -> None:
        self.database = database
        self.progress = servers.progress
        self._stack = stack
        self._servers = servers
        self._source = source
        self._cluster = cluster
        self._concurrency = concurrency
        self._model: ModelActivities | None = None
        self._coordinator: Coordinator | None = None

    async def model(self) -> ModelActivities | None:
        """None where only workers elsewhere reach the model."""
        if self._model:
            return self._model
        target = self._source.target
        if not target and self._source.folder:
            server = self._servers.model(self._source.folder, str(self._source.name), self._concurrency)
            target = await self._stack.enter_async_context(server)
        if not target:
            return None
        client = await self._stack.enter_async_context(Client(target))
        runtime = await identify(client)
        if runtime.name in ("ollama", "lmstudio"):  # they describe a model only once it is loaded
            runtime = await first_token(client, CHAT)
        self._model = ModelActivities(client, runtime, self.database)
        return self._model

    async def decoding(self, settings: Decoding) -> Decoding:
        """With the model's name, and what makes its answers differ from another's of that name."""
        if folder := self._source.folder:
            receipt = Reference.of(folder).receipt
            weights = receipt.manifest.commit if receipt else Weights(folder).fingerprint()
            return replace(settings, model=str(self._source.name), identity=f"leyden {weights}")
        model = await self.model()
        runtime = model.runtime if model else Runtime(name="workers", model=str(self._source.name))
        identity = " ".join(filter(None, (runtime.name, runtime.quantization, runtime.weights_digest)))
        if not self._is_as_first_met(f"{runtime.model} {identity}", runtime):
            identity += " " + hashlib.sha256(runtime.weights_traits.encode()).hexdigest()[:16]
        return replace(settings, model=runtime.model, identity=identity)

    def _is_as_first_met(self, name: str, runtime: Runtime) -> bool:
        return self.database.first_traits(name, runtime.weights_traits) == runtime.weights_traits

    async def takes_grammars(self, decoding: Decoding, for_records: bool = False) -> bool | None:
        """None where only workers elsewhere can tell."""
        if self._source.folder:
            return True
        model = await self.model()
        if model and for_records and model.runtime.name != "leyden":  # only its grammars can hold a JSON schema
            return False
        return await takes_grammars(model.client, model.runtime, decoding) if model else None

    async def coordinator(self) -> Coordinator:
        if self._coordinator:
            return self._coordinator
        if self._cluster.address:
            client = await self._cluster.connect(self._cluster.address)
        else:
            address = await self._stack.enter_async_context(self._servers.temporal())
            converter = sealing_converter(self._servers.history_key())
            client = await self._cluster.connect(address, retry_seconds=60, converter=converter)  # it may be starting
        model = await self.model()
        self._coordinator = Coordinator(
            client, self._cluster, self.database, self.progress, self._servers.failure, model
        )
        return self._coordinator

    async def answer(self, step: str, decoding: Decoding, work: AsyncIterable[tuple[Task, object]]) -> int:
        """Gives the number of tasks that had no answer yet. `database.results` then has them all."""
        await self.database.replace_tasks(work)
        answered, total = self.database.counts()
        if answered < total:
            coordinator = await self.coordinator()
            await coordinator.answer(step, decoding.model, self._concurrency)
        return total - answered

    async def work(self) -> None:
        """Answers the tasks of runs that are started elsewhere, until it is cancelled or its server keeps dying."""
        coordinator = await self.coordinator()
        assert coordinator.model
        runtime = coordinator.model.runtime
        if not self._is_as_first_met(runtime.model, runtime):  # a run without a worker of its own could not tell
            self.database.forget_all()
            self.database.first_traits(runtime.model, runtime.weights_traits)
        queue = self._cluster.queue(runtime.model)
        async with model_worker(coordinator.client, queue, coordinator.model, self._concurrency):
            self.progress.step(f"working on the queue {queue}")
            await self._servers.failure


@asynccontextmanager
async def open_session(
    database_file: Path, source: ModelSource, cluster: Cluster, concurrency: int, progress: Progress
) -> AsyncIterator[Session]:
    folder = database_file.parent / "work"
    async with AsyncExitStack() as stack:
        lock = stack.enter_context(lock_folder(folder))
        database = stack.enter_context(open_database(database_file))
        yield Session(stack, OwnServers(folder, lock, progress), database, source, cluster, concurrency)
