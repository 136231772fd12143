"""Puts a paused batch's requests for approval to the host, as one elicitation form."""

import json
from collections import Counter
from collections.abc import Sequence

import anyio
from mcp import types

from toolweave import Decision, Decisions, Orchestrator, Request
from toolweave.lowlevel import printable, withdraw

from ._host import Host, Unanswered

_SECONDS_TO_WITHDRAW = 1


async def ask_approval(
    host: Host, orchestrator: Orchestrator, pending: Sequence[Request]
) -> Decisions:
    """A decision on each request. Anything but a tick in its box denies it."""
    numbered = _numbered(pending)
    try:
        answer = await host.ask(types.ElicitRequest(params=_form(numbered)))
    except Unanswered as reason:
        return {one.key: Decision(False, None, reason.message) for one in pending}
    except anyio.get_cancelled_exc_class():
        # Otherwise somebody who reads the journal could still approve what the host has given up.
        with anyio.move_on_after(_SECONDS_TO_WITHDRAW, shield=True):
            await withdraw(orchestrator, pending[0].batch_id)
        raise
    if not isinstance(answer, types.ElicitResult) or answer.action != "accept":
        return {one.key: Decision(False) for one in pending}
    ticked = answer.content or {}
    return {
        one.key: Decision(ticked.get(_box(number)) is True, "MCP host")
        for number, one in numbered.items()
    }


def _form(pending: dict[str, Request]) -> types.ElicitRequestFormParams:
    """Each call has a box to tick, so that a host which accepts forms unseen approves nothing."""
    paragraphs, boxes = [], {}
    for number, request in pending.items():
        title = request.name if len(pending) == 1 else f"{request.name} (call {number})"
        # The model wrote the arguments, and must not hide or reorder what the person reads.
        title = printable(title)
        arguments = printable(json.dumps(request.masked, ensure_ascii=False))
        paragraphs.append(f"Run {title}? {printable(request.reason)}\n{arguments}")
        boxes[_box(number)] = {"type": "boolean", "title": f"Run {title}", "default": False}
    schema = {"type": "object", "properties": boxes, "required": list(boxes)}
    return types.ElicitRequestFormParams(message="\n\n".join(paragraphs), requested_schema=schema)


def _numbered(pending: Sequence[Request]) -> dict[str, Request]:
    """The requests of a sub-agent all have the place of its call, so they are `1-1`, `1-2`."""
    places = [f"{one.position}" + ("" if one.item is None else f".{one.item}") for one in pending]
    sharing, seen = Counter(places), Counter[str]()
    numbered = {}
    for place, request in zip(places, pending, strict=True):
        seen[place] += 1
        numbered[place if sharing[place] == 1 else f"{place}-{seen[place]}"] = request
    return numbered


def _box(number: str) -> str:
    return f"call_{number.replace('.', '_')}"
