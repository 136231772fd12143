"""Puts a paused batch's requests for approval to the host, as one elicitation form."""

import json
from collections.abc import Sequence

from mcp import types

from toolweave import Decision, Decisions, Request
from toolweave.lowlevel import printable

from ._host import Host, Unanswered


async def ask_approval(host: Host, pending: Sequence[Request]) -> Decisions:
    """A decision on each request. Anything but a tick in its box denies it."""
    try:
        answer = await host.ask(types.ElicitRequest(params=_form(pending)))
    except Unanswered as reason:
        return {one.key: Decision(False, None, reason.message) for one in pending}
    if not isinstance(answer, types.ElicitResult) or answer.action != "accept":
        return {one.key: Decision(False) for one in pending}
    ticked = answer.content or {}
    return {one.key: Decision(ticked.get(_box(one)) is True, "MCP host") for one in pending}


def _form(pending: Sequence[Request]) -> types.ElicitRequestFormParams:
    """Each call has a box to tick, so that a host which accepts forms unseen approves nothing."""
    paragraphs, boxes = [], {}
    for request in pending:
        title = request.name if len(pending) == 1 else f"{request.name} (call {_number(request)})"
        # The model wrote the arguments, and must not hide or reorder what the person reads.
        title = printable(title)
        arguments = printable(json.dumps(request.masked, ensure_ascii=False))
        paragraphs.append(f"Run {title}? {printable(request.reason)}\n{arguments}")
        boxes[_box(request)] = {"type": "boolean", "title": f"Run {title}", "default": False}
    schema = {"type": "object", "properties": boxes, "required": list(boxes)}
    return types.ElicitRequestFormParams(message="\n\n".join(paragraphs), requested_schema=schema)


def _number(request: Request) -> str:
    return str(request.position) if request.item is None else f"{request.position}.{request.item}"


def _box(request: Request) -> str:
    return f"call_{_number(request).replace('.', '_')}"
