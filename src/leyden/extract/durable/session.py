"""Everything that a command needs to have a model answer tasks: the servers, the connection and the state."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from leyden.checkpoint.weights import Weights
from leyden.client.http import Client
from leyden.client.reply import CHAT
from leyden.client.runtime import Runtime, identify
from leyden.client.target import Target
from leyden.extract.durable.activities import Model
from leyden.extract.durable.coordinator import Cluster, Coordinator
from leyden.extract.durable.database import State, opened
from leyden.extract.durable.servers import Servers, holding
from leyden.extract.requests import takes_grammars
from leyden.extract.tasks import Decoding, Task
from leyden.hub.locate import Reference
from leyden.lab.runs import first_token
from leyden.progress import Progress


@dataclass(frozen=True)
class Source:
    """Who answers: a server at `target`, Leyden on the files in `folder`, or else only workers elsewhere."""

    name: str | None
    target: Target | None = None
    folder: Path | None = None


class Session:
    """It starts a server only when that is first needed, so a run with nothing to do starts none."""

    def __init__(
        self, stack: AsyncExitStack, servers: Servers, state: State, source: Source, cluster: Cluster, concurrency: int
    ) -> None:
        self.state, self.progress = state, servers.progress
        self._stack, self._servers, self._source, self._cluster = stack, servers, source, cluster
        self._concurrency = concurrency
        self._model: Model | None = None
        self._coordinator: Coordinator | None = None

    async def model(self) -> Model | None:
        source = self._source
        if not self._model and (target := source.target or source.folder):
            if isinstance(target, Path):
                target = await self._stack.enter_async_context(
                    self._servers.model(target, str(source.name), self._concurrency)
                )
            client = await self._stack.enter_async_context(Client(target))
            runtime = await identify(client)
            if runtime.name in ("ollama", "lmstudio"):  # they describe a model only once it is loaded
                runtime = await first_token(client, CHAT)
            self._model = Model(client, runtime, self.state)
        return self._model

    async def decoding(self, settings: Decoding) -> Decoding:
        """With the model's name, and what makes its answers differ from another's of that name."""
        if folder := self._source.folder:
            receipt = Reference.of(folder).receipt
            weights = receipt.manifest.commit if receipt else Weights(folder).fingerprint()
            return replace(settings, model=str(self._source.name), identity=f"leyden {weights}")
        runtime = (
            model.runtime if (model := await self.model()) else Runtime(name="workers", model=str(self._source.name))
        )
        known = filter(None, (runtime.name, runtime.quantization, runtime.weights_digest))
        return replace(settings, model=runtime.model, identity=" ".join(known))

    async def takes_grammars(self, decoding: Decoding) -> bool | None:
        """None where only workers elsewhere can tell."""
        if self._source.folder:
            return True
        return await takes_grammars(model.client, model.runtime, decoding) if (model := await self.model()) else None

    async def coordinator(self) -> Coordinator:
        if not self._coordinator:
            own = not self._cluster.address
            address = self._cluster.address or await self._stack.enter_async_context(self._servers.temporal())
            client = await self._cluster.connect(address, 60 * own)
            failure: asyncio.Future[None] = self._servers.failure
            self._coordinator = Coordinator(
                client, self._cluster, self.state, self.progress, failure, await self.model()
            )
        return self._coordinator

    async def answer(self, what: str, decoding: Decoding, work: Iterable[tuple[Task, object]]) -> int:
        """Gives the number of tasks that had no answer yet. `state.results` then has them all."""
        await self.state.plan(work)
        done, total = self.state.counts()
        if done < total:
            await (await self.coordinator()).answer(what, decoding.model, self._concurrency)
        return total - done


@asynccontextmanager
async def session(
    database: Path, source: Source, cluster: Cluster, concurrency: int, progress: Progress
) -> AsyncIterator[Session]:
    async with AsyncExitStack() as stack:
        lock = stack.enter_context(holding(folder := database.parent / "work"))
        state = stack.enter_context(opened(database))
        yield Session(stack, Servers(folder, lock, progress), state, source, cluster, concurrency)
