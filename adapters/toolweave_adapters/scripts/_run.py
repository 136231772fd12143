"""One run of one script, from its text to its outcome, inside one open batch.

A resume and a repeat of a key are the same thing: the script is run again from its first line, from
the variables that it started with, and the journal answers every question that was asked before.
`_remembered` has what is stored for that, and `_erasing` what is left of it at the end.
"""

import ast
import hashlib
from collections.abc import AsyncIterable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

import anyio
import anyio.lowlevel
from pydantic_monty import MontyError, ResourceLimits

from toolweave import Decisions, Error, Event, Orchestrator, RunOptions, TurnCutOff
from toolweave.lowlevel import DrivenBatch, engine_of, open_batch

from .._common.script_names import RUN_SCRIPT
from . import _report, _streaming
from ._calls import Calls
from ._check import check_classes, check_generators, check_names, open_probes, run_probes
from ._erasing import Finished, may_hold_secrets
from ._functions import FINAL_ANSWER, PREDEFINED, JsonForm, functions_of
from ._host import LiveHost, Paused
from ._interpret import Ending, interpret
from ._limits import ScriptLimits, Stopped
from ._marks import Marks
from ._outcome import Outcome
from ._program import Program
from ._remembered import Remembered, Start
from ._scout.scout import Scout, analyse
from ._state import Script, State, VariablesLost
from ._steps import NONE, with_tool_errors_named
from ._workers import Worker, Workers, off_loop_if_long


@dataclass(slots=True)
class SessionData:
    """What a run reads from its session, and what it leaves there."""

    limits: ScriptLimits
    final_answer: bool
    state: State = field(default_factory=State)
    marks: Marks = field(default_factory=Marks)
    last: Outcome | None = None


class _Unfinished(Exception):
    """Raised through the batch, which would else take the script's end for the end of its pause.

    The batch then keeps the approvals for another resume, and erases its secrets when they expire.
    """


class ScriptRun:
    _batch: DrivenBatch
    _remembered: Remembered
    _host: LiveHost

    def __init__(
        self,
        orchestrator: Orchestrator,
        session: SessionData,
        options: RunOptions,
        on_event: Callable[[Event], None] | None,
    ) -> None:
        self._orchestrator, self._session = orchestrator, session
        self._options, self._on_event = options, on_event
        self._limits, self._final_answer = session.limits, session.final_answer
        self._monty_limits: ResourceLimits = {
            "max_feed_duration_secs": self._limits.cpu_seconds,
            "max_memory": self._limits.memory,
        }
        self._workers = Workers()
        # What the script starts from, and whether the session takes on what it leaves.
        self._base, self._commits = session.state.under(self._limits), True
        self._marks = Marks(list(session.marks.untrusted), session.marks.sensitive)
        self._output: list[str] = []
        self._printed = 0
        self._value: Any = None
        self._error: Error | None = None
        self._line: int | None = None
        self._was_stopped = False
        self._repeated: Outcome | None = None

    async def run(
        self, code: str | AsyncIterable[str] | None, resume: tuple[str, Decisions] | None = None
    ) -> Outcome:
        """Run `code`, or the paused script that `resume` names."""
        options: Any = {**self._options, "name": RUN_SCRIPT, "on_event": self._on_event}
        if resume is None:
            options["references"] = False
        self._batch = open_batch(self._orchestrator, resume=resume, **options)
        self._remembered = Remembered(self._batch)
        began = False
        try:
            with suppress(_Unfinished), self._workers:
                async with self._batch:
                    finished = resume and self._remembered.outcome()
                    if earlier := None if finished else self._remembered.start():
                        self._take_up(earlier)
                    self._make_host(bool(resume or options.get("key")))
                    began = True
                    if finished:
                        self._repeat(Finished.loads(finished, self._host.calls))
                    else:
                        await self._run_within_batch(code, earlier)
        except anyio.get_cancelled_exc_class():
            if began:
                self._stop(Stopped("cancelled", "The script was cancelled."))
                self._session.last = self._outcome()
            raise
        finally:
            self._session.marks.add(self._marks)
        self._session.last = self._outcome()
        return self._session.last

    def _take_up(self, earlier: Start) -> None:
        """The script has run before, so start from what it started from."""
        self._options = cast(RunOptions, {**self._options, "only": earlier.only})
        self._final_answer, self._marks = earlier.final_answer, earlier.marks
        own = self._session.state
        if (state := self._remembered.state()) is not None:
            self._base = state.under(self._limits)
            # A session that has moved on since keeps its own variables.
            self._commits = own.ids == self._base.ids[: len(own.ids)]
            if self._commits:
                self._session.state = self._base
                self._session.marks.add(self._marks)
        elif self._batch.id in own.ids:
            self._base, self._commits = State(), False

    def _remember_start(self, digest: str) -> None:
        only = self._options.get("only")
        only = only if only is None or isinstance(only, str) else list(only)
        keyed = self._options.get("key") is not None
        self._remembered.keep_start(Start(digest, only, self._final_answer, self._marks, keyed))

    def _make_host(self, durable: bool) -> None:
        # Tools that untrusted content withholds keep their names, so that the batch can say why.
        offered = self._orchestrator.offered(self._options.get("only"))
        self._functions = functions = functions_of(offered, self._final_answer)
        calls = Calls(
            self._orchestrator, self._batch, self._options, self._marks, self._base.secrets, durable
        )
        engine = engine_of(self._orchestrator)
        can_pause, has_policy = engine.approve is None, engine.policy is not None
        scout = Scout(
            self._workers, self._monty_limits, calls, functions, self._limits.calls, can_pause
        )
        self._host = LiveHost(calls, scout, functions, self._limits, self._final_answer, has_policy)

    async def _run_within_batch(
        self, code: str | AsyncIterable[str] | None, earlier: Start | None
    ) -> None:
        calls, timeout = self._host.calls, self._options.get("timeout")
        text = self._remembered.code() or ""
        try:
            self._workers.start()
            with anyio.move_on_after(timeout) as scope:
                text = text if code is None else await self._read(code, earlier is None)
                digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()
                if earlier is None:
                    self._remember_start(digest)
                elif earlier.digest != digest:
                    raise ValueError("this key was used for another script")
                await self._execute(text)
            if scope.cancelled_caught or (self._error and scope.deadline <= anyio.current_time()):
                raise Stopped("timeout", f"The script did not end within {timeout:g} seconds.")
        except Paused:
            self._line = self._host.line
        except Stopped as stop:
            self._stop(stop)
            if isinstance(stop, VariablesLost) and self._commits:
                self._session.state = State()
        except MontyError as error:
            self._stop(self._too_much_output() or _report.stop_of(error, self._limits))
        pausing = await calls.finish()
        calls.save(pausing)
        if pausing:
            self._remembered.keep_for_resume(text, self._base)
        if self._error is not None:
            self._batch.annotate(None, {"error.type": self._error.code})
        if self._was_stopped and not pausing and self._remembered.code():
            raise _Unfinished

    async def _read(self, code: str | AsyncIterable[str], is_new: bool) -> str:
        def follow(program: Program) -> None:
            if is_new:  # a repeat has its reads in the journal
                self._host.scout.follow(program, self._base)

        if not isinstance(code, str):
            try:
                code = await _streaming.read(code, self._limits.code, self._host, follow)
            except TurnCutOff:
                advice = "Write it again, shorter if it was long."
                raise Stopped("cut_off", "The turn was cut off.", advice) from None
        if len(code) > self._limits.code:
            raise Stopped("too_large", f"A script may have {self._limits.code:,} characters.")
        return code

    async def _execute(self, code: str) -> None:
        base, calls = self._base, self._host.calls
        try:
            program, probes = await off_loop_if_long(code, partial(self._prepare, code))
        except RecursionError:
            raise Stopped("invalid_script", "The script is too deeply nested.") from None
        if probes:
            await self._workers.run(partial(run_probes, probes), self._monty_limits)
        if self._options.get("key") is not None and base.is_read_by(program):
            self._remembered.keep_state(base)
        await anyio.lowlevel.checkpoint()  # a script that is cancelled already makes no call
        self._host.scout.follow(program, base)
        work = partial(self._interpret, program)
        ending, image = await self._workers.run(work, self._monty_limits)
        if await calls.finish():
            raise Paused
        if image is not None:
            steps = [(s.question.checksum, s.deferred, *(s.reply or NONE)) for s in calls.steps]
            script, failed = Script(code, steps, base.shadowed), ending.failure is not None
            state = base.after(self._batch.id, script, program, image, failed)
            self._session.state = replace(state, secrets=frozenset(calls.secrets))
        self._conclude(ending, program)
        if self._remembered.code():
            self._erase_secrets(code, program)

    def _erase_secrets(self, code: str, program: Program) -> None:
        """For a script that paused earlier, and has now run to its end."""
        start, base, calls = self._remembered.start(), self._base, self._host.calls
        assert start is not None
        tools, holds_secret = self._orchestrator.tools.values(), self._batch.holds_secret
        if not (start.marks.sensitive or may_hold_secrets(code, base, tools, holds_secret)):
            return
        reads = base.is_read_by(program)
        outdates = base.ids if reads or program.bound & base.names else ()
        outcome = Finished.dumps(self._own_outcome(), calls, self._marks, outdates, holds_secret)
        self._remembered.erase(outcome, start.keyed, reads, calls.remembered())

    def _repeat(self, finished: Finished) -> None:
        self._repeated = finished.outcome
        self._marks.add(finished.marks)
        # Variables from before the script would pass for current ones, so they are given up.
        own = self._session.state.ids
        if own and own == finished.outdates[: len(own)]:
            self._session.state = State()

    def _prepare(self, code: str) -> tuple[Program, dict[str, int]]:
        """The program, and what is left to ask Monty before it runs."""
        program = Program(code, self._base.shadowed)
        defined = self._base.names | PREDEFINED | ({FINAL_ANSWER} if self._final_answer else set())
        check_names(program, self._functions, defined)
        check_classes(program)
        if program.gathered or program.all(ast.GeneratorExp):
            analysis = analyse(program, self._base, self._functions)[1]
            check_generators(program, analysis)
            self._host.interleaves_reads = not analysis.may_write_inside(program.gathered)
        return program, open_probes(program, defined)

    async def _interpret(self, program: Program, worker: Worker) -> tuple[Ending, bytes | None]:
        """Also gives the image of the variables, if the session is to keep them."""
        self._output, self._printed = [], 0
        touches = self._base.is_touched_by(program)
        await (self._base if touches else State()).restore(worker, program.modules)
        worker.printed = partial(self._print, worker)
        ending = await interpret(worker, program, self._host)
        stop = self._too_much_output()
        if stop := stop or (ending.failure and _report.limit_in(ending.failure, self._limits)):
            raise stop
        keeps = self._commits and touches
        return ending, await worker.step(worker.session.dump) if keeps else None

    def _conclude(self, ending: Ending, program: Program) -> None:
        failure = ending.failure
        if failure is None:
            try:
                self._value = JsonForm(self._limits.output, lenient=True).of(ending.value)
            except OverflowError as error:
                self._error = Error("too_large", f"The script ran, but its last value is {error}.")
        elif failure.kind != "SystemExit" or failure.message not in ("", "0", "None"):
            self._error, self._line = _report.error_of_failure(failure, self._host.calls, program)

    def _print(self, worker: Worker, stream: str, text: str) -> None:
        left = self._limits.output - self._printed
        self._printed += len(text)
        if left > 0:
            self._output.append(text[:left])
        if len(text) > left:
            worker.kill()  # Monty goes on running if a print callback raises

    def _too_much_output(self) -> Stopped | None:
        if self._printed <= self._limits.output:
            return None
        return Stopped("too_large", f"A script may print {self._limits.output:,} characters.")

    def _stop(self, stop: Stopped) -> None:
        self._was_stopped = True
        self._error = _report.error_of_stop(stop, self._host.line)
        self._line = stop.line or self._host.line

    def _outcome(self) -> Outcome:
        results, own = self._batch.results, self._repeated or self._own_outcome()
        return replace(
            own,
            pending=tuple(map(_report.numbered, results.pending)),
            answer=None if results.pending else own.answer,
            attachment=results.attachment,
            trace_id=results.trace_id,
        )

    def _own_outcome(self) -> Outcome:
        """Without what the batch tells only once it has ended."""
        calls = self._host.calls
        return Outcome(
            id=self._batch.id,
            output=with_tool_errors_named("".join(self._output)),
            value=self._value,
            error=self._error,
            line=self._line,
            results=tuple(_report.results_of(calls)),
            answer=self._host.answer if self._error is None else None,
            untrusted=tuple(self._marks.untrusted),
            writes=tuple(_report.writes_of(calls)),
        )
