"""Feeds a turn's calls to an open batch, and takes their results. It lives on one event loop.

Rules:

1. A call is submitted once the framework has offered it, or said what became of it, and all calls
   before it are submitted. Until then it takes no claim, slot or rate, so a framework that offers
   only a few calls at a time cannot be stuck behind one that it has not offered.
2. A call that the framework has dealt with stands in the batch as its value or its failure.
3. Once the turn is halted, no other call starts. Running ones are the framework's to stop.
"""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial

from toolweave import Call, Error, Submission
from toolweave.lowlevel import DrivenBatch, Supplied

from .answers import HALTED, answer_for
from .attempts import NOT_RUN
from .calls import Status, TurnCall

ARRIVAL_TIMEOUT = 30.0
"""Seconds for which an idle turn waits for a call that the framework has said nothing about."""

_ERRORS = {
    Status.FAILED: Error("tool_error", "Not run: the framework did not hand it over."),
    Status.DENIED: Error("denied", "Not run: approval was denied."),
}
_NO_VALUE = Error("tool_error", "It has no value to refer to.")


class Feeder:
    """Submits `calls` to `batch` as they are settled, and gives each its answer.

    Args:
        on_answer: Called with each call that has got its answer, or will never get one.

    Attributes:
        unanswered: How many calls have no answer yet.
    """

    halted = False
    _next_look: asyncio.Handle | None = None
    # How many calls, from the first on, are settled and are submitted.
    _settled = _submitted = 0

    def __init__(
        self,
        batch: DrivenBatch,
        calls: Sequence[TurnCall],
        on_answer: Callable[[TurnCall], None],
    ) -> None:
        self.batch, self._calls = batch, calls
        self._on_answer = on_answer
        self.unanswered = len(calls)

    def advance(self) -> None:
        """Submit the calls now if all are settled, or else once this tick's have come."""
        count = len(self._calls)
        if self.halted or self._submitted == count:
            return
        if self._calls[-1].status is not None and self._count_settled() == count:
            self._submit_up_to(count)
        elif type(self._next_look) is not asyncio.Handle:  # none, or the timer for `_give_up`
            self._look_again(asyncio.get_running_loop().call_soon(self.submit_settled))

    def _count_settled(self) -> int:
        while self._settled < len(self._calls) and self._calls[self._settled].status is not None:
            self._settled += 1
        return self._settled

    def _look_again(self, handle: asyncio.Handle | None) -> None:
        if self._next_look is not None:
            self._next_look.cancel()
        self._next_look = handle

    def submit_settled(self) -> None:
        """Submit as many calls as can be, now."""
        last, needed = self._submitted, 0
        for call in self._calls[last : self._count_settled()]:
            needed = max(needed, call.last_named)  # it must be planned with a later one it names
            if call.position >= needed:
                last = call.position
        if not self.halted:
            self._submit_up_to(last)

    def _submit_up_to(self, last: int) -> None:
        ready, self._submitted = self._calls[self._submitted : last], last
        if self._next_look is not None:
            self._look_again(None)
        if ready:
            submissions = self.batch.submit_all(map(self._for_batch, ready))
            for call, submission in zip(ready, submissions, strict=True):
                submission.on_done(partial(self._take_result, call, submission))
        else:
            self._wait_if_idle()

    def _wait_if_idle(self) -> None:
        """If nothing is left to do but to wait for the framework, do not wait for ever."""
        is_idle = 0 < self.unanswered == len(self._calls) - self._submitted
        if is_idle and self._next_look is None and not self.halted:
            self._look_again(asyncio.get_running_loop().call_later(ARRIVAL_TIMEOUT, self._give_up))

    def _for_batch(self, call: TurnCall) -> Call | Supplied:
        submitted = call.for_batch()
        if call.status is Status.OFFERED:
            return submitted
        if call.status in _ERRORS:
            return Supplied(submitted, error=_ERRORS[call.status])
        if call.status is Status.ELSEWHERE and call.referenced:
            return Supplied(submitted, error=_NO_VALUE)
        if call.status in (Status.DONE, Status.ELSEWHERE):
            return Supplied(submitted, value=call.value)
        return submitted

    def _give_up(self) -> None:
        """Nothing has happened for a long time. Other code may keep a call from us for good."""
        # Frameworks offer calls in order, so those after the last may only be queued.
        offered = [call.position for call in self._calls if call.status is Status.OFFERED]
        passed = [one for one in self._calls[: max(offered, default=0)] if one.status is None]
        for call in passed or self._calls:
            call.status = call.status or Status.FAILED
        self.submit_settled()

    def _take_result(self, call: TurnCall, submission: Submission) -> None:
        call.answer = answer_for(call, submission, halted=self.halted)
        call.handover = None
        self.unanswered -= 1
        self._on_answer(call)
        if self._submitted < len(self._calls):
            self._wait_if_idle()

    def halt(self) -> None:
        """Answer the calls that have not started, without starting them."""
        if self.halted:
            return
        self.halted = True
        self._look_again(None)
        # Last first, so that none starts for another's having been cancelled.
        for call in reversed(self._calls):
            if call.position > self._submitted:
                call.answer = HALTED
                self.unanswered -= 1
                self._on_answer(call)
            elif not call.started:
                self.cancel(call)

    def cancel(self, call: TurnCall) -> None:
        """Stop one call, if it is in the batch and has no answer."""
        if call.handover is not None and call.handover.drop(NOT_RUN):
            return
        if call.answer is None and call.position <= self._submitted:
            self.batch.cancel(call.position)
