"""Reads what an earlier run of a batch left in the journal.

To resume a batch, or to repeat one by its key, is to run it again from the start with these
entries in hand. Skips are worked out anew, so the scheduler needs no stored state.
"""

import json
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any

from .._base.calls import Call, Result, gather_items
from .._base.requests import Decision, Request, read_only_arguments
from .._planning.job import Job
from .format import read_batch, read_result


class StoredBatch:
    """One batch's entries, which `format` describes. A call is known by its place, such as `3`."""

    def __init__(self, entries: dict[str, str]) -> None:
        self.entries = entries

    @cached_property
    def batch(self) -> dict[str, Any]:
        """Whose batch it is, and the fingerprint of its calls."""
        return read_batch(self.entries["batch"])

    @cached_property
    def pause(self) -> dict[str, Any]:
        """What was stored when it paused, or nothing if it never did."""
        return self._json("pause") or {}

    @cached_property
    def erasure(self) -> dict[str, Any]:
        """What is to be erased when it expires, or nothing."""
        return self._json("erasure") or {}

    def groups(self) -> Iterator[tuple[list[Call], list[int]]]:
        """A paused batch's calls as they came, each group with the failures seen just before it."""
        calls, seen = [Call(*call) for call in self.pause["calls"]], defaultdict(list)
        for position, following in self.pause.get("seen", ()):
            seen[following - 1].append(position)
        for start, end in pairwise([*self.pause.get("starts", [0]), len(calls)]):
            yield calls[start:end], seen[start]

    def result(self, job: Job, place: str) -> tuple[Result, bool] | None:
        """A call's result if it has one that stands, and whether it stood alone among writes."""
        if (stored := self._result(place)) is None:
            return None
        result = read_result(job, stored)
        # A stored skip only shows that the skip has been audited, unless the arguments are gone.
        if is_skip(result) and not self.pause.get("erased"):
            return None
        if stored.get("items") is not None:
            items = [self._result(f"{place}.{index}") for index in range(stored["items"])]
            if None in items:
                return None
            gather_items(result, [read_result(job, item) for item in items])
        return result, stored["alone"]

    def _result(self, place: str) -> Any:
        stored = self._json(f"result:{place}")
        if stored is not None and "json" not in stored:
            stored["json"] = self.entries[f"value:{place}"]
        return stored

    def has_items(self, place: str) -> bool:
        """Whether an item of this call was started or answered."""
        prefixes = f"intent:{place}.", f"result:{place}."
        return any(name.startswith(prefixes) for name in self.entries)

    def begun(self, place: str) -> bool:
        """Whether a write was started. If it has no result, it may or may not have taken effect."""
        return bool(self.entries.get(f"intent:{place}"))

    def request(self, place: str) -> Any:
        """What was stored when a call asked for approval, or None."""
        return self._json(f"request:{place}")

    def requests(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """The place and the request of every call that has asked."""
        for name, text in self.entries.items():
            kind, _, place = name.partition(":")
            if kind == "request":
                yield place, json.loads(text)

    def decision(self, place: str) -> Decision | None:
        """The answer to a call's request."""
        stored = self._json(f"decision:{place}")
        return stored and Decision(**stored)

    def nested(self, place: str) -> list[str]:
        """The ids of the paused batches that a call started."""
        return list((self._json(f"nested:{place}") or {}).get("batches", ()))

    def nesting(self) -> list[dict[str, Any]]:
        """The entry of every call that has started a batch which paused."""
        return [self._json(name) for name in self.entries if name.startswith("nested:")]

    def pending(self, batch_id: str, caller: Any) -> Iterator[Request]:
        """The requests that can still be decided. Their arguments are in JSON form."""
        for place, request in self.requests():
            answered = f"decision:{place}" in self.entries or self.entries.get(f"result:{place}")
            if not answered and time.time() <= request["expires"]:
                yield self._pending(batch_id, caller, place, request)

    def _pending(self, batch_id: str, caller: Any, place: str, request: dict[str, Any]) -> Request:
        named = place[:1].isalpha()
        position, _, item = (str(request["position"]) if named else place).partition(".")
        # Release 0.1.0 stored only the call as it was written, and not which parts are secret.
        id, name = request.get("call") or self.pause["calls"][int(position) - 1][:2]
        return Request(
            int(position),
            id,
            name,
            read_only_arguments(request.get("shown", {}), request.get("masked")),
            request["reason"],
            int(item) if item else None,
            caller,
            request.get("read_only", False),
            tuple(request.get("untrusted", ())),
            request["expires"],
            batch_id,
            key=place if named else 0,
        )

    def _json(self, name: str) -> Any:
        text = self.entries.get(name)
        return json.loads(text) if text else None


def is_skip(result: Result) -> bool:
    """Whether the call was skipped, and did not merely say so itself."""
    return result.error is not None and result.error.code == "skipped" and not result.attempts
