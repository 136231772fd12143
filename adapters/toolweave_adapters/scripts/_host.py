"""The host of a running script: answers its questions, and has the scout look while it waits."""

import json
from collections.abc import Callable, Mapping

import anyio
import anyio.lowlevel

from toolweave.lowlevel import current_runtime

from ._calls import Calls, Step
from ._functions import FINAL_ANSWER, Function
from ._interpret import LOOKUP, Rest
from ._limits import ScriptLimits, Stopped
from ._program import Site
from ._scout.scout import Scout
from ._steps import NONE, OS_FUNCTIONS, SLEEP, VALUE, Question, Reply, read_system

# A call that ends sooner than this costs less than looking past it would.
_QUICK_CALL = 0.001
# A call that waits for nothing ends within this many passes of the loop, and needs no timer.
_LOOP_PASSES = 3
_QUESTIONS_PER_CALL = 5
_EXIT = Reply("SystemExit", "")


class Paused(Exception):
    """The script has reached a call that waits for approval."""


class LiveHost:
    """A `Host` that makes real calls. Asked a number again, it gives the same reply.

    Attributes:
        interleaves_reads: Whether gathered functions may take turns at their reads.
        answer: What the script gave to `final_answer`.
        line: Where the script last asked a question or waited for one.
    """

    def __init__(
        self,
        calls: Calls,
        scout: Scout,
        functions: Mapping[str, Function],
        limits: ScriptLimits,
        final_answer: bool,
        has_policy: bool,
    ) -> None:
        self.calls, self.scout = calls, scout
        calls.on_done = self._on_done
        self._functions, self._limits = functions, limits
        self._final_answer, self._has_policy = final_answer, has_policy
        self._loop = current_runtime()
        self._changed = self._loop.signal()
        self._calls_made = 0
        self._slept = 0.0
        self.interleaves_reads = False
        self.answer: str | None = None
        self.line: int | None = None

    def begin(self, number: int, question: Question, site: Site) -> bool:
        if number < len(self.calls.steps):
            return self.calls.steps[number].deferred
        self.line = site.line
        if number >= self._limits.calls * _QUESTIONS_PER_CALL + 100:
            raise Stopped("too_large", "The script read the clock too many times.")
        function = self._functions.get(question.name)
        if function is None or question.refusal is not None or self.answer is not None:
            self._answer_ourselves(self.calls.ask(question, site.line))
            return False
        if self._calls_made >= self._limits.calls:
            raise Stopped("too_large", f"A script may make at most {self._limits.calls:,} calls.")
        # A gathered function that reads and then writes must not be interrupted in between, or
        # two of them would lose an update. Its reads then overlap through the scout alone.
        deferred = site.gathered or (
            site.awaited and (self.interleaves_reads or not function.always_reads)
        )
        step = self.calls.ask(question, site.line, self._may_adopt(question, deferred))
        step.deferred, step.literals = deferred, site.literals
        if step.reply is None and step.call is None:
            self.calls.prepare(step, function)
        if step.call is not None or step.result is not None:
            step.position = self._calls_made = self._calls_made + 1
        if step.call is not None and (step.submission is None or step.was_declined):
            self.calls.submit(step)
            self.scout.note_call(step)
        return deferred

    async def finish(self, number: int, rest: Rest) -> Reply:
        step = self.calls.steps[number]
        if step.reply is not None:
            return step.reply
        self.line = step.line
        if step.submission is None:
            await rest()
            return await self._sleep(step)
        submission = step.submission
        for _ in range(_LOOP_PASSES):
            if submission.done:
                break
            await anyio.lowlevel.checkpoint()
        if not submission.done:
            await rest()
            await self.wait_until(lambda: submission.done)
        if step.was_declined:
            self.calls.submit(step)
            return await self.finish(number, rest)
        if submission.paused:
            raise Paused
        return self.calls.deliver(step, await submission)

    async def wait_until(self, ready: Callable[[], bool]) -> None:
        """Wait, and meanwhile look ahead. Whatever makes `ready` true must call `wake`."""
        loop = self._loop
        began = loop.now()
        if self.scout.latest_wait < _QUICK_CALL and self.scout.wants_to_look():
            self._changed = loop.signal()
            timer = loop.call_at(began + _QUICK_CALL, self.wake)
            try:
                await self._changed.wait()
            finally:
                timer.cancel()
        while not ready():
            if self.scout.wants_to_look():
                await self.scout.look()
                continue
            self._changed, idle_since = loop.signal(), loop.now()
            await self._changed.wait()
            self.scout.note_idle(loop.now() - idle_since)
        self.scout.latest_wait = loop.now() - began

    def wake(self) -> None:
        self._changed.set()

    def _on_done(self, step: Step) -> None:
        self.scout.note_reply(step)
        self._changed.set()

    def _may_adopt(self, question: Question, deferred: bool) -> bool:
        """A policy may yet decline an early read, and a gathered one cannot then keep its place."""
        if not (deferred and self._has_policy):
            return True
        early = self.calls.next_early(question)
        return early is None or early.latest_result is not None

    def _answer_ourselves(self, step: Step) -> None:
        question = step.question
        if step.reply is not None:
            return
        if self.answer is not None:
            step.reply = _EXIT  # the script caught the first one, and tries to go on
        elif question.refusal is not None:
            step.reply = question.refusal
        elif question.name == LOOKUP:
            step.reply = Reply(VALUE, json.dumps(self._exists(question.args[0])))
        elif question.name in OS_FUNCTIONS:
            if question.name != SLEEP:
                self.calls.keep(step, read_system(question.name))
        elif not self._exists(question.name):
            step.reply = Reply("NameError", f"name '{question.name}' is not defined")
        elif len(given := [*question.args, *question.kwargs.values()]) != 1:
            step.reply = Reply("TypeError", f"{FINAL_ANSWER}() takes one argument")
        else:
            (value,) = given
            self.answer = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            step.reply = _EXIT

    def _exists(self, name: str) -> bool:
        return name in self._functions or (name == FINAL_ANSWER and self._final_answer)

    async def _sleep(self, step: Step) -> Reply:
        (seconds,) = step.question.args
        self._slept += seconds
        if self._slept > self._limits.sleep_seconds:
            limit = self._limits.sleep_seconds
            raise Stopped("too_large", f"A script may sleep for at most {limit:g} seconds in all.")
        self.calls.drop_all()  # a script sleeps in order to read later
        await anyio.sleep(seconds)
        self.calls.keep(step, NONE)
        return NONE
