"""Turns a workflow's entries into the events and results that a host knows."""

import json
import time
from base64 import b64decode
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from toolweave import Call, Error, Event, Media, Request, Result
from toolweave._base.errors import outcome_unknown
from toolweave._execution.run import CANCELLED
from toolweave._planning.redaction import guarded
from toolweave._tools.tool import AnyTool

from ._messages import Entry, Outcome


class Answers:
    """Attributes:
    seen: The names of the entries that have been read.
    provisional: The positions whose answers stand only until the batch is resumed.
    """

    def __init__(self, calls: Sequence[Call], caller: Any, emit: Callable[[Event], None]) -> None:
        self.seen: set[str] = set()
        self.provisional: set[int] = set()
        self._calls = calls
        self._caller = caller
        self._emit = emit
        self._results: dict[int, Result] = {}
        self._items: defaultdict[int, dict[int, Result]] = defaultdict(dict)
        self._pending: dict[str, Request] = {}

    def take(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            call = self._calls[entry.position - 1]
            result = self._result(call, entry, entry.outcome) if entry.outcome else None
            if entry.name in self.seen:
                continue
            self.seen.add(entry.name)
            kind: Any = "started" if result is None else "finished"
            self._emit(Event(kind, entry.position, call.id, call.name, entry.item, result))

    def fill(self, cause: str | None, reason: Error | None, tools: Mapping[str, AnyTool]) -> None:
        """Answer what the workflow has not. With no `cause`, it never heard of the calls."""
        for position, call in enumerate(self._calls, 1):
            if position not in self._results:
                error = reason or CANCELLED
                if cause is not None and not (call.name in tools and tools[call.name].read_only):
                    error = outcome_unknown(cause)
                self.take([Entry(position, None, 0.0, Outcome(error, timestamp=time.time()))])

    def results(self) -> list[Result]:
        return [self._results[position] for position in range(1, len(self._calls) + 1)]

    def pending(self) -> tuple[Request, ...]:
        return tuple(sorted(self._pending.values(), key=lambda one: (one.position, one.item or 0)))

    def _result(self, call: Call, entry: Entry, outcome: Outcome) -> Result:
        result = Result(
            call.id,
            call.name,
            entry.position,
            json.loads(outcome.json),
            outcome.json,
            outcome.error,
            outcome.attempts,
            max(0.0, entry.at - outcome.seconds),
            entry.at,
            outcome.timestamp,
            tuple(outcome.untrusted),
            tuple(Media(b64decode(data), kind, name) for data, kind, name in outcome.media),
            None,
            outcome.waited,
        )
        if entry.items is not None:
            items = self._items[entry.position]
            _gather(result, tuple(items[index] for index in range(entry.items)))
        if entry.item is None:
            self._results[entry.position] = result
        else:
            self._items[entry.position][entry.item] = result
        if entry.provisional:
            self.provisional.add(entry.position)
        if (pending := entry.pending) is not None:
            self._pending[entry.name] = Request(
                entry.position,
                call.id,
                call.name,
                guarded(json.loads(pending.shown), pending.hidden),
                pending.reason,
                entry.item,
                self._caller,
                pending.read_only,
                tuple(pending.untrusted),
                pending.expires,
            )
        return result


def _gather(whole: Result, items: tuple[Result, ...]) -> None:
    """An `[each]` call's value travels once, in its items."""
    whole.items = items
    whole.attempts = sum(item.attempts for item in items)
    whole.media = tuple(one for item in items for one in item.media)
    whole.started = min((item.started for item in items), default=whole.started)
    if whole.ok:
        whole.value = [item.value for item in items]
        whole.json = f"[{','.join(item.json for item in items)}]"
