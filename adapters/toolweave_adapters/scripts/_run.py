"""One run of one script, from its text to its outcome, inside one open batch.

A resume and a repeat of a key are the same thing: the script is run again from its first line, from
the variables that it started with, and the journal answers every question that was asked before.
"""

import ast
import json
from collections.abc import AsyncIterable, Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, cast

import anyio
from pydantic_monty import MontyCrashedError, MontyError, ResourceLimits

from toolweave import Decisions, Error, Event, Orchestrator, Request, Result, RunOptions, TurnCutOff
from toolweave.lowlevel import DrivenBatch, engine_of, open_batch

from . import _streaming
from ._calls import Calls, Marks, Step, position_in
from ._check import check_generators, check_names, open_probes, run_probes
from ._functions import FINAL_ANSWER, PREDEFINED, JsonForm, functions_of
from ._host import LiveHost, Paused
from ._interpret import Ending, Failure, interpret
from ._limits import ScriptLimits, Stopped
from ._outcome import ID_PREFIX, NAME, Outcome
from ._program import Program
from ._scout.scout import Scout, analyse
from ._state import Script, State, VariablesLost
from ._steps import NONE
from ._workers import Worker, Workers

_REVERTED = "Variables are as they were before this script."


@dataclass(slots=True)
class Conversation:
    """The part of a session that a run reads and changes."""

    orchestrator: Orchestrator
    limits: ScriptLimits
    final_answer: bool
    state: State = field(default_factory=State)
    marks: Marks = field(default_factory=Marks)
    last: Outcome | None = None


class ScriptRun:
    def __init__(
        self,
        conversation: Conversation,
        options: RunOptions,
        on_event: Callable[[Event], None] | None,
    ) -> None:
        self._conversation, self._options, self._on_event = conversation, options, on_event
        self._limits = limits = conversation.limits
        self._monty_limits: ResourceLimits = {
            "max_feed_duration_secs": limits.cpu_seconds,
            "max_memory": limits.memory,
            "max_suspensions": 2**31,  # the host counts them, and gives a clearer error
        }
        self._workers = Workers()
        self._host: LiveHost | None = None
        self._base = conversation.state
        self._commits = True
        self._output: list[str] = []
        self._printed = 0
        self._value: Any = None
        self._error: Error | None = None
        self._line: int | None = None

    async def run(
        self, code: str | AsyncIterable[str] | None, resume: tuple[str, Decisions] | None = None
    ) -> Outcome:
        """Run `code`, or the paused script that `resume` names."""
        options: Any = {**self._options, "name": NAME, "on_event": self._on_event}
        if resume is None:
            options["references"] = False
        batch = open_batch(self._conversation.orchestrator, resume=resume, **options)
        try:
            with self._workers:
                async with batch:
                    await self._within(batch, code, resume is not None)
        except anyio.get_cancelled_exc_class():
            if self._host is not None:
                self._fail(Stopped("cancelled", "The script was cancelled."))
                self._conversation.last = self._outcome(batch)
            raise
        self._conversation.last = self._outcome(batch)
        return self._conversation.last

    async def _within(
        self, batch: DrivenBatch, code: str | AsyncIterable[str] | None, resumed: bool
    ) -> None:
        stored = self._take_up(batch)
        host = self._host = self._make_host(batch, resumed or self._options.get("key") is not None)
        timeout = self._options.get("timeout")
        try:
            with anyio.move_on_after(timeout) as scope:
                text = stored if code is None else await self._read(code, host, stored is None)
                assert text is not None
                if stored is None:
                    self._store(batch, text)
                elif stored != text:
                    raise ValueError("this key was used for another script")
                await self._execute(batch, host, text)
            if scope.cancelled_caught or (self._error and scope.deadline <= anyio.current_time()):
                raise Stopped("timeout", f"The script did not end within {timeout:g} seconds.")
        except Paused:
            self._line = host.line
        except Stopped as stop:
            self._fail(stop)
            if isinstance(stop, VariablesLost) and self._commits:
                self._conversation.state = State()
        except MontyError as error:
            self._fail(self._explain(error))
        finally:
            host.calls.drop_all()
        if self._error is None or self._error.code != "timeout":
            await self._finish_gathered(host)
        pausing = any(step.submission and step.submission.paused for step in host.calls.steps)
        host.calls.save(pausing)
        if pausing:
            self._store_state(batch)

    def _take_up(self, batch: DrivenBatch) -> str | None:
        """If the script has run before, take on what it started with, and return its text."""
        if (script := batch.recall("script")) is None:
            return None
        stored, own = json.loads(script), self._conversation.state
        self._options = {**self._options, **stored["options"]}
        self._conversation.final_answer |= stored["final_answer"]
        if (state := batch.recall("state")) is not None:
            self._base = State.loads(state)
            # A session that has moved on since keeps its own variables.
            self._commits = own.ids == self._base.ids[: len(own.ids)]
        elif batch.id in own.ids:
            self._base, self._commits = State(), False
        marks = self._conversation.marks
        marks.untrusted = list(dict.fromkeys([*marks.untrusted, *stored["marks"]["untrusted"]]))
        marks.sensitive |= stored["marks"]["sensitive"]
        return cast(str, stored["code"])

    def _store(self, batch: DrivenBatch, code: str) -> None:
        only = self._options.get("only")
        options = {
            "only": only if only is None or isinstance(only, str) else list(only),
            "untrusted": self._options.get("untrusted", False),
        }
        script = {
            "code": code,
            "options": options,
            "final_answer": self._conversation.final_answer,
            "marks": asdict(self._conversation.marks),
        }
        batch.remember("script", json.dumps(script))

    def _store_state(self, batch: DrivenBatch) -> None:
        if batch.recall("state") is None:
            batch.remember("state", self._base.dumps())

    def _make_host(self, batch: DrivenBatch, durable: bool) -> LiveHost:
        conversation, options = self._conversation, self._options
        orchestrator, engine = conversation.orchestrator, engine_of(conversation.orchestrator)
        # Withheld tools keep their names, so that the batch can say why it refuses them.
        offered = orchestrator.offered(options.get("only"))
        self._functions = functions = functions_of(offered, conversation.final_answer)

        def make(on_done: Callable[[Step], None]) -> tuple[Calls, Scout]:
            calls = Calls(orchestrator, batch, options, conversation.marks, durable, on_done)
            most, can_pause = self._limits.calls, engine.approve is None
            return calls, Scout(
                self._workers, self._monty_limits, calls, functions, most, can_pause
            )

        has_policy = engine.policy is not None
        return LiveHost(make, functions, self._limits, conversation.final_answer, has_policy)

    async def _read(self, code: str | AsyncIterable[str], host: LiveHost, is_new: bool) -> str:
        def follow(program: Program) -> None:
            if is_new:  # a repeat has all its reads in the journal
                host.scout.follow(program, self._base)

        if not isinstance(code, str):
            try:
                code = await _streaming.read(
                    code, _streaming.Draft(self._limits.code), host, follow
                )
            except TurnCutOff:
                message = "The turn was cut off, so the script did not run."
                raise Stopped(
                    "cut_off", message, "Write it again, shorter if it was long."
                ) from None
        if len(code) > self._limits.code:
            raise Stopped("too_large", f"A script may have {self._limits.code:,} characters.")
        return code

    async def _execute(self, batch: DrivenBatch, host: LiveHost, code: str) -> None:
        program, base = Program(code), self._base
        defined = base.names | PREDEFINED
        if self._conversation.final_answer:
            defined |= {FINAL_ANSWER}
        check_names(program, self._functions, defined)
        if program.gathered or any(isinstance(node, ast.GeneratorExp) for node in program.nodes):
            analysis = analyse(program, base, self._functions)[1]
            check_generators(program, analysis)
            started = (call.func for call in program.gathered)
            helpers = [one for one in started if ast.unparse(one) not in analysis.tools]
            host.interleaves_reads = not analysis.of(*helpers).writes
        if probes := open_probes(program, defined):
            await self._workers.run(lambda worker: run_probes(worker, probes), self._monty_limits)
        if self._options.get("key") is not None and program.used & base.names:
            self._store_state(batch)
        host.scout.follow(program, base)
        keeps_variables = self._commits and base.is_touched_by(program)

        async def work(worker: Worker) -> tuple[Ending, bytes | None]:
            self._output, self._printed = [], 0
            await base.restore(worker)
            ending = await interpret(
                worker, program, host, lambda _, text: self._print(worker, text)
            )
            if ending.failure is not None and ending.failure.kind in (
                "MemoryError",
                "TimeoutError",
            ):
                self._check_limits(ending.failure)
            return ending, await worker.step(worker.session.dump) if keeps_variables else None

        ending, image = await self._workers.run(work, self._monty_limits)
        host.calls.drop_all()
        await self._finish_gathered(host)
        if any(step.submission and step.submission.paused for step in host.calls.steps):
            raise Paused
        if image is not None:
            steps = [
                (step.question.checksum, step.deferred, *(step.reply or NONE))
                for step in host.calls.steps
            ]
            failed = ending.failure is not None
            self._conversation.state = base.after(
                batch.id, Script(code, steps), program, image, failed
            )
        elif self._commits:
            self._conversation.state = base
        self._conclude(ending, host)

    async def _finish_gathered(self, host: LiveHost) -> None:
        """Wait for the calls that the script started and never awaited."""
        for step in host.calls.steps:
            if step.reply is None and step.submission is not None:
                await step.submission

    def _conclude(self, ending: Ending, host: LiveHost) -> None:
        failure = ending.failure
        if failure is None:
            try:
                self._value = JsonForm(self._limits.output, lenient=True).of(ending.value)
            except OverflowError as error:
                self._error = Error("too_large", f"The script ran, but its last value is {error}.")
        elif failure.kind != "SystemExit" or failure.message not in ("", "0", "None"):
            self._error, self._line = _error_of(failure, host.calls), failure.line

    def _print(self, worker: Worker, text: str) -> None:
        room = self._limits.output - self._printed
        self._printed += len(text)
        if room > 0:
            self._output.append(text[:room])
        if len(text) > room:
            worker.kill()  # Monty goes on running if a print callback raises

    def _check_limits(self, failure: Failure) -> None:
        """Tell Monty's own limits from the same exceptions raised by the script."""
        if "limit exceeded" not in failure.message:
            return
        if failure.kind == "MemoryError":
            message = f"A script may use at most {self._limits.memory:,} bytes of memory."
            raise Stopped("too_large", message, line=failure.line)
        raise self._out_of_time()

    def _out_of_time(self) -> Stopped:
        message = f"A script may compute for at most {self._limits.cpu_seconds:g} seconds."
        return Stopped("too_large", message, "Check for a loop that never ends.")

    def _explain(self, error: MontyError) -> Stopped:
        if self._printed > self._limits.output:
            message = f"A script may print at most {self._limits.output:,} characters."
            return Stopped("too_large", message)
        if isinstance(error, MontyCrashedError) and error.timed_out:
            return self._out_of_time()
        return Stopped("script_error", f"The script's interpreter failed: {error}.")

    def _fail(self, stop: Stopped) -> None:
        assert self._host is not None
        ran = stop.error.code not in ("invalid_script", "cut_off")
        self._line = stop.line
        if stop.line is None and self._host.line is not None:
            where = f"Stopped at or after line {self._host.line}: "
            self._line = self._host.line
        else:
            where = f"Error on line {stop.line}: " if stop.line else ""
        after = _REVERTED if ran else "Nothing of the script has run."
        message = f"{where}{stop.error.message.rstrip('.')}. {after}"
        self._error = replace(stop.error, message=message)

    def _outcome(self, batch: DrivenBatch) -> Outcome:
        assert self._host is not None
        steps, results = self._host.calls.steps, batch.results
        error = self._error
        if error is not None:
            batch.annotate(None, {"error.type": error.code})
        return Outcome(
            id=ID_PREFIX + results.id,
            output="".join(self._output),
            value=self._value,
            error=error,
            line=self._line,
            results=tuple(filter(None, map(_in_program_order, steps))),
            pending=tuple(_numbered(request) for request in results.pending),
            answer=self._host.answer if error is None and not results.pending else None,
            untrusted=tuple(self._conversation.marks.untrusted),
            writes=tuple(filter(None, map(_as_write, steps))),
            attachment=results.attachment,
            trace_id=results.trace_id,
        )


def _in_program_order(step: Step) -> Result | None:
    """The batch numbers calls as they were started, early ones included."""
    result = step.latest_result
    if result is None or result.position == step.position:
        return result
    return replace(result, position=step.position)


def _numbered(request: Request) -> Request:
    """A request by its call's place in the script. One from a batch inside a tool keeps its key."""
    position = position_in(request.key)
    return request if position is None else replace(request, position=position, key=position)


def _error_of(failure: Failure, calls: Calls) -> Error:
    """An exception that came from a call keeps that call's code."""
    where = f"Error on line {failure.line}: " if failure.line else ""
    for step in reversed(calls.steps):
        if step.result and step.result.error and step.reply == (failure.kind, failure.message):
            error = step.result.error
            return replace(error, message=f"{where}{step.question.name} failed: {error.message}")
    return Error("script_error", f"{where}{failure.kind}: {failure.message}".removesuffix(": "))


def _as_write(step: Step) -> str | None:
    """The call as the model would write it, if it is a write that took effect or may have."""
    result, question = step.latest_result, step.question
    if result is None or step.function is None or step.function.always_reads or step.early:
        return None
    if result.error is not None and result.error.code != "outcome_unknown":
        return None
    arguments = [*map(repr, question.args), *(f"{k}={v!r}" for k, v in question.kwargs.items())]
    doubt = "" if result.error is None else "(may or may not have) "
    where = f"line {step.line}: " if step.line else ""
    return f"{where}{doubt}{question.name}({', '.join(arguments)})"
