"""A script's questions, turned into the calls of an open batch.

The rules:

* The script's own calls are submitted as it reaches them, each under the key of its number.
* A read that the scout started early is *adopted* when the script asks the same question.
* Before a write is submitted, the early reads that conflict with it are dropped. So whatever the
  scout guessed, a read that is adopted began after every earlier write that it conflicts with.
* A reply that the batch does not store by key is remembered in the journal: a reading of the clock,
  a sleep, an adopted read. A repeat or a resume then asks the same questions, and runs nothing
  twice.
"""

import json
import re
from base64 import b64decode, b64encode
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from toolweave import Call, Error, Media, Orchestrator, Result, RunOptions, Submission
from toolweave.lowlevel import Claim, DrivenBatch, claims_of, conflict, leaves, shorten

from ._functions import Function
from ._limits import Stopped
from ._marks import Marks
from ._steps import FAILED, VALUE, Question, Reply

LINE = "toolweave.script.line"
UNUSED = "toolweave.script.unused"
_LONGEST_FAILED_VALUE = 10_000


class Step:
    """One question, with what is known of its answer.

    Attributes:
        number: Its place among the script's questions, or None while only the scout has asked it.
        position: Its place among the script's calls, from 1, or 0 if it is not one of them.
        deferred: The script was given a future for it.
        early: Its submission was made for the scout.
        literals: Those of its arguments that are written out in the script.
        awaited_by_scout: The scout has seen it unanswered, so its answer may show more reads.
    """

    number: int | None = None
    function: Function | None = None
    call: Call | None = None
    submission: Submission | None = None
    result: Result | None = None
    reply: Reply | None = None
    claims: Sequence[Claim] | None = None
    literals: tuple[Any, ...] = ()
    position = 0
    deferred = False
    early = False
    awaited_by_scout = False

    def __init__(self, question: Question, line: int | None) -> None:
        self.question = question
        self.line = line

    @property
    def latest_result(self) -> Result | None:
        return self.result if self.submission is None else self.submission.result

    @property
    def was_declined(self) -> bool:
        """Whether the batch would not start it early."""
        result = self.latest_result if self.early else None
        return result is not None and result.error is not None and result.error.code == "not_early"


class Calls:
    """Attributes:
    steps: The questions that the script has asked, in order.
    unadopted: The early reads that it has not reached.
    on_done: Told of each step whose call has ended.
    drops: How many times early reads were dropped.
    secrets: The texts and numbers in the sensitive values that the session has been given.
    """

    def __init__(
        self,
        orchestrator: Orchestrator,
        batch: DrivenBatch,
        options: RunOptions,
        marks: Marks,
        secrets: Iterable[str],
        durable: bool,
    ) -> None:
        self._orchestrator, self._batch, self._marks = orchestrator, batch, marks
        self._options: RunOptions = {
            "caller": options.get("caller"),
            "deps": options.get("deps"),
            "references": False,
        }
        self._durable = durable
        self.on_done: Callable[[Step], None] = lambda step: None
        self.steps: list[Step] = []
        self.unadopted: dict[Step, None] = {}
        self.drops = 0
        self.secrets = set(secrets)
        self._started_early = 0
        # For each question, the times that it was asked, followed by its early reads.
        self._by_key: dict[str, list[Step]] = {}
        self._asked: dict[str, int] = {}
        self._unsaved: list[Step] = []
        self._reached_before = int(batch.recall("reached") or 0)
        if marks.untrusted:
            batch.distrust()
        if marks.sensitive:
            batch.conceal()

    @property
    def is_replaying(self) -> bool:
        """Whether an earlier run got further. A read started early now would be a second one."""
        return len(self.steps) < self._reached_before

    def find(self, key: str, occurrence: int) -> Step | None:
        same = self._by_key.get(key, ())
        return same[occurrence] if occurrence < len(same) else None

    def next_early(self, question: Question) -> Step | None:
        """The early read that the script would adopt if it asked this now."""
        return self.find(question.key, self._asked.get(question.key, 0))

    def ask(self, question: Question, line: int | None, may_adopt: bool = True) -> Step:
        """The script's next step: an early read, if one fits, and else one with no answer yet."""
        same = self._by_key.setdefault(question.key, [])
        occurrence = self._asked.get(question.key, 0)
        self._asked[question.key] = occurrence + 1
        number = len(self.steps)
        stored = self._batch.recall(f"step {number}") if self._durable else None
        if occurrence < len(same) and (stored or not may_adopt):
            self._drop([same[occurrence]])
        elif occurrence < len(same):
            step = same[occurrence]
            del self.unadopted[step]
            assert step.submission is not None
            self._batch.annotate(step.submission.position, {LINE: line or 0, UNUSED: False})
            step.number, step.line = number, line
            self.steps.append(step)
            return step
        step = Step(question, line)
        step.number = number
        same.insert(occurrence, step)
        self.steps.append(step)
        if stored:
            self._load(step, stored)
        return step

    def submit(self, step: Step) -> None:
        """Make the call of a step that the script has reached."""
        assert step.function is not None
        assert step.call is not None
        if self.unadopted and not step.function.always_reads:
            claims = self.claims(step)
            self._drop([one for one in self.unadopted if conflict(claims, self.claims(one))])
        self.save()
        step.early = False
        step.call = Call(f"call_{step.position}", step.call.name, step.call.arguments)
        try:
            self._submit(step, key_of(step.position), {LINE: step.line} if step.line else None)
        except ValueError:
            raise _diverged(step) from None
        if step.function.gives_secrets and not self._marks.sensitive:
            self._marks.sensitive = True
            self._batch.conceal()

    def start_early(self, step: Step) -> None:
        assert step.call is not None
        self._started_early += 1
        step.early, step.call.id = True, f"early_{self._started_early}"
        self._by_key.setdefault(step.question.key, []).append(step)
        self.unadopted[step] = None
        self._submit(step, "", {LINE: step.line or 0, UNUSED: True})

    def _submit(self, step: Step, key: str, attributes: Mapping[str, Any] | None) -> None:
        assert step.call is not None
        is_marked = self._marks.untrusted or self._marks.sensitive
        untrusted, exposed = self._marks_on(step) if is_marked else ((), ())
        step.submission = self._batch.submit(
            step.call,
            key=key,
            early=step.early,
            attributes=attributes,
            untrusted=untrusted,
            exposed=exposed,
        )
        step.submission.on_done(lambda: self.on_done(step))

    def _marks_on(self, step: Step) -> tuple[tuple[str, ...], Sequence[str]]:
        """The untrusted tools that its arguments may come from, and where a secret may be."""
        assert step.function is not None
        arguments = step.function.bind(step.question.args, step.question.kwargs)
        computed = {name: one for name, one in arguments.items() if one not in step.literals}
        untrusted = tuple(self._marks.untrusted) if computed else ()
        if not self._marks.sensitive or step.early:
            return untrusted, ()
        # Of a secret that the script has changed, the person who is asked sees what is left.
        text = "\n".join(map(str, leaves(computed)))
        self._batch.conceal([secret for secret in self.secrets if secret in text])
        return untrusted, [name for name in computed if name not in step.function.tool.secrets]

    def prepare(self, step: Step, function: Function) -> None:
        """Give the step its call, or its reply if the arguments cannot be bound."""
        step.function = function
        try:
            arguments = function.bind(step.question.args, step.question.kwargs)
        except TypeError as error:
            step.reply = Reply("TypeError", str(error))
        else:
            step.call = Call("", function.tool.name, arguments)

    def claims(self, step: Step, unknown: Collection[str] = ()) -> Sequence[Claim]:
        if step.claims is None:
            assert step.call is not None
            step.claims = claims_of(self._orchestrator, step.call, unknown=unknown, **self._options)
        return step.claims

    def deliver(self, step: Step, result: Result) -> Reply:
        """The script is given this result, and the session takes on its marks."""
        step.result, step.reply = result, reply_of(result)
        if step.early:
            self._unsaved.append(step)
        if step.function is not None and step.function.gives_secrets and result.ok:
            found = leaves(json.loads(result.json))
            self.secrets.update(str(one) for one in found if one and one is not True)
        self.mark(result)
        return step.reply

    def mark(self, result: Result) -> None:
        for name in result.untrusted:
            if name not in self._marks.untrusted:
                self._marks.untrusted.append(name)
                self._batch.distrust()

    def preview(self, step: Step) -> Reply | None:
        """The reply as far as the scout may know it."""
        if step.reply is not None or step.submission is None:
            return step.reply
        result = step.submission.result
        if result is None or step.submission.paused or step.was_declined:
            return None
        # Calls made from untrusted data must be known as such, and the batch is told only when
        # the script itself gets some.
        return None if result.untrusted and not self._marks.untrusted else reply_of(result)

    def keep(self, step: Step, reply: Reply) -> None:
        """Answer a step that is not a call, with what could not be had again."""
        step.reply = reply
        self._unsaved.append(step)

    def drop_all(self) -> None:
        self._drop(list(self.unadopted))

    async def finish(self) -> bool:
        """Wait for the calls that the script started and never awaited. True if one is paused."""
        self.drop_all()
        paused = False
        for step in self.steps:
            if step.reply is None and step.submission is not None:
                await step.submission
                paused = paused or step.submission.paused
        return paused

    def save(self, pausing: bool = False) -> None:
        if not (self._durable or pausing):
            return
        for step in self._unsaved:
            stored = [step.question.checksum, step.reply, step.result and details_of(step.result)]
            self._batch.remember(f"step {step.number}", json.dumps(stored))
        self._unsaved.clear()
        if not self.is_replaying:
            self._batch.remember("reached", str(len(self.steps)))

    def remembered(self) -> list[str]:
        """The names under which `save` has stored steps, or is yet to."""
        return [f"step {one.number}" for one in self.steps if one.early or one.submission is None]

    def _load(self, step: Step, stored: str) -> None:
        checksum, reply, details = json.loads(stored)
        if checksum != step.question.checksum:
            raise _diverged(step)
        step.reply = Reply(*reply)
        if details:
            value = "null" if details["error"] else step.reply.text
            step.result = self.result_from(details, value)
            self.mark(step.result)

    def result_from(self, details: Mapping[str, Any], value: str) -> Result:
        """A result from its `details_of` and its value as JSON."""
        result = Result(**details, json=value, value=json.loads(value))
        result.untrusted = tuple(result.untrusted)
        media = details["media"]
        result.media = tuple(Media(b64decode(data), kind, name) for data, kind, name in media)
        if details["error"]:
            result.error = Error(**details["error"])
            return result
        if not media and (tool := self._orchestrator.tools.get(result.name)):
            result.value = tool.restore(result.json, result.value)
        return result

    def _drop(self, steps: Sequence[Step]) -> None:
        self.drops += bool(steps)
        for step in reversed(steps):
            assert step.submission is not None
            del self.unadopted[step]
            self._by_key[step.question.key].remove(step)
            if not step.submission.done:
                self._batch.cancel(step.submission.position)


def key_of(position: int) -> str:
    """What the journal knows the script's call at this position by."""
    return f"call{position}"


def position_in(key: object) -> int | None:
    found = re.fullmatch(r"call(\d+)", str(key))
    return int(found[1]) if found else None


def details_of(result: Result) -> dict[str, Any]:
    """All of a result but its value, in JSON form."""
    kept = ("id", "name", "position", "attempts", "timestamp", "untrusted", "note")
    return {name: getattr(result, name) for name in kept} | {
        "error": result.error and asdict(result.error),
        "media": [[b64encode(one.data).decode(), one.media_type, one.name] for one in result.media],
    }


def reply_of(result: Result) -> Reply:
    if result.error is None:
        return Reply(VALUE, result.json)
    # A tool with `failed=` has a value even so, such as the output of a command.
    value = None if result.json == "null" else shorten(result.json, _LONGEST_FAILED_VALUE)
    message = " ".join(filter(None, (result.error.message, result.error.suggestion, value)))
    return Reply(FAILED, message)


def _diverged(step: Step) -> Stopped:
    message = "Run again, the script made another call than before, so it was stopped."
    return Stopped("script_error", message, line=step.line)
