"""Makes LangChain's batched human review wait for the values of a call's references."""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.runtime import get_runtime

from ..calls import references_in
from ..toolbox import Toolbox, unknown_tool
from .messages import Handler, message_in

Review = HumanInTheLoopMiddleware[Any, Any, Any]


def is_batched(middleware: Any) -> bool:
    """Whether it puts a turn's calls to a person together, before any of them runs."""
    return isinstance(middleware, HumanInTheLoopMiddleware) and (
        middleware.interrupt_mode == "batched"
    )


def of_literal_calls(toolbox: Toolbox, review: Any) -> Review:
    """A copy of a batched review that leaves out calls with references, for `reviewed` to ask."""

    def when(own: Callable[..., bool] | None, request: ToolCallRequest) -> bool:
        name, arguments = request.tool_call["name"], request.tool_call["args"]
        refers = references_in(arguments, toolbox.find(name) or unknown_tool(name))
        return not refers and (own is None or own(request))

    early: Review = copy(review)
    early.interrupt_on = {
        name: {**rule, "when": partial(when, rule.get("when"))}  # type: ignore[typeddict-item]
        for name, rule in review.interrupt_on.items()
    }
    return early


def reviewed_sync(review: Review, handler: Handler, request: ToolCallRequest) -> Any:
    """Put one resolved call to the review, and run it if it is approved."""
    outcome = _review(review, request)
    return outcome if isinstance(outcome, ToolMessage) else handler(outcome)


async def reviewed(review: Review, handler: Handler, request: ToolCallRequest) -> Any:
    """`reviewed_sync`, for an async handler."""
    outcome = _review(review, request)
    return outcome if isinstance(outcome, ToolMessage) else await handler(outcome)


def _review(review: Review, request: ToolCallRequest) -> ToolCallRequest | ToolMessage:
    asked = AIMessage("", tool_calls=[request.tool_call])
    state: Any = {**request.state, "messages": [*request.state["messages"], asked]}
    update = review.after_model(state, get_runtime()) or {}
    if refusal := message_in(update.pop("messages", None), request.tool_call["id"]):
        return refusal
    # The rest of the update is the reviewer's edit, which the review applies further in.
    return request.override(state={**request.state, **update})
