"""One batch's dealings with the journal: intents, results, decisions and audit records.

To resume a batch, or to repeat one by its key, is to run it again from the start with the stored
results in hand. Skips are worked out anew, so the scheduler needs no stored state.

Rules:

1. Whatever is not yet saved goes with the next save. So a write's intent is never stored without
   the values that its arguments came from.
2. A call that was cut short, or turned away for now, is left open for the next run to finish.
3. An intent without a result means that the write may have run.
"""

import json
import logging
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from .._base.calls import Call, Decision, Decisions, Result
from .._base.context import UNRECOGNISABLE, identity_of
from .._base.errors import ToolError, as_tool_error, outcome_unknown, shorten
from .._base.json import jsonable
from .._base.log import logger
from .._planning.job import Job
from .audit import INTENT, REQUEST, audit, event_of
from .format import (
    VERSION,
    arguments_digest,
    digest,
    fingerprint,
    read_batch,
    read_result,
    stored_calls,
    write_result,
)

if TYPE_CHECKING:
    from .._execution.run import Run

_INTERRUPTED = outcome_unknown("It was started before, and its end was never recorded.")
_EXPIRED = Decision(False, None, "The request for approval expired.")
CHANGED = Decision(False, None, "Its arguments or its rules changed while the batch was paused.")


def check_id(batch_id: object) -> None:
    """An id comes back from a form or a URL. No store is asked for one that was never given out."""
    if not isinstance(batch_id, str):
        raise TypeError(f"resume takes the `id` of the results, not {type(batch_id).__name__}")
    if not re.fullmatch("[0-9a-f]{32}", batch_id):
        raise LookupError(f"{shorten(batch_id)!r} is not the `id` of any results")


def keyed_id(key: str, caller: Any) -> str:
    """A key means nothing across callers, so that one cannot read another's results by it."""
    if not isinstance(key, str) or not key:
        raise ValueError("key= must be a string that is not empty")
    identity = identity_of(caller)
    if not isinstance(caller, str) and UNRECOGNISABLE in (identity or ""):
        raise TypeError("with key=, the caller needs an `id`, or no repeat would be recognised")
    return digest([identity, key])[:32]


class Ledger:
    """Attributes:
    locked: This run holds the journal's lock on the batch, and records as it goes.
    """

    locked = False
    attachment: str | None = None
    _left_open = False

    def __init__(self, run: "Run") -> None:
        self._run = run
        self._journal = run.host.journal
        self._stored: dict[str, str] = {}
        self._entries: dict[str, str] = {}
        self._records: list[str] = []
        self._postponed: list[tuple[Job, str]] = []
        self._prompt = jsonable(run.options["prompt"]) if "prompt" in run.options else None

    async def lock(self) -> None:
        run = self._run
        check_id(run.id)
        above = run.parent
        while above is not None:
            outer = above._run
            if outer.id == run.id and outer.host.journal is self._journal and not above._over:
                raise ValueError(
                    "a batch inside a tool needs a key of its own, such as "
                    "Context.idempotency_key; with its parent's, each would wait for the other"
                )
            above = above.parent
        await self._journal.lock(run.id)
        self.locked = True

    async def unlock(self) -> None:
        if self.locked:
            self.locked = False
            try:
                await self._journal.unlock(self._run.id)
            except Exception as error:  # it then lapses as a dead holder's does
                self._complain(error)

    async def open(self, calls: Sequence[Call]) -> None:
        """Begin a keyed batch, or take up what was stored under its key."""
        self._stored = await self._journal.load(self._run.id)
        if "batch" not in self._stored:
            self._stored = {"batch": self._describe(calls)}
            await self._journal.save(self._run.id, self._stored)
        elif read_batch(self._stored["batch"])["fingerprint"] != fingerprint(stored_calls(calls)):
            raise ValueError("this key was already used for a batch with different calls")

    async def reopen(self, decisions: Decisions) -> tuple[list[Call], dict[str, Any]]:
        """Store the decisions on a paused batch. Returns its calls and its options."""
        run = self._run
        self._stored = stored = await self._journal.load(run.id)
        if "pause" not in stored:
            raise LookupError(f"the journal has no paused batch '{run.id}'; it may have expired")
        if read_batch(stored["batch"])["caller"] != identity_of(run.caller):
            raise PermissionError(
                f"batch '{run.id}' belongs to another caller, going by their `id`"
            )
        pause = json.loads(stored["pause"])
        self._prompt, self.attachment = pause["prompt"], pause["attachment"]
        asked: dict[str, list[str]] = {}
        for name in stored:
            kind, _, place = name.partition(":")
            if kind == "request":
                for answered_by in {place, place.partition(".")[0]}:
                    asked.setdefault(answered_by, []).append(place)
        given: dict[str, Decision] = {}
        # An answer for one item comes last, to override one for the whole call.
        for where, one in sorted(decisions.items(), key=lambda pair: type(pair[0]) is tuple):
            if type(one.approved if isinstance(one, Decision) else one) is not bool:
                raise TypeError(f"the decision on call {where} must be True, False or a Decision")
            decision = one if isinstance(one, Decision) else Decision(one)
            place = ".".join(map(str, where)) if type(where) is tuple else str(where)
            if place not in asked:
                raise ValueError(f"call {where} of this batch did not ask for approval")
            given |= dict.fromkeys(asked[place], decision)
        made = {}
        for place, decision in given.items():
            # The first answer stands, so that a repeated `resume` changes nothing. Only an approval
            # can be taken back, and only while its call has not begun.
            if earlier := stored.get(f"decision:{place}"):
                begun = stored.get(f"intent:{place}")
                if decision.approved or begun or not json.loads(earlier)["approved"]:
                    continue
            elif time.time() > json.loads(stored[f"request:{place}"])["expires"]:
                decision = _EXPIRED
            made[f"decision:{place}"] = json.dumps(asdict(decision), default=str)
        if made:
            await self._journal.save(run.id, made)
        stored |= made
        return [Call(*call) for call in pause["calls"]], pause["options"]

    def _describe(self, calls: Sequence[Call]) -> str:
        caller, meaning = identity_of(self._run.caller), fingerprint(stored_calls(calls))
        return json.dumps({"version": VERSION, "caller": caller, "fingerprint": meaning})

    def _describe_pause(self, calls: Sequence[Call]) -> str:
        options = self._run.options
        only, attachment = options.get("only"), options.get("attachment")
        pause = {
            "calls": stored_calls(calls),
            "prompt": self._run.secrets.scrub(self._prompt),
            "attachment": attachment() if attachment else None,
            "options": {
                "only": only if only is None or isinstance(only, str) else sorted(only),
                "untrusted": bool(options.get("untrusted")),
            },
        }
        return json.dumps(pause)

    def replay(self, job: Job) -> bool:
        """Gives the job its stored result, if it has one that stands."""
        place, tool = job.place, getattr(job, "tool", None)
        if text := self._stored.get(f"result:{place}"):
            result, alone = read_result(job, text)
            if not _skipped(result):
                job.result, job.alone, job.recorded = result, alone, True
                return True
        if self._stored.get(f"intent:{place}") and not (tool and tool.idempotent):
            # Its tool may have been removed or changed since.
            job.result = self._run.result_of(job, _INTERRUPTED)
            job.writes, job.attempts, job.result.attempts = True, 1, 1
            job.decision = self._answer(place)
            return True
        # What a person was asked is theirs to decide, even if the rules would not ask any more.
        if f"request:{place}" in self._stored:
            job.needs_approval = job.alone = True
        return False

    def decision(self, job: Job) -> Decision | None:
        """The stored answer. A call whose arguments are no longer those shown is denied."""
        text = self._stored.get(f"request:{job.place}")
        if text is None:
            return None
        request, answer = json.loads(text), self._answer(job.place)
        job.reason = job.reason or request["reason"]
        # Asking again would not do: a late or repeated answer to the old request would approve it.
        if (answer is None or answer.approved) and request["arguments"] != arguments_digest(job):
            return CHANGED
        return _EXPIRED if answer is None and time.time() > request["expires"] else answer

    def _answer(self, place: str) -> Decision | None:
        text = self._stored.get(f"decision:{place}")
        return Decision(**json.loads(text)) if text else None

    def request(self, job: Job) -> float:
        """Note that the job waits for approval. Returns when the request expires."""
        run, name = self._run, f"request:{job.place}"
        request = json.loads(self._stored.get(name, "{}"))
        if not request:
            expires, reason = time.time() + run.host.approval_ttl, run.secrets.scrub(job.reason)
            request = {"arguments": arguments_digest(job), "expires": expires, "reason": reason}
            self._entries[name] = json.dumps(request)
            self._audit(job, REQUEST)
        return float(request["expires"])

    async def intend(self, job: Job) -> None:
        """Record that a write is about to start. If this raises, it must not."""
        job.intended = True
        if self.locked or self._journal.durable:
            if self.locked:
                self._entries[f"intent:{job.place}"] = "1"
            self._audit(job, INTENT)
            if not await self._save():
                message = "Not run: the journal could not record it first."
                raise ToolError(
                    message, code="unavailable", retryable=True, suggestion="Try again later."
                )

    async def record(self, job: Job) -> None:
        """Record the result of a job that ran, before anything that depends on it starts."""
        self._conclude(job)
        # If this fails, the model still needs the result, and the next save tries again.
        await self._save()

    def settled(self, job: Job) -> None:
        """Note a result that `record` did not see. It goes with the next save."""
        assert job.result is not None
        if job.provisional or job.items is not None:
            return
        if not (_skipped(job.result) and self._stored.get(f"result:{job.place}")):
            self._conclude(job)

    def _conclude(self, job: Job) -> None:
        job.recorded = True
        if self.locked:
            assert job.result is not None
            error, intent = job.result.error, f"intent:{job.place}"
            if error is None or not (self._run.aborted or (error.retryable and not job.attempts)):
                self._entries[f"result:{job.place}"] = write_result(job)
            else:
                self._left_open = True
                if job.intended and not job.attempts and not self._stored.get(intent):
                    self._entries[intent] = ""
        if event := event_of(job):
            self._audit(job, event)

    def _audit(self, job: Job, event: str) -> None:
        run = self._run
        if run.host._has_secrets and not run._closed:
            self._postponed.append((job, event))  # a call still to come may show it a secret
        else:
            self._records.append(audit(run, job, event, self._prompt))

    async def _save(self, paused_until: float | None = None) -> bool:
        entries, records = self._entries, self._records
        self._entries, self._records = {}, []
        try:
            await self._journal.save(self._run.id, entries, records, paused_until)
        except Exception as error:
            self._complain(error)
            self._entries, self._records = entries | self._entries, records + self._records
            return False
        return True

    @property
    def unsaved(self) -> bool:
        return self.locked or bool(self._entries or self._records or self._postponed)

    async def close(self, jobs: Sequence[Job], paused_until: float | None) -> bool:
        """Save what is left, and give up the lock. Returns False if the save failed."""
        run, saved = self._run, False
        try:
            self._records += [audit(run, *one, self._prompt) for one in self._postponed]
            if paused_until:
                self._pause(jobs)
            elif "pause" in self._stored and not (run.aborted or self._left_open):
                paused_until = 0.0  # else it is kept for the decided calls that have yet to run
            due = self._entries or self._records or paused_until is not None
            saved = not due or await self._save(paused_until)
        except Exception as error:  # from the host's `attachment`
            self._complain(error)
        finally:
            await self.unlock()
        if self._entries and self._records:
            self._entries = {}  # the journal may have refused only these
            await self._save()
        return saved

    def _pause(self, jobs: Sequence[Job]) -> None:
        calls = [job.call for job in jobs]
        if "pause" not in self._stored:
            self._entries["pause"] = self._describe_pause(calls)
        if not self.locked:
            self._entries["batch"] = self._describe(calls)
            for job in jobs:
                for one in job.items if job.items is not None else [job]:
                    assert isinstance(one, Job)
                    if not one.provisional:
                        self._entries[f"result:{one.place}"] = write_result(one)

    def _complain(self, error: Exception) -> None:
        run = self._run
        cause, trace = run.clean(as_tool_error(error).message), run.trace
        with suppress(Exception):  # a full disk fails the log too, and the batch must still end
            if log := logger("toolweave", logging.ERROR):
                log.error("journal_failed", batch=run.id, error=cause, trace_id=trace and trace.id)


def _skipped(result: Result) -> bool:
    """A stored skip binds nothing. It only shows that the skip has been audited."""
    return result.error is not None and result.error.code == "skipped" and not result.attempts
