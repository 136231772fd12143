"""Writes one run of a batch to the journal: intents, results, requests and audit records.

Rules:

1. Whatever is not yet saved goes with the next save. So a write's intent is never stored without
   the values that its arguments came from.
2. A call that was cut short, or turned away for now, is left open for the next run to finish.
3. An intent without a result means that the write may have run.
"""

import json
import time
from collections.abc import Mapping, Sequence
from typing import Any

from .._base.caller import identity_of
from .._base.calls import Call, Error, Result
from .._base.options import RunOptions
from .._base.requests import Decision
from .._planning.records import BatchInfo, CallRecord
from .audit import INTENT, REQUEST, Auditor, event_of
from .erasing import ERASURE, erase_finished, erasure_entry, holds_secrets
from .format import VERSION, as_submitted, fingerprint, stored_calls, write_decision, write_result
from .memory import record_taker
from .pausing import Ending, pause_of, request_entry, vanished_requests
from .protocol import Journal
from .stored import StoredBatch, is_skip
from .upkeep import UPKEEP

_REUSED = "this key was already used for a batch with different calls"
_NOTHING = StoredBatch({})


class JournalWriter:
    """One run's dealings with the journal.

    Attributes:
        locked: This run holds the journal's lock on the batch, and stores results as it goes.
            Otherwise only audit records are saved, unless the batch pauses.
        stored: What earlier runs left.
        saves: What is noted reaches the journal only with `save`. If not, the journal is in memory
            and takes each audit record as it is made, and there are no intents or results to store.
    """

    locked = False
    stored = _NOTHING
    _left_open = False
    _erase_at: float | None = None
    _postponed: list[tuple[CallRecord, str, Result | None]] | None = None
    _at_finish: Mapping[str, str] | None = None

    def __init__(self, journal: Journal, batch: BatchInfo, options: RunOptions) -> None:
        self._journal = journal
        self._batch = batch
        self._options = options
        self._auditor = Auditor(batch, options.get("prompt"))
        self._entries: dict[str, str] = {}
        self._records: list[str] = []
        self._intended: set[CallRecord] = set()
        self._recorded: set[CallRecord] = set()
        self._remembered: dict[str, str] = {}
        self._take_record = record_taker(journal)
        self.saves = self._take_record is None
        if self.saves and batch.has_secrets:
            UPKEEP.search(journal)

    async def lock(self) -> None:
        """Wait to be the batch's only run, and load what earlier ones stored."""
        await self._journal.lock(self._batch.id)
        self.locked = self.saves = True
        self._take_record = None  # a record is stored together with its intent or result
        UPKEEP.lock_taken(self.unlock)
        self.stored = StoredBatch(await self._journal.load(self._batch.id))
        if self._auditor.prompt is None:
            self._auditor.prompt = self.stored.pause.get("prompt")

    async def unlock(self) -> None:
        """Let the next run have the batch."""
        if self.locked:
            self.locked = False
            UPKEEP.lock_freed(self.unlock)
            try:
                await self._journal.unlock(self._batch.id)
            except Exception as error:  # the lock then lapses as a dead holder's does
                self._batch.complain("journal_failed", error)

    async def begin(self, calls: Sequence[Call] | None) -> None:
        """Store a new keyed batch, or check that a repeat has the same calls (None if open)."""
        meaning = None if calls is None else fingerprint(stored_calls(calls))
        if "batch" not in self.stored.entries:
            await self._store({"batch": self._describe(meaning)})
        elif self.stored.batch["fingerprint"] != meaning:
            raise ValueError(_REUSED)

    def check_call(self, call: Call, place: str) -> None:
        """Note a call of an open batch, or check that an earlier run had the same one there."""
        meaning = json.dumps(fingerprint(stored_calls([call])))
        earlier = self.stored.entries.get(f"call:{place}")
        if earlier is None:
            self._entries[f"call:{place}"] = meaning
        elif earlier != meaning:
            raise ValueError(f"{_REUSED}: call {place} differs")

    async def store_decisions(self, decisions: Mapping[str, Decision]) -> None:
        """Store answers by place, before any call acts on them."""
        if decisions:
            await self._store({f"decision:{p}": write_decision(d) for p, d in decisions.items()})

    def remember(self, name: str, text: str) -> None:
        """Keep a driver's own entry. It is stored if the batch has a key, or pauses."""
        self._remembered[f"driver:{name}"] = text
        if self.locked:
            self._entries[f"driver:{name}"] = text

    def recall(self, name: str) -> str | None:
        """What `remember` was given, in this run or an earlier one."""
        return self._remembered.get(f"driver:{name}", self.stored.entries.get(f"driver:{name}"))

    def remember_at_finish(self, texts: Mapping[str, str]) -> None:
        """Replace a driver's entries, if this run leaves a paused batch with nothing more to do."""
        self._at_finish = texts

    def postpone_audit(self) -> None:
        """Hold the audit records back to the end. A call still to come may show them a secret."""
        self._postponed = []

    def note_request(self, call: CallRecord) -> float:
        """Note that the call waits for approval. Returns when its request expires."""
        if (request := self.stored.request(call.place)) is not None:
            return float(request["expires"])
        expires = time.time() + self._batch.config.approval_ttl
        self._entries[f"request:{call.place}"] = request_entry(self._batch, call, expires)
        self.audit_request(call)
        return expires

    def audit_request(self, call: CallRecord) -> None:
        """Note only the audit record of a request, for a call whose pause is stored elsewhere."""
        self._audit(call, REQUEST, None)

    def note_nested(self, call: CallRecord, result: Result, batch_ids: Sequence[str]) -> None:
        """Note the result of a call that ran, and which of its batches are still paused."""
        self._entries |= write_result(call, result)
        self._entries[f"nested:{call.place}"] = json.dumps(
            {
                "batches": batch_ids,
                "tool": call.job.name,
                "place": [call.job.position, call.job.item],
            }
        )

    def note_intent(self, call: CallRecord) -> bool:
        """Note that a write is about to start. If this is true, it must not until `save` is."""
        if call in self._intended or not (self.locked or self._journal.durable):
            return False
        self._intended.add(call)
        if self.locked and call.place:
            self._entries[f"intent:{call.place}"] = "1"
        self._audit(call, INTENT, None)
        return True

    def note_result(self, call: CallRecord, result: Result, cut_short: bool) -> None:
        """Note a call's answer, once. It goes with the next save.

        Args:
            call: Not one whose answer came from the journal.
            result: Its answer.
            cut_short: The batch was cancelled, or ran out of time.
        """
        if call in self._recorded:
            return
        self._recorded.add(call)
        if self.locked and call.place:
            error, place = result.error, call.place
            unrun = is_skip(result) or (error is not None and error.code == "cancelled")
            if unrun and self.stored.entries.get(f"result:{place}"):
                self._left_open |= cut_short
                return
            if error is None or not (cut_short or _for_now(call, error)):
                self._entries |= write_result(call, result)
            else:
                # A write that may have run is never made again.
                self._left_open |= call.job.idempotent or not call.attempts
                if call in self._intended and not call.attempts and not self.stored.begun(place):
                    self._entries[f"intent:{place}"] = ""
        if event := event_of(call, result):
            self._audit(call, event, result)

    def forget_result(self, call: CallRecord) -> None:
        """The call is to run again. That is stored no later than the next write's intent."""
        name = f"result:{call.place}"
        self._entries[name] = self.stored.entries[name] = ""

    def _audit(self, call: CallRecord, event: str, result: Result | None) -> None:
        if self._postponed is not None:
            self._postponed.append((call, event, result))
        elif self._take_record is not None:
            self._take_record(self._auditor.record(call, event, result))
        else:
            self._records.append(self._auditor.record(call, event, result))

    def release_audit(self) -> None:
        """Make the records that were postponed, now that all the batch's calls are known."""
        postponed, self._postponed = self._postponed, None
        for one in postponed or ():
            self._audit(*one)

    async def save(self, paused_until: float | None = None) -> bool:
        """Store all that has been noted. If that fails, it is kept for the next save."""
        entries: dict[str, str] = {}
        if self.locked or paused_until:  # else nothing could ever take them up
            entries, self._entries = self._entries, {}
        records, self._records = self._records, []
        try:
            await self._journal.save(self._batch.id, entries, records, paused_until)
        except Exception as error:
            self._batch.complain("journal_failed", error)
            self._entries, self._records = entries | self._entries, records + self._records
            return False
        except BaseException:
            # The save goes on without its waiter. To repeat it would double its records.
            self._entries = entries | self._entries
            raise
        return True

    @property
    def unsaved(self) -> bool:
        """Whether the run must `close` before it ends."""
        return self.locked or bool(self._entries or self._records or self._postponed)

    async def close(self, ending: Ending) -> bool:
        """Save what is left. Returns False if that failed."""
        self.release_audit()
        paused_until = ending.paused_until
        try:
            if paused_until:
                self._pause(ending, paused_until)
            elif self.stored.pause and self._has_all_calls(ending):
                paused_until = self._go_on_or_finish(ending)
        except Exception as error:  # from the application's `attachment`
            self._batch.complain("journal_failed", error)
            return False
        due = self._entries or self._records or paused_until is not None
        try:
            saved = not due or await self.save(paused_until)
        finally:  # a save goes on without its waiter
            if self._erase_at is not None:
                UPKEEP.erase_at(self._erase_at, self._journal, self._batch.id)
        if saved and paused_until == 0:
            UPKEEP.erased(self._journal, self._batch.id)
        return saved

    async def save_records(self) -> None:
        """After `close` has failed and the lock is gone: the journal may still take the audit."""
        if self._entries and self._records:
            await self.save()

    def _has_all_calls(self, ending: Ending) -> bool:
        return ending.has_own_calls and len(ending.calls) >= len(self.stored.pause["calls"])

    def _go_on_or_finish(self, ending: Ending) -> float | None:
        """A batch that paused earlier has no request left. Returns its `paused_until`."""
        stored = self.stored
        if self._left_open or (ending.cut_short and ending.driver):
            if stored.erasure:
                self._plan_erasure(stored.pause, ending, stored.erasure["after"])
            return None
        if self._batch.has_secrets and not stored.pause.get("erased"):
            self._entries |= erase_finished(self._batch, stored, ending.calls)
        if self._at_finish is not None:
            self._entries |= {f"driver:{name}": text for name, text in self._at_finish.items()}
            if not stored.pause.get("keyed", True):  # a short secret could be guessed from these
                names = (*stored.entries, *self._entries)
                self._entries |= {name: "" for name in names if name.startswith("call:")}
        return 0.0

    def _plan_erasure(self, pause: dict[str, Any], ending: Ending, expires: float) -> None:
        if self.stored.erasure or holds_secrets(self._batch, pause, ending.calls):
            self._entries[ERASURE] = erasure_entry(self._batch, pause, ending.calls, expires)
            self._erase_at = expires

    def _pause(self, ending: Ending, expires: float) -> None:
        pause, calls, driver = self.stored.pause, ending.calls, ending.driver
        # A resumed run has no `attachment` of its own. A repeat of an open batch may have grown.
        if not pause or (driver is None and len(calls) > len(pause["calls"])):
            prompt = self._batch.secrets.scrub(self._auditor.prompt)
            pause = pause_of(ending, self._options, prompt)
            if self._batch.has_secrets:
                # Some may be known only to the batch around it, without which it can be resumed.
                held = [[call.job.given, call.result and call.result.json] for call in calls]
                held.append([pause["attachment"], *self._remembered.values()])
                pause["secrets"] = self._batch.secrets.found_in(held)
            self._entries["pause"] = json.dumps(pause)
        if self._batch.has_secrets and len(calls) >= len(pause["calls"]):
            self._plan_erasure(pause, ending, expires)
        if self.locked:
            self._entries |= vanished_requests(self.stored, calls)
            return
        # It has no key, so no repeat will ever be compared with it.
        self._entries |= {"batch": self._describe(None), **self._remembered}
        for whole in calls:
            if driver and whole.place:
                self.check_call(as_submitted(whole.job), whole.place)
            for call in [whole] if whole.items is None else whole.items:
                if call.place and call.result is not None and not call.step.provisional:
                    self._entries |= write_result(call, call.result)

    def _describe(self, meaning: str | None) -> str:
        caller = identity_of(self._batch.caller)
        return json.dumps({"version": VERSION, "caller": caller, "fingerprint": meaning})

    async def _store(self, entries: dict[str, str]) -> None:
        await self._journal.save(self._batch.id, entries)
        self.stored.entries |= entries


def _for_now(call: CallRecord, error: Error) -> bool:
    """Whether the next run may safely try the call again, and may fare better."""
    if error.code == "outcome_unknown" and call.job.tool is not None:
        return call.job.tool.idempotent
    return error.retryable and not call.attempts
