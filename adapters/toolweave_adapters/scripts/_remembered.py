"""What a script's batch remembers, so that the script can be run again.

| Entry | Holds | Stored |
|---|---|---|
| "script" | Its `Start` | By the first run |
| "state" | The variables that it started with | At a pause, or if it has a key and reads them |
| "code" | Its text | Only at a pause: it may hold a password, and a repeat brings its own |
| "outcome" | A `Finished` | In place of the others, when they are erased |

`Calls` remembers the replies.
"""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass

from toolweave.lowlevel import DrivenBatch

from ._marks import Marks
from ._state import State


@dataclass(frozen=True, slots=True)
class Start:
    """How a script's first run began. Every later run begins the same.

    Attributes:
        digest: Of its text.
        only: The option of that name, like `final_answer`.
        marks: The session's.
        keyed: It has a `key`, so it may be repeated as well as resumed.
    """

    digest: str
    only: str | list[str] | None
    final_answer: bool
    marks: Marks
    keyed: bool


class Remembered:
    """One batch's entries. Each reads as None if it is missing or erased."""

    def __init__(self, batch: DrivenBatch) -> None:
        self._batch = batch

    def start(self) -> Start | None:
        if not (text := self._batch.recall("script")):
            return None
        fields = json.loads(text)
        return Start(**fields | {"marks": Marks(**fields["marks"])})

    def state(self) -> State | None:
        return State.loads(text) if (text := self._batch.recall("state")) else None

    def code(self) -> str | None:
        return self._batch.recall("code") or None

    def outcome(self) -> str | None:
        return self._batch.recall("outcome")

    def keep_start(self, start: Start) -> None:
        self._batch.remember("script", json.dumps(asdict(start)))

    def keep_state(self, state: State) -> None:
        if not self._batch.recall("state"):
            self._batch.remember("state", state.dumps())

    def keep_for_resume(self, code: str, state: State) -> None:
        self._batch.remember("code", code)
        self.keep_state(state)

    def erase(self, outcome: str, keyed: bool, reads_state: bool, steps: Iterable[str]) -> None:
        """If this run finishes the batch, leave only the outcome and what a key's repeat needs."""
        texts = {"code": "", "outcome": outcome}
        if not (keyed and reads_state):
            texts["state"] = ""
        if not keyed:  # a short secret could be guessed from the digests in these
            texts |= dict.fromkeys(["script", *steps], "")
        self._batch.remember_at_finish(texts)
