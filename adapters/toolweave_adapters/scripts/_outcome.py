"""How a script ended, for the application and for the model."""

import json
import time
from dataclasses import dataclass, field, replace
from typing import Any

from toolweave import Error, Request, Result
from toolweave.lowlevel import shorten

from .._common.script_names import RUN_SCRIPT

_WRITES_SHOWN = 50


@dataclass(frozen=True, slots=True)
class Outcome:
    """What `Session.run` and `Session.resume` give.

    Attributes:
        id: Names the script to `Session.resume`.
        output: What it printed.
        value: The value of its last expression, in JSON form.
        error: Why it did not reach its end, with the line. None if it did, or if it is paused.
        line: The line at which it failed or is paused, counted from 1, if there is one.
        results: The calls that it made, in program order.
        pending: The calls that wait for approval.
        answer: What it gave to `final_answer`.
        untrusted: The `untrusted` tools whose values have entered the session.
        writes: The writes among `results` that took effect or may have, each as it was called.
        attachment: What the `attachment` option stored at a pause.
        trace_id: Its trace as 32 hex digits, if one was recorded.
    """

    id: str
    output: str = ""
    value: Any = None
    error: Error | None = None
    line: int | None = None
    results: tuple[Result, ...] = ()
    pending: tuple[Request, ...] = ()
    answer: str | None = None
    untrusted: tuple[str, ...] = ()
    writes: tuple[str, ...] = field(default=(), repr=False)
    attachment: str | None = field(default=None, repr=False)
    trace_id: str | None = field(default=None, repr=False)

    @property
    def ok(self) -> bool:
        """Whether the script ran to its end."""
        return self.error is None and not self.pending

    def as_result(self, call_id: str, position: int = 1) -> Result:
        """What the model is to read, as the result of its call of `run_script`.

        A failure's message also has the output so far and the writes that took effect, so that the
        model can go on without repeating one.

        Args:
            call_id: The id of the model's call.
            position: That call's place in its turn.
        """
        result = Result(call_id, RUN_SCRIPT, position, attempts=1, timestamp=time.time())
        result.untrusted = self.untrusted
        result.note = (
            " ".join(f"{one.name}: {one.note}" for one in self.results if one.note) or None
        )
        result.media = tuple(media for one in self.results for media in one.media)
        if self.ok:
            parts = {"output": self.output or None, "value": self.value, "answer": self.answer}
            result.value = {name: part for name, part in parts.items() if part is not None}
            result.json = json.dumps(result.value, ensure_ascii=False, separators=(",", ":"))
            return result
        error = self.error or self._waiting()
        # Long messages are clipped in the middle, so the output goes between the two that matter.
        output = f"Output so far:\n{self.output.rstrip()}\n" if self.output else ""
        result.error = replace(error, message=f"{error.message}\n{output}{self._writes()}")
        return result

    def _waiting(self) -> Error:
        names = ", ".join(dict.fromkeys(request.name for request in self.pending))
        where = f" on line {self.line}" if self.line else ""
        return Error(
            "needs_approval",
            f"The script is paused{where}, until a person has decided on {names}.",
            suggestion="Do not run it again. It goes on from there after the decision.",
        )

    def _writes(self) -> str:
        if not self.writes:
            return "No write took effect."
        shown = list(self.writes)
        if (hidden := len(shown) - _WRITES_SHOWN) > 0:
            shown[_WRITES_SHOWN // 2 : -_WRITES_SHOWN // 2] = [f"({hidden} more)"]
        lines = "\n".join(shorten(write, 300) for write in shown)
        return f"These writes took effect. Do not repeat them:\n{lines}"
