"""Runs the calls of a turn in steps. Most turns are one step, and so one batch.

A script is a step of its own, since it may touch anything. The direct calls before it finish first,
and those after it wait for it. Between steps the orchestrator's rules hold as within one: after a
write or a script that failed, later writes and scripts are skipped, and after a pause all later
steps wait for the decision.

In a streamed turn only the first step starts early. It ends only once the turn has ended.
"""

import time
from bisect import bisect
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import anyio

from toolweave import (
    Batch,
    Call,
    Decisions,
    Error,
    Event,
    Result,
    Results,
    ResumeOptions,
    RunOptions,
    TurnCutOff,
)
from toolweave.lowlevel import DerivedKey, Refusal, current_runtime, read_pause

from .._common.script_names import RUN_SCRIPT
from .draft import WrittenCall
from .numbering import explain, refuse
from .paused import Steps
from .reading import LiveStream, not_run
from .script_source import code_in
from .settings import Settings

if TYPE_CHECKING:
    from ..scripts import Outcome, Session

_WAITING = Error("skipped", "Not run yet: an earlier call waits for approval.")
_STORED_OPTIONS = ("only", "untrusted", "references", "key")


def _then_cut_off(calls: list[Call], reason: str) -> Iterator[Call]:
    """`calls` in a form of which the orchestrator runs the reads, and no write."""
    yield from calls
    raise TurnCutOff(reason)


def _with_readers(settings: Settings, options: RunOptions) -> RunOptions:
    """`options` for a batch of direct calls, in which `only=` never shuts out `read_result`."""
    if settings.clipped is None or (only := options.get("only")) is None:
        return options
    readers = [tool.name for tool in settings.clipped.tools]
    return options | {"only": [*([only] if isinstance(only, str) else only), *readers]}


class StepRunner:
    """Runs one turn's steps, and gathers their results.

    Attributes:
        emit: Is given the calls' events, if anyone is watching.
        calls: The calls of the turn. A stream adds to the same list.
        scripts: The positions of the scripts among them.
        refusals: By position, why the adapter keeps a call from running.
        answer: The final answer, if the turn's last step is a script that gave one.
        expired: The turn was resumed too late. The journal has erased the secrets in its calls.
    """

    def __init__(self, settings: Settings, options: RunOptions, session: "Session | None") -> None:
        self.emit: Callable[[Event], None] | None = None
        self.calls: list[Call] = []
        self.scripts: list[int] = []
        self.refusals: dict[int, Error] = {}
        self.answer: str | None = None
        self.expired = False
        self._settings = settings
        self._options = options
        self._session = session
        self._finished: list[Result] = []
        self._latest = Results([], "")
        self._cancelled = False
        self._cancel_step: Callable[..., object] | None = None
        self._batch: Batch | None = None
        self._deadline: float | None = None

    def cancel(self, position: int | None = None) -> None:
        """Stop the step that runs and start no other, or stop just one call of that step."""
        if position is not None:
            if self._batch is not None:
                self._batch.cancel(position)
            return
        self._cancelled = True
        if self._cancel_step is not None:
            self._cancel_step()

    def results(self) -> Results:
        """One result for each call that was reached, under the id of the latest step."""
        latest = self._latest
        if latest.id and not self.scripts:  # it has no id if it was cancelled before it began
            return latest
        error = _WAITING if latest.pending else not_run("cancelled")
        rest = [self._refused(n, error) for n in range(len(self._finished), len(self.calls))]
        results = self._finished + rest
        return Results(results, latest.id, latest.pending, latest.trace_id, latest.attachment)

    def stored(self) -> Steps | None:
        """What `restore` needs, when the step that runs is about to pause."""
        if not self.scripts:
            return None
        given = cast(dict[str, Any], self._options)
        options = {name: given[name] for name in _STORED_OPTIONS if given.get(name) is not None}
        if not isinstance(options.get("only", ""), str):
            options["only"] = list(options["only"])
        return Steps(self.calls, self.scripts, self._finished, cast(RunOptions, options))

    async def run_whole(self, cut_off: str | None) -> None:
        """Run a turn whose calls are all known."""
        if (end := self._step_end()) or not self.scripts:
            calls = self.calls[:end]
            await self._run_direct(calls if cut_off is None else _then_cut_off(calls, cut_off))
        await self.run_rest(cut_off)

    async def run_streamed(self, stream: LiveStream) -> None:
        """Run a turn while the model is still writing it."""
        await self._run_direct(self._streamed_calls(stream))
        if (script := stream.script.call) and not self._finished and not self._stopped():
            outcome = await self._run_script(self._streamed_code(stream, script))
            if outcome is not None and script.position == 1:  # it has none if it was withdrawn
                self._add_outcome(outcome)
            while not stream.closed and not self._stopped():
                await stream.advance()
        stream.close("cancelled")
        await self.run_rest(stream.draft.cut_off)

    async def resume(self, id: str, decisions: Decisions) -> "Results | Outcome":
        """Resume the step that paused. What it gives says, to `restore`, which step that was."""
        with anyio.fail_after(self._step_options().get("timeout")):
            pause = await read_pause(self._settings.orchestrator, id)
        self.expired = bool(pause.get("expired"))
        options = cast(ResumeOptions, self._step_options())
        if pause.get("driver") == RUN_SCRIPT:
            resume = partial(self._own_session().resume, id, decisions, on_event=self.emit)
            return await self._in_scope(partial(resume, **options)) or self._latest
        if self.emit is None:
            return await self._settings.runner.resume(id, decisions, **options)
        return await self._watch(self._settings.runner.start_resume(id, decisions, **options))

    def restore(self, steps: Steps | None, resumed: "Results | Outcome", more: RunOptions) -> None:
        """Put a resumed step in its place in the turn. `more` are options for the later steps."""
        if steps is not None:
            self.calls, self.scripts, self._finished = steps.calls, steps.scripts, steps.finished
            # A second resume of the same pause must find the later steps done, not do them again.
            key = DerivedKey(steps.options.get("key") or resumed.id)
            self._options = steps.options | self._options | more | {"key": key}
        if isinstance(resumed, Results):
            self._add_results(resumed)
        else:
            self._add_outcome(resumed)

    async def run_rest(self, cut_off: str | None) -> None:
        """Run the steps that are left, of a turn that has ended."""
        while self.scripts and (start := len(self._finished)) < len(self.calls):
            if self._stopped():
                return
            if cut_off is not None:
                self._finished.append(self._refused(start, not_run(cut_off)))
                continue
            end = self._step_end()
            self._skip_writes_after_failure(start, max(end, start + 1))
            if end > start:
                await self._run_direct(self.calls[start:end])
                continue
            try:
                code = self._code(start)
            except Refusal as refusal:
                self._finished.append(self._refused(start, refusal.error))
                continue
            if (outcome := await self._run_script(code)) is not None:
                self._add_outcome(outcome)

    def _step_end(self) -> int:
        """How many calls come before the next script, or how many there are."""
        following = bisect(self.scripts, len(self._finished))
        return self.scripts[following] - 1 if following < len(self.scripts) else len(self.calls)

    def _stopped(self) -> bool:
        late = self._deadline is not None and current_runtime().now() >= self._deadline
        return self._cancelled or late or bool(self._latest.pending)

    def _step_options(self) -> RunOptions:
        """The turn's options for the next step: its own key, and the time that is left."""
        options = self._options.copy()
        if (timeout := options.get("timeout")) is not None:
            now = current_runtime().now()
            if self._deadline is None:
                self._deadline = now + timeout
            else:
                options["timeout"] = max(self._deadline - now, 1e-6)
        if (key := options.get("key")) and self._finished:
            options["key"] = type(key)(f"{key}/after {len(self._finished)}")
        return options

    async def _run_direct(self, calls: Iterable[Call] | AsyncIterator[Call]) -> None:
        if not self._cancelled:
            options = _with_readers(self._settings, self._step_options())
            batch = self._settings.runner.start(calls, **options)
            try:
                await self._watch(batch)
            finally:
                with suppress(RuntimeError):  # the batch never began, and has no results
                    self._add_results(batch.results)

    async def _watch(self, batch: Batch) -> Results:
        start = len(self._finished)
        try:
            async with batch:
                self._batch, self._cancel_step = batch, batch.cancel
                if self._cancelled:
                    batch.cancel()
                if self.emit is not None:
                    async for event in batch:
                        if event.result and (refusal := self.refusals.get(start + event.position)):
                            explain(event.result, refusal)
                        self.emit(event)
        finally:
            self._batch = self._cancel_step = None
        return batch.results

    async def _run_script(self, code: str | AsyncIterator[str]) -> "Outcome | None":
        options = self._step_options()
        if key := options.get("key"):
            options["key"] = type(key)(f"{key}/script")
        run = self._own_session().run
        return await self._in_scope(partial(run, code, on_event=self.emit, **options))

    async def _in_scope(self, run: Callable[[], Any]) -> "Outcome | None":
        """Run or resume a script so that `cancel` stops it, and give its outcome so far."""
        session, scope = self._own_session(), current_runtime().scope()
        before = session.last
        self._cancel_step = scope.cancel
        try:
            with scope:
                if self._cancelled:
                    scope.cancel()
                return cast("Outcome", await run())
        finally:
            self._cancel_step = None
        return None if session.last is before else session.last

    def _own_session(self) -> "Session":
        if self._session is None:
            self._session = self._settings.new_session()
        return self._session

    def _add_results(self, results: Results) -> None:
        self._latest, self.answer, start = results, None, len(self._finished)
        if start:
            self._finished += (replace(one, position=start + one.position) for one in results)
        else:
            self._finished = list(results)

    def _add_outcome(self, outcome: "Outcome") -> None:
        start = len(self._finished)
        self._finished.append(outcome.as_result(self.calls[start].id, start + 1))
        self._latest = Results([], outcome.id, tuple(outcome.pending))
        self.answer = outcome.answer if start + 1 == len(self.calls) else None

    def _refused(self, index: int, error: Error) -> Result:
        call = self.calls[index]
        error = self.refusals.get(index + 1, error)
        return Result(call.id, call.name, index + 1, error=error, timestamp=time.time())

    def _code(self, index: int) -> str:
        if (refusal := self.refusals.get(index + 1)) is not None:
            raise Refusal(refusal.code, refusal.message, refusal.suggestion)
        return code_in(self.calls[index].arguments, self._settings.runner.sizes)

    def _skip_writes_after_failure(self, start: int, end: int) -> None:
        failed = (one for one in self._finished if not one.ok and self._may_write(one.name))
        if (cause := next(failed, None)) is not None:
            message = f"Not run: call {cause.position} ({cause.name}) did not succeed."
            error = Error("skipped", message, False, "Call it again if it is still needed.")
            for position in range(start + 1, end + 1):
                if self._may_write(self.calls[position - 1].name):
                    refuse(self.calls, self.refusals, position, error)

    def _may_write(self, name: str) -> bool:
        tool = self._settings.runner.tools.get(name)
        return tool is None or not tool.read_only

    async def _streamed_calls(self, stream: LiveStream) -> AsyncIterator[Call]:
        """The direct calls before the first script, as each becomes complete."""
        calls, sent = self.calls, 0
        while True:
            while sent < (self.scripts[0] - 1 if self.scripts else len(calls)):
                yield calls[sent]
                sent += 1
            if stream.closed:
                stream.require_normal_end()
                return
            if not sent and stream.script.call is not None:
                return
            await stream.advance()

    async def _streamed_code(self, stream: LiveStream, script: WrittenCall) -> AsyncIterator[str]:
        """The code of the script that opens the turn. It ends only if the turn ends normally."""
        given: list[str] = []
        whole = False
        while not stream.closed:
            if lines := stream.script.take():
                given.append(lines)
                yield lines
            elif not whole and script.position == 1:
                whole = True
                given.append(self._rest_of_code(given))
                yield given[-1]
            else:
                await stream.advance()
        stream.require_normal_end()
        if script.position != 1:
            raise TurnCutOff("the script was withdrawn")
        yield self._rest_of_code(given)

    def _rest_of_code(self, given: list[str]) -> str:
        try:
            code, start = self._code(0), "".join(given)
        except Refusal as refusal:
            self.refusals[1] = refusal.error
            raise TurnCutOff(refusal.error.message) from None
        if not code.startswith(start):
            raise TurnCutOff("the script changed while it was streamed")
        return code[len(start) :]
