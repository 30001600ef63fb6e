"""Plans each step, and applies its result. Only `apply` advances a sequence.

A step is one of these:
- a *quick step*: a token for every reply, with drafts, and prompts that are very short. It never pauses.
- a *prompt step*, which is large, and so runs a slice at a time while quick steps and shorter prompts take their turn.
- a draft model's guesses for the next quick step.
- a little of a look-ahead, when there is no request.
"""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from leyden.engine.drafting.speculation import Speculation
from leyden.engine.plan import NONE, Drafting, Forward, Plan, Result, SegmentResult
from leyden.engine.scheduling.admission import Admission
from leyden.engine.scheduling.arrays import Part, drafting_of, forward_of, request_part
from leyden.engine.scheduling.drafts import DraftSchedule
from leyden.engine.scheduling.look_aheads import LookAheads
from leyden.engine.scheduling.states import StateManager
from leyden.engine.scheduling.turns import Chunks, PromptStep, Turns, isolated
from leyden.engine.sequences import LookAheadSequence, RequestSequence, TokenSequence
from leyden.engine.types import Failure, Output, Totals
from leyden.errors import EngineError, LeydenError, RequestError


class Allowance(NamedTuple):
    seconds: float
    least_rows: int  # even if they take longer


QUICK_PROMPTS = Allowance(0.1, 4)  # in a quick step
LOOK_AHEAD = Allowance(0.25, 8)
_DRAFT_MASK_SECONDS = 0.05  # in a step: a grammar's mask may take milliseconds, and each draft needs one
log = logging.getLogger(__name__)


@dataclass
class _Planned:
    """What `apply` needs to know of the plan that is being run."""

    counts: Mapping[TokenSequence, int] = field(default_factory=dict)  # without drafts
    drafts: Mapping[TokenSequence, int] = field(default_factory=dict)
    guesses: Mapping[RequestSequence, int] = field(default_factory=dict)  # if it is a draft model's
    prompt_step: PromptStep | None = None


class Scheduler:
    """`plan` and then `apply` or `abort`, in turn. Requests may come and go between one pair and the next."""

    def __init__(
        self, states: StateManager, speculation: Speculation, totals: Totals, max_running: int, step_tokens: int,
        runs_ahead: bool = False,
    ) -> None:  # fmt: skip
        self._runs_ahead = runs_ahead
        self.states = states
        self.admission = Admission(states, totals, max_running, step_tokens)
        self.look_aheads = LookAheads(states)
        self._turns = Turns(step_tokens, states.rows_to_next_stop)
        self._drafts = DraftSchedule(speculation, states, totals)
        self._totals = totals
        self._step_tokens = step_tokens
        self._requests: dict[int, RequestSequence] = {}
        self._planned = _Planned()
        self._outputs: list[Output] = []  # of the step that is under way
        self._seconds_a_row = 1.0

    @property
    def busy(self) -> bool:
        return bool(self._requests or self.look_aheads or self.states.has_upkeep)

    def add(self, sequence: RequestSequence) -> None:
        self.look_aheads.give_way_to(sequence)
        self._requests[sequence.request.id] = sequence
        self.admission.add(sequence)

    def cancel(self, request: int) -> None:
        """What it has computed goes to the cache."""
        if sequence := self._requests.get(request):
            self._end(sequence, keep=True)

    def plan(self) -> Plan:
        self._planned = _Planned()
        work = self._request_work() if self._requests else self._look_ahead_work()
        self._turns.drop_departed()
        upkeep = self.states.upkeep(paused=[step.key for step in self._turns.prompt_steps])
        in_a_prompt_step = self._planned.prompt_step is not None
        replies_wait = in_a_prompt_step and any(s.wanted == 1 and s.step_end is None for s in self.admission.running)
        return Plan(work, upkeep, replies_wait)

    def apply(self, result: Result) -> list[Output]:
        planned = self._planned
        self.states.apply_transfers(result)
        self._account_time(planned, result)
        if planned.guesses:
            self._drafts.apply_guesses(planned.guesses, result)
        elif result.segments is not None:
            for sequence, count in planned.counts.items():
                self._advance(sequence, count, planned.drafts.get(sequence, 0), result.segments[sequence.number])
        return self._take_outputs()

    def abort(self, error: BaseException | None) -> list[Output]:
        """In place of `apply`, when the plan's upkeep was done but its work failed, or with None was interrupted.

        The state of its sequences is given up, and they start again. An error is blamed on one only if it was alone.
        """
        members = [*self._planned.counts, *self._planned.guesses]
        for sequence in members:
            if not isinstance(sequence, RequestSequence):
                self.look_aheads.end(keep=False)
            elif error and len(members) == 1:
                self._fail(sequence, error)
            else:
                sequence.suspect |= error is not None
                self.admission.put_back(sequence, keep=False)
        return self._take_outputs()

    # Planning

    def _request_work(self) -> Forward | Drafting | None:
        turns = self._turns
        stalled = self.admission.grow()
        self.admission.admit()
        turns.drop_departed()
        free = [s for s in self.admission.running if not s.restoring and s.step_end is None and s not in stalled]
        replies = {sequence: 1 for sequence in free if sequence.wanted == 1}
        prompts = sorted((sequence for sequence in free if sequence.wanted > 1), key=lambda sequence: sequence.wanted)

        short = turns.chunks(prompts) if prompts else {}
        if sum(short.values()) > self._rows_within(QUICK_PROMPTS) or any(sequence.scoring for sequence in short):
            short = {}
        prompts = [sequence for sequence in prompts if sequence not in short]
        has_prompt_work = bool(prompts or turns.prompt_steps)
        if (replies or short) and (turns.replies_are_due or self._drafts.guessed or not has_prompt_work):
            return self._quick_work(isolated(replies | short), has_prompt_work)
        return self._prompt_work(turns.next_prompt_step(prompts)) if has_prompt_work else None

    def _quick_work(self, chunks: Chunks, has_prompt_work: bool) -> Forward | Drafting | None:
        replies = [sequence for sequence in chunks if sequence.wanted == 1]
        if guesses := self._drafts.prepare(replies, beside_prompts=len(replies) < len(chunks)):
            self._planned = _Planned(guesses=guesses)
            return drafting_of(self._drafts.draft_model, guesses)
        parts = self._parts(chunks, with_drafts=True)
        self._planned = _Planned(
            counts={part.sequence: part.count for part in parts},
            drafts={part.sequence: len(part.drafts) for part in parts if part.drafts},
        )
        if not parts:
            return None
        steady = not has_prompt_work and self._make_steady(parts)  # first, since it may add to the page tables
        return replace(forward_of(parts), steady=steady)

    def _make_steady(self, parts: list[Part]) -> bool:
        """Whether the next step is likely to be these replies again, one token on. If so, it finds them the room."""
        plain = all(part.count == 1 and len(part.rules) == 1 and not part.drafts for part in parts)
        if not (self._runs_ahead and plain):
            return False
        return all(self.states.reserve_drafts(part.sequence, 1) for part in parts)

    def _prompt_work(self, step: PromptStep) -> Forward | None:
        if step.work is None:
            for sequence, count in step.chunks.items():
                if sequence.step_end is None:
                    self.states.keep_fallback(sequence)
                    sequence.step_end = sequence.computed + count
            parts = self._parts(step.chunks, with_drafts=False)
            self._turns.drop_departed()
            if not parts:
                return None
            step.work = forward_of(parts, step.key)
        self._planned = _Planned(counts=dict(step.chunks.items()), prompt_step=step)
        return step.work

    def _look_ahead_work(self) -> Forward | None:
        ahead = self.look_aheads.current()
        if ahead is None or ahead.restoring:
            return None
        count = min(self._rows_within(LOOK_AHEAD), self.states.rows_to_next_stop(ahead))
        self._planned = _Planned(counts={ahead: count})
        return forward_of([Part(ahead, count)])

    def _parts(self, chunks: Chunks, with_drafts: bool) -> list[Part]:
        """Of those requests whose own preparation does not fail."""
        now = time.monotonic()
        parts = []
        for sequence, count in chunks.items():
            sequence.started = sequence.started or now
            try:
                drafts = self._drafts.take(sequence) if with_drafts else []
                parts.append(request_part(sequence, count, drafts, now + _DRAFT_MASK_SECONDS))
            except Exception as error:
                self._fail(sequence, error, keep=isinstance(error, RequestError))  # it may come again, put right
        return parts

    def _rows_within(self, allowance: Allowance) -> int:
        rows = int(allowance.seconds / self._seconds_a_row)
        return min(self._step_tokens, max(allowance.least_rows, rows))

    # Applying

    def _account_time(self, planned: _Planned, result: Result) -> None:
        seconds = result.seconds
        if step := planned.prompt_step:
            self._turns.charge_prompts(step, seconds)
            seconds = step.seconds
        else:
            self._turns.charge_replies(seconds)
        if result.segments is None or planned.guesses:
            return
        if step:
            self._turns.prompt_steps.remove(step)
        else:
            self._drafts.learn(_draft_outcomes(planned.drafts, result.segments), seconds)
        if any(count >= QUICK_PROMPTS.least_rows for count in planned.counts.values()):
            self._seconds_a_row = max(seconds, 1e-6) / sum(planned.counts.values())

    def _advance(self, sequence: TokenSequence, count: int, drafts: int, result: SegmentResult) -> None:
        if isinstance(sequence, LookAheadSequence):
            self._totals.computed_tokens += count
            self._totals.look_ahead_tokens += count
            self.states.advance(sequence, count)
            if not sequence.wanted:
                self.look_aheads.end(keep=True)
            return

        assert isinstance(sequence, RequestSequence)
        try:
            finished = self._write_tokens(sequence, drafts, result)
        except Exception as error:
            self._fail(sequence, error)
            return
        computed = count + _accepted(result)
        self._totals.computed_tokens += computed
        self.states.advance(sequence, computed)
        if finished:
            self._end(sequence, keep=True)

    def _write_tokens(self, sequence: RequestSequence, drafts: int, result: SegmentResult) -> bool:
        """Returns whether the reply has ended."""
        sequence.scores += result.scores
        accepted = _accepted(result)
        finished = False
        for index, token in enumerate(result.tokens):
            if token == NONE:
                raise EngineError("The model's logits are not numbers; its weights may be damaged.")
            logprobs = result.logprobs[index] if result.logprobs else None
            was_draft = index < accepted
            output = sequence.append(token, logprobs, was_draft, rejected=0 if was_draft else drafts - accepted)
            self._outputs.append(output)
            finished = output.finish is not None
        return finished

    def _fail(self, sequence: RequestSequence, error: BaseException, keep: bool = False) -> None:
        self._outputs.append(failure_of(sequence.request.id, error))
        self._end(sequence, keep)

    def _end(self, sequence: RequestSequence, keep: bool) -> None:
        del self._requests[sequence.request.id]
        self.admission.remove(sequence, keep)

    def _take_outputs(self) -> list[Output]:
        outputs, self._outputs = self._outputs, []
        return outputs


def failure_of(request: int, error: BaseException) -> Failure:
    if isinstance(error, LeydenError):
        return Failure(request, str(error), requests_fault=isinstance(error, RequestError))
    log.error("A request failed", exc_info=error)
    return Failure(request, f"The engine could not compute this request ({type(error).__name__}).")


def _accepted(result: SegmentResult) -> int:
    """The last token that was drawn has not been computed; those before it were drafts."""
    return max(0, len(result.tokens) - 1)


def _draft_outcomes(
    drafts: Mapping[TokenSequence, int], results: Mapping[int, SegmentResult]
) -> dict[TokenSequence, tuple[int, int]]:
    return {reply: (drafted, _accepted(results[reply.number])) for reply, drafted in drafts.items()}
