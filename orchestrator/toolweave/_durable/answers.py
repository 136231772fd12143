"""Turns the news of a batch that runs elsewhere into events, results and requests."""

import json
from base64 import b64decode
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from .._base.calls import Call, Event, Media, Result, gather_items
from .._base.errors import MASK
from .._base.requests import Request, read_only_arguments
from .messages import CallOutcome, News


class Answers:
    """What one run has heard so far.

    Attributes:
        seen: The names of the news that it has taken.
        results: By position, those of the calls that have been answered.
        provisional: The positions whose answers stand only until the batch is resumed.
        paused: The news of the calls and items that wait for approval.
    """

    def __init__(self) -> None:
        self.seen: set[str] = set()
        self.results: dict[int, Result] = {}
        self.provisional: set[int] = set()
        self.paused: dict[tuple[int, int], News] = {}
        self._items: defaultdict[int, dict[int, Result]] = defaultdict(dict)

    def take(self, call: Call, news: News) -> Iterator[Event]:
        """Note the news of a call, and give its events unless it has been heard before."""
        result = None if news.outcome is None else self._answer(call, news, news.outcome)
        if news.name in self.seen:
            return
        self.seen.add(news.name)
        about = news.position, call.id, call.name, news.item
        if result is not None:
            yield Event("finished", *about, result)
        elif not news.report:
            yield Event("started", *about)
        for message, done, total in news.progress:
            yield Event("progress", *about, None, message, done, total)

    def _answer(self, call: Call, news: News, outcome: CallOutcome) -> Result:
        result = Result(
            call.id,
            call.name,
            news.position,
            json.loads(outcome.json),
            outcome.json,
            outcome.error,
            outcome.attempts,
            max(0.0, news.at - outcome.seconds),
            news.at,
            outcome.timestamp,
            tuple(outcome.untrusted),
            tuple(Media(b64decode(data), kind, name) for data, kind, name in outcome.media),
            None,
            outcome.waited,
            outcome.note,
        )
        if news.items is not None:
            items = self._items[news.position]
            gather_items(result, [items[index] for index in range(news.items)])
        if news.item is None:
            self.results[news.position] = result
        else:
            self._items[news.position][news.item] = result
        if news.provisional:
            self.provisional.add(news.position)
        elif news.item is None:
            self.provisional.discard(news.position)
        if news.pending is not None:
            self.paused[news.position, news.item or 0] = news
        return result


def pending_request(batch_id: str, caller: Any, call: Call, news: News) -> Request:
    """The request of a call whose news is that it is `pending`. Its arguments are in JSON form."""
    pending = news.pending
    assert pending is not None
    shown = json.loads(pending.shown)
    masked = None if pending.masked is None else json.loads(pending.masked)
    if masked is None and pending.hidden:
        masked = shown | dict.fromkeys(pending.hidden, MASK)
    return Request(
        news.position,
        call.id,
        call.name,
        read_only_arguments(shown, masked),
        pending.reason,
        news.item,
        caller,
        pending.read_only,
        tuple(pending.untrusted),
        pending.expires,
        batch_id,
    )
