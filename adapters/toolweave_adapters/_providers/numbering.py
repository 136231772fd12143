"""From the calls that a model wrote to the calls that the orchestrator runs.

The two differ when an echo is dropped, a call is withdrawn, a `run_batch` is opened or a script
divides the turn. References are then renumbered. One that could mean two different calls is
refused, never guessed.
"""

import hashlib
import re
import secrets
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from toolweave import Call, Error, Result, RunOptions
from toolweave.lowlevel import (
    AnyTool,
    Mark,
    Reference,
    Refusal,
    arguments_text,
    may_refer,
    parse_arguments,
    retarget_references,
    same_tool,
    shorten,
)

from .._common import read_result, run_batch
from .._common.arguments import exact_text
from .._common.script_names import RUN_SCRIPT
from .draft import WrittenCall
from .echoes import Echoes
from .sdk_values import Block
from .settings import Settings

_REFERENCE_START = re.compile(r"\{\{ ?(?=(?:raw:){0,64}call:)")


@dataclass(slots=True)
class _InnerCalls:
    """The calls of one `run_batch`: those before the one being read, and all of them by label."""

    earlier: list[WrittenCall] = field(default_factory=list)
    labelled: dict[str, list[WrittenCall]] = field(default_factory=dict)


class CallList:
    """The calls of one turn, which grows as they are read.

    Args:
        own_tools: The names of the tools that the application offered itself.

    Attributes:
        calls: What is to run, by position.
        scripts: The positions of the scripts among them.
        refusals: By position, the errors of calls that must not run. They are passed on with
            unusable arguments, so that they keep their place in the batch.
        regular: No call has needed anything but to be passed on, so each has one result.
    """

    # What most turns never change is a default of the class, which costs nothing to make.
    regular = True
    _renumber = False
    _echoes: Echoes | None = None
    # Once the turn is not regular: each call that the model wrote, or for an echo its original.
    _as_written: list[WrittenCall]
    # The same, without those that get no answer.
    _answered: list[WrittenCall]
    _labels: set[str]

    def __init__(
        self, settings: Settings, options: RunOptions, own_tools: Collection[str] = ()
    ) -> None:
        self.calls: list[Call] = []
        self.scripts: list[int] = []
        self.refusals: dict[int, Error] = {}
        self._settings = settings
        self._options = options
        self._own_tools = own_tools
        self._by_id: dict[str, WrittenCall] = {}

    @property
    def answered(self) -> Collection[WrittenCall]:
        """The written calls that get an answer, in order."""
        return self._by_id.values() if self.regular else self._answered

    def extend(self, parts: Iterable[WrittenCall | Block]) -> None:
        """Take the calls among the next parts of the turn, and repair their ids and names."""
        calls, by_id, unchanged = self.calls, self._by_id, self._settings.names.unchanged
        for written in parts:
            if not isinstance(written, WrittenCall):
                continue
            id, name = written.id, written.name
            if (
                self.regular
                and type(name) is str
                and name in unchanged
                and not (written.refusal or written.withdrawn or written.toolset)
                and not written.from_program
            ):
                if not id:  # Gemini often gives none
                    id = written.id = self._new_id()
                if type(id) is str and id not in by_id:
                    calls.append(Call(id, name, written.arguments))
                    written.position = len(calls)
                    by_id[id] = written
                    continue
            self._become_irregular()
            self._as_written.append(self._add_repaired(written))

    def _become_irregular(self) -> None:
        if self.regular:
            self._as_written, self._answered = list(self.answered), list(self.answered)
            self._labels, self.regular = set(), False

    def retract(self, written: WrittenCall) -> None:
        """Take in that a call which was already added has been refused or withdrawn after all."""
        self._become_irregular()
        if written.withdrawn:
            self._answered = [other for other in self._answered if not other.withdrawn]
            self._renumber = True
        if written.refusal and written.position:
            positions = range(written.position, written.position + (written.size or 1))
            self.refusals |= dict.fromkeys(positions, written.refusal)

    def _add_repaired(self, written: WrittenCall) -> WrittenCall:
        """Add a call that is unusual in some way. Gives the call that now stands in its place."""
        name = self._tool_name(written)
        known = name in self._settings.runner.tools
        is_own = written.toolset or name in self._own_tools
        if self._own_tools and is_own and not known:
            written.for_application = True
        if written.withdrawn or written.for_application:
            self._renumber = True
            return written
        if type(written.id) is not str or not written.id:
            written.id = self._new_id()
        elif written.id in self._by_id:
            self._renumber = True
            self._echoes = self._echoes or Echoes(self._settings.runner, self._options, self.calls)
            if original := self._echoes.original_of(written, self._by_id[written.id]):
                return original
            written.id = self._new_id()
        self._by_id[written.id] = written
        written.position = len(self.calls) + 1
        if name == run_batch.NAME and not known and not written.refusal:
            self._add_inner_calls(written)
        else:
            self._append(Call(written.id, name, written.arguments), written, None)
        if name == RUN_SCRIPT and self._settings.scripts:
            self.scripts.append(written.position)
            self._renumber = True
        self._answered.append(written)
        return written

    def _tool_name(self, written: WrittenCall) -> str:
        """Give the call a name that the history can hold, and return the name of its tool."""
        given = written.name if isinstance(written.name, str) else ""
        name, written.name = self._settings.names.resolve(given)
        if name != given:  # a reference to the call will spell the tool differently too
            self._renumber = True
        return f"{written.toolset}.{given}" if written.toolset else name

    def _new_id(self) -> str:
        # Nine letters and digits, as Mistral demands; unique in the conversation, as Anthropic
        # does; and the same again when a batch is repeated under its key.
        seed = f"{self._options.get('key') or secrets.token_hex()}:{len(self.calls)}"
        return "c" + hashlib.sha256(seed.encode(errors="replace")).hexdigest()[:8]

    def _add_inner_calls(self, written: WrittenCall) -> None:
        """Put the calls of a `run_batch` in its place."""
        try:
            calls = run_batch.expand(written.id, written.arguments, self._settings.runner.sizes)
        except Refusal as refusal:
            written.refusal = refusal.error
            self._append(Call(written.id, written.name), written, None)
            return
        written.size, self._renumber = len(calls), True
        within, inside = _InnerCalls(), []
        for position, call in enumerate(calls, written.position):
            inside.append(inner := WrittenCall({}, call.id, call.name, None))
            inner.position = position
            call.name = self._tool_name(inner)
            within.labelled.setdefault(call.id, []).append(inner)
        for call, inner in zip(calls, inside, strict=True):
            self._append(call, inner, within)
            within.earlier.append(inner)
        self._labels.update(within.labelled)

    def _append(self, call: Call, written: WrittenCall, within: _InnerCalls | None) -> None:
        refusal, settings = written.refusal, self._settings
        if call.name == read_result.NAME and settings.clipped is not None:
            call.name = settings.clipped.tool_for(call.arguments)
            self._renumber = True  # a reference to it has the name that the model was shown
        if refusal is None and (tool := settings.runner.tools.get(call.name)) is not None:
            try:
                call.arguments = self._rewritten(tool, call.arguments, written, within)
            except Refusal as unclear:
                refusal = unclear.error
        self.calls.append(call)
        if refusal is not None:
            refuse(self.calls, self.refusals, len(self.calls), refusal)

    def _rewritten(
        self, tool: AnyTool, arguments: Any, written: WrittenCall, within: _InnerCalls | None
    ) -> Any:
        """A call's arguments with the parameters' real names, and its references renumbered."""
        settings = self._settings
        real_names = settings.names.parameters.get(tool.name, {})
        try:
            text = arguments_text(arguments)
            scanned = self._options.get("references", True) and may_refer(text)
            if not real_names and not scanned:
                return arguments
            given = parse_arguments(text, settings.runner.sizes, keep_digits=True)
        except Refusal:
            return arguments  # the orchestrator will say what is wrong with them
        changed = {real_names.get(name, name): value for name, value in given.items()}
        if len(changed) < len(given):
            raise Refusal("invalid_arguments", "A parameter is given under both of its names.")
        if scanned and written.from_program:
            changed = {
                name: value if name in tool.verbatim else _escaped(value, tool.marks.get(name, {}))
                for name, value in changed.items()
            }
        elif scanned and self._renumber:
            changed = retarget_references(tool, changed, partial(self._target, within))
        return arguments if changed == given else exact_text(changed)

    def _target(self, within: _InnerCalls | None, reference: Reference) -> int | str:
        """What the orchestrator calls the call that `reference` means."""
        word, tool = str(reference.target), reference.tool
        labelled = within.labelled.get(word, [])[:2] if within else []
        if isinstance(reference.target, int):
            # The model may have counted an echo, or the server may have added it afterwards.
            readings = (within.earlier,) if within else (self._as_written, self._answered)
            index = reference.target - 1
            meant = {calls[index] for calls in readings if 0 <= index < len(calls)}
            # Or it may have numbered its calls itself, from 0 perhaps.
            meant.update(call for call in labelled if call.position <= len(self.calls))
        elif labelled or word in self._by_id:
            meant = set(labelled) or {self._by_id[word]}
            if not labelled and self._echoes and (other := self._echoes.second_with(word)):
                meant.add(other)
            tool = tool if len(meant) == 1 else None
        else:
            return word
        named = {call for call in meant if not tool or same_tool(tool, call.name)}
        batch_start = self.scripts[-1] if self.scripts else 0
        if len(named) > 1:
            problem = "going by this turn's calls and ids, this could mean two different calls"
        elif not meant:
            problem = f"no earlier call has position {shorten(word)}"
        elif not named:
            problem = f"that call is {min(call.name for call in meant)}, not {tool}"
        elif (call := named.pop()).withdrawn:
            problem = "that call was withdrawn"
        elif call.for_application:
            problem = f"the result of {call.name} cannot be referred to"
        elif call.size is not None:
            problem = f"a call inside {run_batch.NAME} can be referred to only from inside it"
        elif call.position <= batch_start:
            problem = "a reference cannot reach a script, or a call before one"
        elif call.position <= len(self.calls):
            return call.position - batch_start
        elif word not in self._by_id and word not in self._labels:
            return word  # only a label can name a later call
        else:
            problem = "an earlier call has the same id"
        reference.fail(problem, "Make the call again with the value itself.")


def refuse(calls: list[Call], refusals: dict[int, Error], position: int, error: Error) -> None:
    """Keep the call at `position` from running, while it keeps its place in the batch."""
    calls[position - 1].arguments = f"<{error.message}>"
    refusals[position] = error


def explain(result: Result, refusal: Error) -> None:
    """Give a refused call its real cause, in place of the complaint about its arguments."""
    barred = result.error and result.error.code in ("unknown_tool", "permission_denied")
    if not barred or result.name == run_batch.NAME:
        result.error, result.value, result.json, result.media = refusal, None, "null", ()


def _escaped(value: Any, marks: Any) -> Any:
    """`value` with nothing in it that reads as a reference. A program passes data, not those."""
    if isinstance(value, str):
        return _REFERENCE_START.sub(r"\g<0>raw:", value)
    if isinstance(value, list):
        return [_escaped(inner, marks) for inner in value]
    if isinstance(value, dict):
        return {
            key: inner if Mark.VERBATIM in marks.get(key, ()) else _escaped(inner, marks)
            for key, inner in value.items()
        }
    return value
