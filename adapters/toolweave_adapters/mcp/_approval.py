"""A paused batch's requests for approval as one elicitation form, and the answer as decisions."""

import json
from collections.abc import Sequence
from typing import Any

from mcp import types

from toolweave import Decision, Decisions, Orchestrator, Request
from toolweave.lowlevel import MASK, jsonable


def can_ask(capabilities: types.ClientCapabilities | None) -> bool:
    modes = capabilities.elicitation if capabilities else None
    # Before there were two modes, an empty capability meant forms.
    return modes is not None and (modes.form is not None or modes.url is None)


def form(pending: Sequence[Request], orchestrator: Orchestrator) -> types.ElicitRequestFormParams:
    """Each call has a box to tick, so that a host which accepts forms unseen approves nothing."""
    paragraphs, boxes = [], {}
    for request in pending:
        title = request.name if len(pending) == 1 else f"{request.name} (call {_place(request)})"
        hidden = orchestrator.tools[request.name].secrets
        hidden = hidden.union(getattr(request.arguments, "hidden", ()))
        arguments = json.dumps(_masked(jsonable(request.arguments), hidden), ensure_ascii=False)
        paragraphs.append(f"Run {_visible(title)}? {request.reason}\n{_visible(arguments)}")
        boxes[_field(request)] = {"type": "boolean", "title": f"Run {title}", "default": False}
    schema = {"type": "object", "properties": boxes, "required": list(boxes)}
    return types.ElicitRequestFormParams(message="\n\n".join(paragraphs), requested_schema=schema)


def decisions(pending: Sequence[Request], answer: object) -> Decisions:
    if not isinstance(answer, types.ElicitResult) or answer.action != "accept":
        return denials(pending, None)
    ticked = answer.content or {}
    return {_where(one): Decision(ticked.get(_field(one)) is True, "MCP host") for one in pending}


def denials(pending: Sequence[Request], why: str | None) -> Decisions:
    return {_where(one): Decision(False, None, why) for one in pending}


def _where(request: Request) -> int | tuple[int, int]:
    return request.position if request.item is None else (request.position, request.item)


def _place(request: Request) -> str:
    return str(request.position) if request.item is None else f"{request.position}.{request.item}"


def _field(request: Request) -> str:
    return f"call_{_place(request).replace('.', '_')}"


def _masked(value: Any, hidden: frozenset[str]) -> Any:
    if isinstance(value, dict):
        return {key: MASK if key in hidden else _masked(value[key], hidden) for key in value}
    return [_masked(one, hidden) for one in value] if isinstance(value, list) else value


def _visible(text: str) -> str:
    """The model wrote this, and must not hide or reorder what the person reads."""
    if text.isprintable():
        return text
    return "".join(one if one.isprintable() else json.dumps(one)[1:-1] for one in text)
