"""Drives one batch: carries out the scheduler's commands and reports back what came of them.

Nothing here waits. A call has a task only while it runs, and each event is followed by one `pump`
that does all that the event has made possible.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any

from .._base.calls import Call, Error, gather_items
from .._base.options import RunOptions
from .._base.requests import Decisions
from .._permissions.approval import PAUSED
from .._planning.job import Job
from .._scheduling.gate import STOP_GRACE
from .._scheduling.priority import rank_by_chain
from .._scheduling.scheduler import ASK, BIND, NARROW, REKEY, SETTLE, START
from .._scheduling.step import ITEM_SPACE, Step
from . import admission, asking, nested, storing
from .attempt import FOLLOWING, Attempt, ancestors
from .call_state import CallState
from .engine import Engine, FinishedBatch
from .lifetime import WITHDRAWN
from .resumption import Resumption
from .sharing import CallShare
from .state import RunState


class Run(RunState):
    """One run of a batch whose calls execute in this process."""

    uses_cache = True
    _saving = False

    def __init__(self, engine: Engine, options: RunOptions, batch_id: str | None = None) -> None:
        RunState.__init__(self, engine, options, batch_id)
        self._pumping = False
        self._ranked = 0
        self._arrived: list[CallState] = []
        self._ready: list[CallState] = []

    def begin(self) -> None:
        RunState.begin(self)
        if self.observer is not None and self.observer.recording:
            self.scheduler.left = []

    def add(self, calls: Sequence[Call]) -> None:
        if self.info.has_secrets and not self.calls:
            self.writer.postpone_audit()
        self.track(self.planner.add(calls), self.now() - self.began)
        self.pump()

    def close(self, calls: Sequence[Call] = (), cut: Error | None = None) -> None:
        self.closed = True
        if calls:
            self.track(self.planner.add(calls), 0.0)
        elif self.planner.overfull and cut is None:
            cut = cut_off("it had too many calls")
        if self._writer is not None:
            self._writer.release_audit()
        self.scheduler.close(cut)
        self.pump()

    def track(self, jobs: list[Job], since: float) -> list[CallState]:
        """Make the states of new jobs, which enter the scheduler at the next `pump`.

        Returns them by position. `jobs` are in the order that they run.
        """
        calls: list[Any] = self.calls
        first = len(calls)
        calls += [None] * len(jobs)
        for job in jobs:
            call = calls[job.position - 1] = admission.track(self, job, since)
            self._arrived.append(call)
        return calls[first:]

    async def claim_key(self, calls: Sequence[Call]) -> None:
        await storing.claim_key(self, calls)

    async def reopen(self, decisions: Decisions) -> None:
        await storing.reopen(self, decisions)
        self.begin()
        stored = self.writer.stored
        # As they first came, since what a reference names depends on which calls were there.
        for calls, seen in stored.groups():
            for position in seen:
                self.acknowledge(self.calls[position - 1])
            self.track(self.planner.add(calls), 0.0)
            self.pump()
        self.closed = True
        self.scheduler.close()
        self.pump()

    def acknowledge(self, call: CallState) -> None:
        """Whoever adds the later calls has seen that this one failed."""
        self.scheduler.acknowledge(call.step, (len(self.calls) + 1) * ITEM_SPACE)
        self.planner.acknowledge(call.job)

    def abort(self, reason: Error) -> None:
        if self.results is not None or self.hurried:
            return
        self.hurry()
        # Once every call is answered there is nothing to stop, and the record must not be lost.
        if not self._saving:
            self.aborted = self.aborted or reason
            if self.background:
                self.background.cancel()
            self._stop(self.scheduler.steps, reason)

    def cancel_call(self, position: int) -> None:
        self.withdrawn += (position,)
        if self.results is None and position <= len(self.calls):
            self._stop([self.calls[position - 1].step], WITHDRAWN)

    def _stop(self, steps: Sequence[Step], reason: Error) -> None:
        def stop(step: Step) -> Error | None:
            call = self.states[step]
            call.stopped = call.stopped or reason
            if call.task is not None:
                call.task.cancel()
            if not call.live:
                return call.unknown or reason
            for attempt in call.live:
                attempt.stop(reason)
            return None

        pumping, self._pumping = self._pumping, True
        self._enter_arrived()  # a callback may have submitted calls during this very pump
        self.scheduler.abort(steps, stop)
        self._pumping = pumping
        self.pump()

    def pump(self) -> None:
        if not self._pumping:
            # The event may have come from another request's task, whose context variables the
            # application's hooks must not see.
            self.context.copy().run(self._drain)

    def _drain(self) -> None:
        scheduler, states = self.scheduler, self.states
        commands = scheduler.commands
        self._pumping = True
        try:
            while True:
                while commands:
                    command, step = commands.popleft()
                    try:
                        if command is SETTLE:
                            self._settled(states[step])
                        elif command is START:
                            self._ready.append(states[step])
                        else:
                            _HANDLERS[command](self, states[step])
                    except Exception as error:
                        self.mishandled(states[step], error)
                if self._arrived:
                    self._enter_arrived()
                elif self._ready:
                    self._start_ready()
                else:
                    break
            if scheduler.left:
                self._report_left(scheduler.left)
        finally:
            self._pumping = False
        if not scheduler.unanswered and self.closed and not self.background:
            self._finish()

    def _report_left(self, left: list[Step]) -> None:
        assert self.observer is not None
        for step in left:
            self.observer.left(self.states[step])
        left.clear()

    def _enter_arrived(self) -> None:
        arrived, self._arrived = self._arrived, []
        for call in arrived:
            try:
                admission.enter(self, call)
            except Exception as error:
                self.mishandled(call, error)

    def _start_ready(self) -> None:
        ready, self._ready = self._ready, []
        if len(self.calls) > 1:
            self._rank(ready)
        for call in ready:
            step, tool = call.step, call.job.tool
            if step.answered:
                continue
            if step.waited_for is not None:
                self.note_wait(call, step.take_wait())
            try:
                assert tool is not None
                if call.nested:
                    Resumption(self, call)
                elif tool.cache is None or self.lineage or not self.uses_cache:
                    Attempt(self, call)
                else:
                    call.share = CallShare(self, call)
                    call.share.look()
            except Exception as error:
                self.mishandled(call, error)

    def _rank(self, ready: list[CallState]) -> None:
        """Working out chains costs a few microseconds a call, so it waits until it can matter."""
        # While calls still arrive, it is repeated each time that their number has doubled.
        due = len(self.calls) > (self._ranked if self.closed else 2 * self._ranked)
        if due and self._may_queue(ready):
            self._ranked = len(self.calls)
            # If every call is ready and all are to one tool, they tie.
            if len(ready) < len(self.calls) or len({call.job.name for call in ready}) > 1:
                rank_by_chain(self.scheduler.steps, self._latency)
        if self._ranked:
            ready.sort(key=attrgetter("step.priority"), reverse=True)

    def _may_queue(self, ready: list[CallState]) -> bool:
        shared = self.engine.shared
        if not shared.ranks:
            return False
        if shared.concurrency or len(self.calls) > shared.threads:
            return any(
                call.job.needs or (call.job.tool and shared.needs_of(call.job.tool))
                for call in ready
            )
        return self.engine.config.has_limits and any(call.job.needs for call in ready)

    def _latency(self, step: Step) -> float:
        tool = self.states[step].job.tool
        return 0.0 if tool is None else tool.latency

    def attempt(self, call: CallState) -> None:
        Attempt(self, call)

    def superseded(self, call: CallState, batch_ids: list[str]) -> None:
        # With a key of its own, the next attempt has the very same batch.
        if unwanted := [one for one in batch_ids if one not in (call.nested or ())]:
            self.in_background(partial(self._withdraw, unwanted))

    async def _withdraw(self, batch_ids: list[str]) -> None:
        await self.unless_hurried(partial(nested.withdraw, self.engine, self.info, batch_ids))

    def attempted(self, call: CallState, error: Error | None, retry_in: float | None) -> None:
        if error is FOLLOWING and call.share is not None:
            if call.stopped is None:
                call.share.look()
                return
            error = call.stopped
        if retry_in is not None and call.stopped is None:
            assert error is not None
            self._back_off(call, error, retry_in)
            return
        call.result = result = call.outcome or self.result_of(call, call.unknown or error)
        if call.paused:
            self.scheduler.pause(call.step, PAUSED)
        elif call.nested and result.ok:
            if self.engine.approve is not None and call.source != "journal" and not call.stopped:
                call.result = None
                Resumption(self, call)
            else:
                nested.pause(self, call, result)
        elif call.threads:
            self.timers.at(self.now() + STOP_GRACE, partial(self._give_up, call))
            self.scheduler.answer(call.step, result.error, True, still_running=True)
        else:
            self.scheduler.answer(call.step, result.error, call.attempts > 0)
        self.pump()

    def _back_off(self, call: CallState, error: Error, seconds: float) -> None:
        call.since = self.now() - self.began
        self.timers.at(self.now() + seconds, partial(self._retry, call, error))
        self.log(logging.INFO, "retry", call, error)
        if self.observer is not None:
            self.observer.retrying(call, error, seconds)

    def _retry(self, call: CallState, error: Error) -> None:
        if not call.step.answered:
            self.note_wait(call, "backoff")
            if call.threads:  # no attempt starts while an earlier one still runs
                self.attempted(call, error, None)
            else:
                Attempt(self, call)

    def _give_up(self, call: CallState) -> None:
        self.scheduler.give_up(call.step)
        self.pump()

    def _settled(self, call: CallState) -> None:
        step, result = call.step, call.result
        if result is None:
            if step.waited_for is not None:
                self.note_wait(call, step.take_wait())
            call.result = result = self.result_of(call, step.error)
            if call.items is not None:
                gather_items(result, [item.result for item in call.items if item.result])
                call.attempts = result.attempts
        if result.error is None:
            self.planner.provide(call.job, result.json)
        elif call.attempts and not step.provisional:
            self.log(logging.WARNING, "call_failed", call, result.error)
        if call.share is not None:
            share, call.share = call.share, None
            share.leave()
        if (result.error is not None or step.writes or self.keyed) and _is_news(call):
            self.writer.note_result(call, result, self.aborted is not None)
        if self.observer is not None:
            self.observer.answered(call)
            if call.items is not None:
                self.observer.left(call)
        if self.emit is not None:
            self.announce("finished", call, result)
        if call.on_done:
            callbacks, call.on_done = call.on_done, ()  # they tend to refer back to the batch
            for callback in callbacks:
                callback()

    def _finish(self) -> None:
        if self.results is not None:
            return
        writer = self._writer
        if writer is not None and (writer.unsaved or self.pending) and not self._saving:
            self._saving = True
            self.in_background(partial(storing.save_end, self))
            return
        pending, paused = self.pending or (), 0
        if self.own_flights:
            self.engine.shared.cache.forget(self.own_flights)
        if self.lineage:
            nested.report_to_parent(self)
        if self.pending:
            self.pending.sort(key=attrgetter("position"))
        if self.observer is not None:
            paused = sum([call.step.provisional for call in self.calls])
        results: Any = [call.result for call in self.calls]
        if listeners := self.engine.shared.listeners:
            self._tell(listeners)
        self.conclude(results, pending, paused)

    def _tell(self, listeners: Sequence[Callable[[FinishedBatch], None]]) -> None:
        inside = any(one.run.engine.shared is self.engine.shared for one in ancestors(self)[:1])
        finished = FinishedBatch(
            self.engine, self.info, self.calls, self.now() - self.began, inside, self.driver
        )
        for listener in listeners:
            with suppress(Exception):  # watching a batch must not harm it
                listener(finished)


def _rekey(run: RunState, call: CallState) -> None:
    while run.scheduler.rekey(call.step, lambda one: run.planner.redeclare(run.states[one].job)):
        pass
    run.scheduler.release(call.step)


_HANDLERS = {BIND: admission.bind, NARROW: admission.narrow, ASK: asking.ask, REKEY: _rekey}


def cut_off(why: object) -> Error:
    """What the writes of a turn that did not end normally are told."""
    message = f"Not run: the turn did not end normally ({why}), so no write was made."
    return Error("cancelled", message, True, "Call it again if it is still needed.")


def _is_news(call: CallState) -> bool:
    """Whether the call's answer is one for the journal to hear of."""
    step = call.step
    given = call.source in ("journal", "driver") or step.error is admission.NOT_EARLY
    return not given and not step.provisional and call.items is None
