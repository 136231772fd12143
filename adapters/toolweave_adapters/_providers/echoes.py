"""Tells an echo from a call that the model meant to repeat.

An echo has an earlier call's id, name and arguments. Some servers send one by mistake, and it must
not run twice. Others give every call the same id, so in "on, off, on" the third call is real. A
repeat is therefore an echo only if no write that conflicts with it lies between the two.
"""

import json
from collections.abc import Collection

from toolweave import Call, Orchestrator, RunOptions
from toolweave.lowlevel import Lane, claims_of, lanes_entered, lanes_opposed

from .._common.arguments import as_object
from .draft import WrittenCall


class Echoes:
    """Follows the repeated ids of one turn.

    Args:
        calls: The turn's calls so far. The list is read again as it grows.
    """

    def __init__(self, orchestrator: Orchestrator, options: RunOptions, calls: list[Call]) -> None:
        self._orchestrator, self._options, self._calls = orchestrator, options, calls
        # By id, then by name and arguments: the latest call that was kept.
        self._kept: dict[str, dict[str, WrittenCall]] = {}
        self._second: dict[str, WrittenCall] = {}
        # An index of claims, so that no pair of calls has to be compared.
        self._opposed: list[Collection[Lane]] = []
        self._latest_write: dict[Lane, int] = {}

    def original_of(self, repeat: WrittenCall, first: WrittenCall) -> WrittenCall | None:
        """The call that `repeat` is an echo of, if any. `first` is the first call with its id."""
        if repeat.id not in self._kept:
            self._kept[repeat.id] = {_content(first): first}
        kept, content = self._kept[repeat.id], _content(repeat)
        if content in kept and not self._overwritten(kept[content]):
            return kept[content]
        kept[content] = repeat
        self._second.setdefault(repeat.id, repeat)
        return None

    def second_with(self, id: str) -> WrittenCall | None:
        """The next call after the first that was written with this id, and is no echo."""
        return self._second.get(id)

    def _overwritten(self, original: WrittenCall) -> bool:
        for call in self._calls[len(self._opposed) :]:
            claims = claims_of(self._orchestrator, call, **self._options)
            self._opposed.append(list(lanes_opposed(claims)))
            tool = self._orchestrator.tools.get(call.name)
            if tool is None or not tool.read_only:
                self._latest_write |= dict.fromkeys(lanes_entered(claims), len(self._opposed))
        last = original.position + (original.size or 1) - 1
        lanes = (lane for own in self._opposed[original.position - 1 : last] for lane in own)
        return any(self._latest_write.get(lane, 0) > last for lane in lanes)


def _content(written: WrittenCall) -> str:
    """Equal for calls that differ only in the spacing or order of their arguments."""
    arguments = written.arguments or "{}"
    broken = arguments if isinstance(arguments, str) else id(written)
    content = [written.toolset, written.name, as_object(arguments) or broken]
    return json.dumps(content, sort_keys=True)
