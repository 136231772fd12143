"""One batch's dealings with the journal: intents, results, decisions and audit records.

To resume a batch, or to repeat one by its key, is to run it again from the start with the stored
results in hand. Skips are worked out anew, so the scheduler needs no stored state.
"""

import json
import logging
import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from pydantic_core import to_json

from ._calls import Call, Decision, Decisions, Error
from ._context import identity_of
from ._entries import (
    VERSION,
    arguments_digest,
    digest,
    fingerprint,
    read_batch,
    read_result,
    stored_calls,
    write_result,
)
from ._errors import MASK, Refusal, as_tool_error, mask
from ._job import Job
from ._json import jsonable
from ._log import logger
from ._planner import holds_secret

if TYPE_CHECKING:
    from ._executor import Run

_INTERRUPTED = Error(
    "outcome_unknown",
    "It was started before, and its end was never recorded. It may or may not have taken effect.",
    False,
    "Check whether it took effect before calling it again.",
)


def keyed_id(key: str, caller: Any) -> str:
    """A key means nothing across callers, so that one cannot read another's results by it."""
    if not isinstance(key, str) or not key:
        raise ValueError("key= must be a string that is not empty")
    return digest([identity_of(caller), key])[:32]


class Ledger:
    """Attributes:
    locked: This run holds the journal's lock on the batch, and records as it goes.
    """

    def __init__(self, run: "Run") -> None:
        self._run = run
        self._journal = run.host.journal
        self._stored: dict[str, str] = {}
        self._entries: dict[str, str] = {}
        self._records: list[str] = []
        self._prompt = jsonable(run.options["prompt"]) if "prompt" in run.options else None
        self.locked = False
        self.attachment: str | None = None

    async def lock(self) -> None:
        await self._journal.lock(self._run.id)
        self.locked = True

    async def unlock(self) -> None:
        if self.locked:
            self.locked = False
            await self._journal.unlock(self._run.id)

    async def open(self, calls: Sequence[Call]) -> None:
        """Begin a keyed batch, or take up what was stored under its key."""
        self._stored = await self._journal.load(self._run.id)
        if "batch" not in self._stored:
            self._stored = {"batch": self._describe(calls)}
            await self._journal.save(self._run.id, self._stored)
        elif fingerprint(read_batch(self._stored["batch"])["calls"]) != fingerprint(
            stored_calls(calls)
        ):
            raise ValueError("this key was already used for a batch with different calls")

    async def reopen(self, decisions: Decisions) -> tuple[list[Call], dict[str, Any]]:
        """Store the decisions on a paused batch. Returns its calls and its options."""
        run = self._run
        self._stored = await self._journal.load(run.id)
        if "batch" not in self._stored:
            raise LookupError(f"the journal has no paused batch '{run.id}'; it may have expired")
        batch = read_batch(self._stored["batch"])
        if batch["caller"] != identity_of(run.caller):
            raise PermissionError(f"batch '{run.id}' belongs to another caller")
        self._prompt, self.attachment = batch["prompt"], self._stored.get("attachment")
        made = {}
        # An answer for one item comes last, to override one for the whole call.
        for where, given in sorted(decisions.items(), key=lambda pair: type(pair[0]) is tuple):
            if not isinstance(given, bool | Decision):
                raise TypeError(f"the decision on call {where} must be True, False or a Decision")
            decision = given if isinstance(given, Decision) else Decision(given)
            for place in self._places(where):
                request = json.loads(self._stored[f"request:{place}"])
                if time.time() > request["expires"]:
                    decision = Decision(False, None, "The request for approval expired.")
                # The first answer stands: a repeated `resume` must not change what happened.
                if not self._stored.get(f"decision:{place}"):
                    made[f"decision:{place}"] = json.dumps(asdict(decision))
        await self._journal.save(run.id, made)
        self._stored |= made
        return [Call(*call) for call in batch["calls"]], batch["options"]

    def _places(self, where: Any) -> list[str]:
        place = ".".join(map(str, where)) if type(where) is tuple else str(where)
        if f"request:{place}" in self._stored:
            return [place]
        items = [name for name in self._stored if name.startswith(f"request:{place}.")]
        if not items:
            raise ValueError(f"call {where} of this batch did not ask for approval")
        return [name.removeprefix("request:") for name in items]

    def _describe(self, calls: Sequence[Call]) -> str:
        run = self._run
        only = run.options.get("only")
        batch = {
            "version": VERSION,
            "caller": identity_of(run.caller),
            "calls": stored_calls(calls),
            "prompt": self._prompt,
            "options": {
                "only": only if only is None or isinstance(only, str) else sorted(only),
                "untrusted": run.options.get("untrusted", False),
            },
        }
        return json.dumps(batch)

    def replay(self, job: Job) -> bool:
        """Gives the job its stored result, if it has one that stands."""
        if text := self._stored.get(f"result:{job.place}"):
            result, alone = read_result(job, text)
            if result.error is None or result.error.code != "skipped" or result.attempts:
                job.result, job.alone, job.recorded = result, alone, True
        elif self._stored.get(f"intent:{job.place}") and not (
            hasattr(job, "tool") and job.tool.idempotent
        ):
            job.attempts = 1
            job.result = self._run.result_of(job, _INTERRUPTED)
        return job.result is not None

    def decision(self, job: Job) -> Decision | None:
        """The stored answer, if it was given for exactly the arguments that the job now has."""
        text = self._stored.get(f"request:{job.place}")
        if text is None:
            return None
        request = json.loads(text)
        if request["arguments"] != arguments_digest(job):
            return None
        if text := self._stored.get(f"decision:{job.place}"):
            return Decision(**json.loads(text))
        if time.time() > request["expires"]:
            return Decision(False, None, "The request for approval expired.")
        return None

    def request(self, job: Job) -> float:
        """Note that the job waits for approval. Returns when the request expires."""
        arguments = arguments_digest(job)
        request = json.loads(self._stored.get(f"request:{job.place}", "{}"))
        if request.get("arguments") != arguments:
            request = {"arguments": arguments, "expires": time.time() + self._run.host.approval_ttl}
            self._entries[f"request:{job.place}"] = json.dumps(request)
            self._entries[f"decision:{job.place}"] = ""
        return float(request["expires"])

    async def intend(self, job: Job) -> None:
        """Record that a write is about to start. If this raises, it must not."""
        if self.locked or self._journal.durable:
            entries = {f"intent:{job.place}": "1"} if self.locked else {}
            try:
                await self._journal.save(self._run.id, entries, [self._audit(job, "intent")])
            except Exception as error:
                self._complain(error)
                message = "Not run: the journal could not record it first."
                raise Refusal("tool_error", message, "Try again later.") from error
        job.intended = True

    async def record(self, job: Job) -> None:
        """Record the result of a job that ran, before anything that depends on it starts."""
        entries, records = self._conclusion(job)
        try:
            await self._journal.save(self._run.id, entries if self.locked else {}, records)
        except Exception as error:
            # The call is over and the model needs its result. `close` tries once more.
            self._complain(error)
            self._entries |= entries if self.locked else {}
            self._records += records

    def settled(self, job: Job) -> None:
        """Note a result that `record` did not see. It is saved when the batch ends."""
        if job.provisional or job.items is not None:
            if job.error and job.error.code == "needs_approval" and job.items is None:
                self._records.append(self._audit(job, "request"))
        elif not self._stored.get(f"result:{job.place}"):
            entries, records = self._conclusion(job)
            self._entries |= entries if self.locked else {}
            self._records += records

    def _conclusion(self, job: Job) -> tuple[dict[str, str], list[str]]:
        assert job.result is not None
        job.recorded = True
        entries, records = {}, []
        if not self.locked:
            pass
        elif job.result.ok or not self._run.aborted:
            entries[f"result:{job.place}"] = write_result(job)
        elif job.intended and not job.attempts and f"intent:{job.place}" not in self._stored:
            # What the host cut short is left open, so that the same key can finish it.
            entries[f"intent:{job.place}"] = ""
        if job.writes and job.attempts:
            records.append(self._audit(job, "write"))
        elif not job.attempts and not job.result.ok:
            records.append(self._audit(job, "refusal"))
        return entries, records

    @property
    def unsaved(self) -> bool:
        return self.locked or bool(self._entries or self._records)

    async def close(self, jobs: Sequence[Job], paused_until: float | None) -> bool:
        """Save what is left. Returns False if that failed."""
        run, entries = self._run, self._entries
        try:
            if paused_until:
                for job in jobs:
                    for one in job.items if job.items is not None else [job]:
                        assert isinstance(one, Job)
                        if not one.provisional and f"result:{one.place}" not in self._stored:
                            entries[f"result:{one.place}"] = write_result(one)
                if "batch" not in self._stored:
                    entries["batch"] = self._describe([job.call for job in jobs])
                if attachment := run.options.get("attachment"):
                    entries["attachment"] = attachment()
            # Decided calls that were cut short still have to run, so the batch is kept for them.
            finished = 0 if self.locked and not run.aborted else None
            await self._journal.save(run.id, entries, self._records, paused_until or finished)
        except Exception as error:
            self._complain(error)
            return False
        finally:
            self._entries, self._records = {}, []
            try:
                await self.unlock()
            except Exception as error:
                self._complain(error)
        return True

    def _audit(self, job: Job, event: str) -> str:
        run, result, secrets = self._run, job.result, self._run.secrets
        error = result and result.error
        record = {
            "time": time.time(),
            "batch": run.id,
            "position": job.position,
            "item": job.item,
            "call_id": job.call.id,
            "caller": identity_of(run.caller),
            "prompt": secrets.scrub(self._prompt),
            "tool": job.name,
            "written": secrets.written(job, run.host._has_secrets),
            "resolved": secrets.resolved(job),
            "ok": result and result.ok,
            "result": secrets.value(job) if result and result.ok else None,
            "error": error and error.code,
            "message": error and (MASK if holds_secret(job) and job.attempts else error.message),
            "attempts": job.attempts,
            "approved": None if job.decision is None else job.decision.approved,
            "decided_by": None if job.decision is None else job.decision.by,
            "untrusted": job.taint,
            "trace_id": run.trace and run.trace.id,
        }
        if log := logger("toolweave.audit", logging.INFO):
            log.info(event, **record)
        record["event"] = event
        try:
            return to_json(record).decode()
        except ValueError:  # a lone surrogate in an id or a name
            return json.dumps(record, default=str)

    def _complain(self, error: Exception) -> None:
        if log := logger("toolweave", logging.ERROR):
            cause = mask(self._run.secrets.scrub(as_tool_error(error).message))
            trace = self._run.trace
            log.error(
                "journal_failed", batch=self._run.id, error=cause, trace_id=trace and trace.id
            )
