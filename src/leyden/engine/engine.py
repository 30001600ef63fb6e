"""The step loop: plan, run, apply. And what happens when one of those does not reach its end."""

import logging
import math
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from leyden.backends.base import PAGE_TOKENS, Backend, RunsAhead
from leyden.cache.blocks import Blocks, Memory
from leyden.cache.disk import DiskStore
from leyden.cache.files import StateFiles
from leyden.cache.prefix import PrefixCache
from leyden.checkpoint.defaults import GenerationDefaults
from leyden.checkpoint.tokenizer import TokenizerSource, read_named_tokens
from leyden.engine.drafting.speculation import Speculation, default_drafters
from leyden.engine.execution.executor import Executor
from leyden.engine.loading import LoadedModel
from leyden.engine.plan import Plan
from leyden.engine.sampling.grammars import Grammars
from leyden.engine.scheduling.scheduler import Scheduler, failure_of
from leyden.engine.scheduling.states import StateManager
from leyden.engine.scheduling.transfers import DiskSchedule
from leyden.engine.sequences import RequestSequence, end_ids
from leyden.engine.types import CPU, EngineOptions, Failure, Load, LookAhead, Output, Request, Token, Totals
from leyden.engine.watch import WeightsWatch
from leyden.errors import CheckpointError, DeviceFaultError, LeydenError

_POLL_SECONDS = 0.002  # while only other threads have work
_MOST_FAILURES_IN_A_ROW = 3  # that are no one request's, with no output between them; then all requests fail
log = logging.getLogger(__name__)


@dataclass(eq=False)
class Transcript:
    """A request and its outputs so far. It is only ever appended to, and all else can be made again from it."""

    request: Request
    outputs: list[Output] = field(default_factory=list)
    returned: int = 0  # how many of them `step` has returned

    @property
    def ended(self) -> bool:
        return bool(self.outputs) and (isinstance(last := self.outputs[-1], Failure) or last.finish is not None)


class Engine:
    """For one thread at a time.

    An exception, such as the KeyboardInterrupt of Ctrl-C, can come at any line. So each call first notes what it is
    about to change, and the next call trusts nothing that an unfinished one may have touched. If the work of a step was
    cut short, its sequences start again. If anything else was, the cache is emptied and all sequences start again.
    Either way they go on with the same bits.
    """

    def __init__(self, folder: Path, options: EngineOptions, ops: Backend | None = None) -> None:
        self._folder = folder
        self._options = options
        self._defaults = GenerationDefaults.read(folder)
        self.loaded = LoadedModel(folder, options, ops)
        self._watch: WeightsWatch | None = WeightsWatch(self.loaded.checkpoints)
        self.info = self.loaded.info
        block = self.loaded.checkpoints.drafter_config
        self.drafters = default_drafters(self.loaded.predictor is not None, block.trained_drafts if block else None)
        self.failure: str | None = None  # why it answers nothing more
        self._grammars = Grammars(TokenizerSource(folder), self.info.vocab_size)
        self._fingerprint = self.loaded.fingerprint() if options.cache_dir else ""
        if self.loaded.info.device != CPU:
            self._stop_watching()
        self._files = None
        if options.cache_dir:
            self._files = StateFiles(options.cache_dir, options.cache_dir_bytes, self._fingerprint)
        self._totals = Totals()
        self._transcripts: dict[int, Transcript] = {}
        self._start_afresh()
        self._unfinished = False  # a call began, and has not ended
        self._running: Plan | None = None  # what the executor was given by that call, until its result is back
        self._failures_in_a_row = 0

    @property
    def busy(self) -> bool:
        """Whether `step` has anything to do: for a request, the disk or a look-ahead."""
        return self._unfinished or bool(self._transcripts) or self.scheduler.busy

    def load(self) -> Load:
        scheduler = self.scheduler
        return Load(
            **vars(self._totals),
            running=len(scheduler.admission.running),
            looking_ahead=len(scheduler.look_aheads),
            running_share=scheduler.states.held_share,
            cache_bytes=scheduler.states.cache.tree.used_bytes,
            kernel_seconds=self.loaded.ops.kernel_seconds(),
            failure=self.failure,
            tokens_read=self.tokens_read(),
        )

    def tokens_read(self) -> dict[int, int]:
        """About how far each running request has come in its prompt, if that is not yet done.

        It goes by whole pages: a step may end exactly where another client's prompt parts from this one.
        """
        read = {}
        for sequence in self.scheduler.admission.running:
            if isinstance(sequence, RequestSequence) and len(sequence.tokens) == sequence.prompt_length:
                start = sequence.computed // PAGE_TOKENS * PAGE_TOKENS
                end = (sequence.step_end or start) // PAGE_TOKENS * PAGE_TOKENS
                read[sequence.request.id] = start + int((end - start) * self.executor.share_done(sequence.number))
        return read

    def prepare_grammars(self) -> None:
        """Does now what would otherwise hold up every reply when the first grammar comes."""
        end_of_turn = self._grammars.tokenizer.control_ids.get(read_named_tokens(self._folder).get("eos_token", ""))
        stop_ids = frozenset(() if end_of_turn is None else (end_of_turn,))
        self._grammars.index_vocabulary(end_ids(stop_ids, self._defaults, self.info.vocab_size))

    def submit(self, request: Request) -> Transcript:
        """Its id must not be that of another which is under way."""
        self.info.check(request.prompt, request.sampling)
        if request.sampling.seed is None:  # chosen once, so that a reply which starts again goes on as it would have
            request = replace(request, sampling=replace(request.sampling, seed=secrets.randbits(64)))
        transcript = Transcript(request)
        self._attempt(self._weights_changed)  # a change while the engine was idle need not cost this request
        self._attempt(lambda: self._add(transcript))
        return transcript

    def look_ahead(self, guess: LookAhead) -> None:
        prompts = [prompt for prompt in guess.prompts if 0 < len(prompt) < self.info.max_model_len]
        if not self.failure:
            self._attempt(lambda: self.scheduler.look_aheads.add(LookAhead(prompts, guess.salt)))

    def cancel(self, request: int) -> None:
        """Harmless if the request has already ended."""
        self._attempt(lambda: self._remove(request))

    def step(self) -> list[Output]:
        """One bounded piece of work. An error in it becomes the Failure of the requests that are to blame."""
        self._attempt(self._step)
        return self._new_outputs()

    def warm(self) -> bool:
        """For an engine with nothing to do: maps in more weights, or compiles more kernels. Returns whether it did."""
        try:
            return not self.failure and next(self.loaded.warming, False)
        except DeviceFaultError as error:
            self._attempt(partial(self._give_up, error))
        except Exception:  # the step that needs this will try again, and fail alone if it must
            log.exception("The engine could not warm up")
        return False

    def close(self) -> None:
        """Ends all work, and saves what is not yet on disk."""
        for request in list(self._transcripts):
            self.cancel(request)
        self._attempt(lambda: self.scheduler.look_aheads.clear())
        if self._disk_schedule:
            self._disk_schedule.retry_now()
        while self.busy:
            self.step()

    def _step(self) -> None:
        plan = self._running = self.scheduler.plan()
        result = self.executor.run(plan)
        if self._weights_changed():
            return
        self._running = None
        self._record(self.scheduler.apply(result))
        if plan.work is None and self.scheduler.busy:
            time.sleep(_POLL_SECONDS)

    def _add(self, transcript: Transcript) -> None:
        self._transcripts[transcript.request.id] = transcript
        self._schedule(transcript)

    def _remove(self, request: int) -> None:
        self._transcripts.pop(request, None)
        self.scheduler.cancel(request)

    def _record(self, outputs: list[Output]) -> None:
        for output in outputs:
            self._transcripts[output.request].outputs.append(output)
            self._failures_in_a_row = 0

    def _new_outputs(self) -> list[Output]:
        outputs = []
        for request, transcript in list(self._transcripts.items()):
            if transcript.returned < len(transcript.outputs):
                outputs += transcript.outputs[transcript.returned :]
                if transcript.ended:
                    del self._transcripts[request]
                transcript.returned = len(transcript.outputs)
        return outputs

    def _schedule(self, transcript: Transcript) -> None:
        """From where its outputs have got to."""
        request = transcript.request
        if self.failure:
            transcript.outputs.append(Failure(request.id, self.failure))
            return
        try:
            ends = end_ids(request.stop_ids, self._defaults, self.info.vocab_size)
            grammar = self._grammars.compiled(request.grammar, ends, request.grammar_start) if request.grammar else None
            given = [output for output in transcript.outputs if isinstance(output, Token)]
            sequence = RequestSequence(request, self._defaults, self.info, grammar, given)
        except Exception as error:
            transcript.outputs.append(failure_of(request.id, error))
        else:
            self.scheduler.add(sequence)

    def _under_way(self) -> Iterator[Transcript]:
        return (transcript for transcript in self._transcripts.values() if not transcript.ended)

    # After a call that did not end

    def _attempt(self, change: Callable[[], object]) -> None:
        """An error is dealt with at once. An interrupt passes through, and is dealt with by the next call."""
        if self._unfinished:
            self._recover(None)
        self._unfinished = True
        try:
            change()
        except Exception as error:
            self._recover(error)
        self._unfinished = False

    def _recover(self, error: Exception | None) -> None:
        """From that error, or with None from an interrupt. If this is itself cut short, the next try does more."""
        plan, self._running = self._running, None
        if self._weights_changed():
            return
        if isinstance(error, DeviceFaultError):
            self._give_up(error)
            return
        only_work_was_cut = plan is not None and self.executor.upkeep_done is plan and not (error and plan.work is None)
        if only_work_was_cut:
            if error:
                log.warning("A step failed: %r", error)
            self._record(self.scheduler.abort(error))
            return
        if error:
            self._blame(error)
        self._restart()

    def _give_up(self, fault: DeviceFaultError) -> None:
        """After a fault a GPU refuses all work from this process, and what it last computed may be wrong."""
        log.error("%s", fault, exc_info=fault.__cause__)
        self.failure = str(fault)
        self._files = None
        self._restart()

    def _blame(self, error: Exception) -> None:
        """For an error outside any step's work. Some request must fail in the end, or it would recur for ever."""
        log.error("The engine's state is in doubt, and will be computed again", exc_info=error)
        self._failures_in_a_row += 1
        placing = self.scheduler.admission.placing
        for transcript in self._under_way():
            was_being_placed = placing is not None and placing.request is transcript.request
            if was_being_placed or self._failures_in_a_row >= _MOST_FAILURES_IN_A_ROW:
                transcript.outputs.append(failure_of(transcript.request.id, error))

    def _restart(self) -> None:
        self.executor.transfers.stop()
        self.loaded.state.pages.clear()
        self.loaded.state.slots.clear()
        self._start_afresh()
        for transcript in self._under_way():
            self._schedule(transcript)

    def _start_afresh(self) -> None:
        """With no sequence and an empty cache."""
        loaded = self.loaded
        options = self._options
        layout = loaded.model.layout
        capacity = loaded.capacity
        pages, slots = Blocks(layout.page_bytes), Blocks(layout.slot_bytes)
        self.memory = Memory(pages, slots, capacity.state_bytes, PAGE_TOKENS, capacity.page_frames or math.inf)
        cache = PrefixCache(self.memory, capacity.cache_bytes, saving=self._files is not None)
        disk = self._disk_schedule = None
        if self._files:
            disk = DiskStore(self._files, self._fingerprint, self.memory, loaded.state.pages, loaded.state.slots)
            self._disk_schedule = DiskSchedule(disk, self.memory, cache)
        self.executor = Executor(loaded, options.slice_seconds, disk)
        self.scheduler = Scheduler(
            StateManager(self.memory, cache, self._disk_schedule),
            Speculation(self.drafters, options.drafts),
            self._totals,
            capacity.streams,
            capacity.step_tokens,
            runs_ahead=isinstance(loaded.ops, RunsAhead),
        )

    # When the weights change

    def _stop_watching(self) -> None:
        """A device has its own copy, so only a change while that was being made can matter."""
        if self._watch and (change := self._watch.change()):
            raise CheckpointError(f"{change.file.name} was changed while it was being loaded; start Leyden again.")
        self._watch = None

    def _weights_changed(self) -> bool:
        """If they may have, nothing that has been computed is kept, and the requests under way fail."""
        change = None if self.failure or not self._watch else self._watch.change()
        if change is None:
            return False
        self._running = None
        self._files = None  # saved state is keyed by samples of the weights, which may be as they were
        message = f"{change.file.name} was changed while the model was in use"
        for transcript in self._under_way():
            transcript.outputs.append(Failure(transcript.request.id, f"{message}."))
        self._restart()
        reloaded = None if change.certain else self._load_again()
        if reloaded:
            log.warning("%s, and has been loaded again. No more state will be saved to disk.", message)
            self.loaded = reloaded
            self._start_afresh()
            self._watch = WeightsWatch(reloaded.checkpoints)  # last, so that an interrupt before it leads here again
        else:
            self.failure = f"{message}; start Leyden again once the file is complete."
            log.error(self.failure)
        return True

    def _load_again(self) -> LoadedModel | None:
        """For files that may be just as they were, as when a backup has put their times back. Never another model."""
        if not all(weights.watch.all_at_their_paths() for weights in self.loaded.checkpoints):
            return None
        try:
            reloaded = LoadedModel(self._folder, self._options, self.loaded.ops)
            return reloaded if reloaded.fingerprint() == self.loaded.fingerprint() else None
        except LeydenError:
            return None
