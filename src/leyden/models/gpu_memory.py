"""How a GPU's memory is shared out once the weights are on it. The engine and `leyden fit` both go by this."""

from dataclasses import dataclass

from leyden.backends.base import PAGE_TOKENS
from leyden.backends.gpu.dry_run import GpuDryRun, GpuWorkspace
from leyden.backends.gpu.graphs import MOST_GRAPH_ROWS, bucket_of
from leyden.backends.gpu.layout import blocks_of
from leyden.backends.gpu.store import frame_bytes
from leyden.checkpoint.sizes import Sizes
from leyden.models.config import ModelConfig
from leyden.models.drafters.block_config import BlockDrafterConfig
from leyden.models.footprint import Footprint

DEFAULT_STREAMS = 256
# The first gives each of Lightning's experts about 400 rows. The others are for a card that the weights nearly fill.
STEP_TOKENS = (8192, 4096, 2048, 1024)
DRIVER_BYTES = 512 << 20  # an allowance for the driver's own context, for when what is free cannot be asked
RESERVE_BYTES = 256 << 20  # left free: for kernels and graphs, and for what overflows the workspace
LEAST_AUTO_CONTEXT = 8192  # unless a context is asked for, a GPU that holds less than this counts as too small
_WANTED_CONTEXT = 32768  # steps are made smaller before the context falls below this
_WANTED_STREAMS = 4  # or the sequences below this
_ROWS_A_STREAM = 4  # a token and three drafts
_SLOTS_A_STREAM = 3  # its own, one for the step ahead, and a snapshot


@dataclass(frozen=True)
class GpuPools:
    step_tokens: int
    heap_bytes: int
    graph_bytes: int
    graph_rows: int
    streams: int
    slot_frames: int
    page_frames: int
    context: int


class GpuMemory:
    def __init__(
        self, config: ModelConfig, streams: int, *, narrow_kv: bool, with_predictor: bool,
        drafter: BlockDrafterConfig | None = None,
    ) -> None:  # fmt: skip
        self._max_context = config.max_context
        self._streams = streams
        dry_run = GpuDryRun(min(bucket_of(_ROWS_A_STREAM * max(streams, _WANTED_STREAMS)), MOST_GRAPH_ROWS), narrow_kv)
        self.footprint = Footprint.of(config, Sizes(0), dry_run, with_predictor=with_predictor, drafter=drafter)
        assert isinstance(self.footprint.workspace, GpuWorkspace)
        self._workspace = self.footprint.workspace
        self._page_bytes = frame_bytes(self.footprint.layout.page_parts)
        self._slot_bytes = frame_bytes(self.footprint.layout.slot_parts)

    def workspace_bytes(self, step_tokens: int) -> int:
        return self._workspace.bytes_for(step_tokens) + RESERVE_BYTES

    def state_bytes(self, pages: int, streams: int) -> int:
        """A snapshot needs one more slot to be copied to."""
        return pages * self._page_bytes + (streams + 1) * self._slot_bytes

    def step_tokens(self, free: int, state_bytes: int) -> int:
        """The largest step that leaves room for that state, or else the smallest."""
        fitting = (step for step in STEP_TOKENS if self.workspace_bytes(step) + state_bytes <= free)
        return next(fitting, STEP_TOKENS[-1])

    def least_bytes(self, context: int) -> int:
        return self.workspace_bytes(STEP_TOKENS[-1]) + self.state_bytes(pages_for(context), streams=1)

    def pools(self, free: int, context: int | None, step_tokens: int | None = None) -> GpuPools | None:
        """None if not even one sequence fits. Without a `context` it is the longest that does."""
        wanted_pages = pages_for(context or min(self._max_context, _WANTED_CONTEXT))
        wanted_streams = min(self._streams, _WANTED_STREAMS)
        step_tokens = step_tokens or self.step_tokens(free, self.state_bytes(wanted_pages, wanted_streams))
        left = free - self.workspace_bytes(step_tokens)

        slot_frames = _SLOTS_A_STREAM * self._streams
        if self._slot_bytes:
            spare = left - wanted_pages * self._page_bytes
            half_or_wanted = max(spare // 2, min(spare, (wanted_streams + 1) * self._slot_bytes))
            slot_frames = max(2, min(slot_frames, half_or_wanted // self._slot_bytes))
        left -= slot_frames * self._slot_bytes

        # No more than all streams can fill, so that a small model leaves the card to others.
        page_frames = self._streams * pages_for(context or self._max_context) + 1
        if self._page_bytes:
            page_frames = min(page_frames, left // self._page_bytes)
        if left < 0 or page_frames < pages_for(context or 1):
            return None
        return GpuPools(
            step_tokens=step_tokens,
            heap_bytes=self._workspace.heap_bytes(step_tokens),
            graph_bytes=self._workspace.graph_bytes,
            graph_rows=self._workspace.graph_rows,
            streams=min(self._streams, slot_frames - 1),
            slot_frames=slot_frames,
            page_frames=page_frames,
            context=context or min(self._max_context, page_frames * PAGE_TOKENS),
        )


def pages_for(tokens: int) -> int:
    return blocks_of(tokens, PAGE_TOKENS)
