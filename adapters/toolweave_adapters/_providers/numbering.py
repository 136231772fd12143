"""From the calls that a model wrote to the calls of a batch.

The two differ when an echo is dropped, a call is withdrawn or a `run_batch` is opened. References
are then renumbered. One that could mean two different calls is refused, never guessed.
"""

import hashlib
import json
import re
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

from toolweave import Call, Error, Orchestrator, Result
from toolweave._planning.planner import _letters
from toolweave._planning.references.syntax import _HEAD, _OPENING, _Text
from toolweave.lowlevel import Refusal, arguments_text, may_refer, parse_arguments, scan, shorten

from .._common import run_batch
from .._common.definitions import portable, shown_names
from .draft import Written, as_object, exact_text

_TARGET = re.compile(_OPENING.pattern + _HEAD.pattern)


@dataclass(slots=True)
class Names:
    """Tool names there and back: `shown` by registered name, `registered` by shown name."""

    accepted: re.Pattern[str]
    shown: dict[str, str]
    registered: dict[str, str]

    @classmethod
    def of(cls, tools: Mapping[str, Any], accepted: re.Pattern[str]) -> "Names":
        shown = shown_names(tools, accepted)
        return cls(accepted, shown, {safe: name for name, safe in shown.items()})


@dataclass(slots=True)
class _List:
    """The calls of one `run_batch`: those before the one being read, and all of them by label."""

    earlier: list[Written] = field(default_factory=list)
    labelled: dict[str, list[Written]] = field(default_factory=dict)


class Ledger:
    """Attributes:
    calls: The batch.
    kept: The written calls that get an answer, in order.
    refusals: By position, the errors of calls that were sent on with unusable arguments so that
        they keep their place in the batch.
    """

    def __init__(self, orchestrator: Orchestrator, names: Names, key: str | None = None) -> None:
        self._orchestrator = orchestrator
        self._names = names
        self._key = key
        self._ids: dict[str, Written] = {}
        self._repeated: dict[str, dict[str, Written]] = {}
        self._counted: list[Written] = []
        self._labels: set[str] = set()
        self._renumber = False
        self.calls: list[Call] = []
        self.kept: list[Written] = []
        self.refusals: dict[int, Error] = {}

    def add(self, written: Written) -> None:
        if written.void:
            self._counted.append(written)
            self._renumber = True
            return
        # Whatever makes this call's successors harder to refer to does not affect the call itself.
        renumber = self._renumber
        name = self._names.registered.get(written.name) if type(written.name) is str else None
        if name is None or written.scope or name != written.name:
            name = self._rename(written)
        if type(written.id) is not str or not written.id or written.id in self._ids:
            if (original := self._echoed(written)) is not None:
                self._counted.append(original)
                return
            written.id = self._new_id()
        self._ids[written.id] = written
        written.position = len(self.calls) + 1
        if name == run_batch.NAME and name not in self._names.shown and not written.refusal:
            self._open(written)
        elif renumber or written.refusal:
            self._append(Call(written.id, name, written.arguments), written.refusal, None)
        else:
            self.calls.append(Call(written.id, name, written.arguments))
        self._counted.append(written)
        self.kept.append(written)

    def withdraw(self, written: Written) -> None:
        """Take in that a call which is already in the batch was refused or withdrawn after all."""
        if written.void:
            self.kept = [other for other in self.kept if not other.void]
            self._renumber = True
        if written.refusal and written.position:
            positions = range(written.position, written.position + (written.size or 1))
            self.refusals |= dict.fromkeys(positions, written.refusal)

    def _rename(self, written: Written) -> str:
        """Give the call a name that the history can hold, and return the one to dispatch."""
        name = written.name if isinstance(written.name, str) else ""
        names = self._names
        self._renumber = True
        if name in names.shown:
            written.name = names.shown[name]
        elif not names.accepted.fullmatch(name):
            written.name = portable(name) if name else "unnamed"
        if written.scope:
            return f"{written.scope}.{name}"
        return names.registered.get(name, name)

    def _echoed(self, written: Written) -> Written | None:
        if type(written.id) is not str or not written.id:
            return None
        self._renumber = True
        if written.id not in self._repeated:
            first = self._ids[written.id]
            self._repeated[written.id] = {_content(first): first}
        original = self._repeated[written.id].setdefault(_content(written), written)
        return None if original is written else original

    def _new_id(self) -> str:
        # Nine letters and digits, as Mistral demands; unique in the conversation, as Anthropic
        # does; and the same again when a batch is repeated under its key.
        seed = f"{self._key or secrets.token_hex()}:{len(self.calls)}"
        return "c" + hashlib.sha256(seed.encode(errors="replace")).hexdigest()[:8]

    def _open(self, written: Written) -> None:
        try:
            calls = run_batch.expand(written.id, written.arguments, self._orchestrator.sizes)
        except Refusal as refusal:
            self._append(Call(written.id, written.name), refusal.error, None)
            return
        written.size = len(calls)
        within, inside = _List(), []
        for position, call in enumerate(calls, written.position):
            inside.append(inner := Written({}, call.id, call.name, None, position=position))
            call.name = self._rename(inner)
            within.labelled.setdefault(call.id, []).append(inner)
        for call, inner in zip(calls, inside, strict=True):
            self._append(call, None, within)
            within.earlier.append(inner)
        self._labels.update(within.labelled)

    def _append(self, call: Call, refusal: Error | None, within: _List | None) -> None:
        if refusal is None:
            try:
                call.arguments = self._renumbered(call, within)
            except Refusal as unclear:
                refusal = unclear.error
        if refusal is not None:
            call.arguments = f"<{refusal.message}>"
            self.refusals[len(self.calls) + 1] = refusal
        self.calls.append(call)

    def _renumbered(self, call: Call, within: _List | None) -> Any:
        tool = self._orchestrator.tools.get(call.name)
        try:
            text = arguments_text(call.arguments)
            if tool is None or not may_refer(text):
                return call.arguments
            arguments = parse_arguments(text, self._orchestrator.sizes, keep_digits=True)
            templates = {
                name: value if name in tool.verbatim else scan(value, [], tool.marks.get(name))
                for name, value in arguments.items()
            }
        except Refusal:
            return call.arguments  # the orchestrator will say what is wrong with them
        changed = _written_out(templates, partial(self._retarget, within))
        return call.arguments if changed == arguments else exact_text(changed)

    def _retarget(self, within: _List | None, found: re.Match[str]) -> str:
        word, tool = found.groups()
        labelled = within.labelled.get(word, [])[:2] if within else []
        if word.isdecimal():
            # The model may have counted an echo, or the server may have added it afterwards.
            readings = (within.earlier,) if within else (self._counted, self.kept)
            index = int(word) - 1
            meant = {calls[index] for calls in readings if 0 <= index < len(calls)}
            # Or it may have numbered its calls itself, from 0 perhaps.
            meant.update(call for call in labelled if call.position <= len(self.calls))
        elif labelled:
            meant = set(labelled)
            tool = tool if len(meant) == 1 else None
        elif word in self._ids:
            meant = set(islice(self._repeated.get(word, {}).values(), 2)) or {self._ids[word]}
            tool = tool if len(meant) == 1 else None
        else:
            return found[0]
        named = {call for call in meant if not tool or _letters(tool) == _letters(call.name)}
        if len(named) > 1:
            problem = "going by this turn's calls and ids, this could mean two different calls"
        elif not meant:
            problem = f"no earlier call has position {shorten(word)}"
        elif not named:
            problem = f"that call is {min(call.name for call in meant)}, not {tool}"
        elif (call := named.pop()).void:
            problem = "that call was withdrawn"
        elif call.size is not None:
            problem = f"a call inside {run_batch.NAME} can be referred to only from inside it"
        elif call.position > len(self.calls):  # only a label can name a later call
            if word not in self._ids and word not in self._labels:
                return f"{{{{call:{word}"
            problem = "an earlier call has the same id"
        else:
            # The name has been checked, and the orchestrator may know the tool by another.
            return f"{{{{call:{call.position}"
        message = f"{shorten(found[0])}…: {problem}."
        raise Refusal("invalid_reference", message, "Make the call again with the value itself.")


def explain(result: Result, refusal: Error) -> None:
    """Give a refused call its real cause, in place of the complaint about its arguments."""
    barred = result.error and result.error.code in ("unknown_tool", "permission_denied")
    if not barred or result.name == run_batch.NAME:
        result.error, result.value, result.json, result.media = refusal, None, "null", ()


def _written_out(template: Any, retarget: Callable[[re.Match[str]], str]) -> Any:
    """Scanned arguments as plain values again, with the start of each reference replaced."""
    if type(template) is _Text:
        return "".join(
            part if isinstance(part, str) else _TARGET.sub(retarget, part.text, count=1)
            for part in template.parts
        )
    if type(template) is list:
        return [_written_out(inner, retarget) for inner in template]
    if type(template) is dict:
        return {key: _written_out(inner, retarget) for key, inner in template.items()}
    return template


def _content(written: Written) -> str:
    """Equal for calls that differ only in the spacing or order of their arguments."""
    arguments = written.arguments or "{}"
    broken = arguments if isinstance(arguments, str) else id(written)
    return json.dumps([written.scope, written.name, as_object(arguments) or broken], sort_keys=True)
