"""Finds the other middleware of the agent that is being made, and checks that ours can work there.

CALL STACK. LangChain has no hook that shows a middleware its neighbours, and whether a person is
asked about references or about their values depends on them. So this module, alone, reads the
arguments of `create_agent` from the stack. `test_langchain.py` fails if that stops working, and an
agent whose neighbours could not be read refuses to run.
"""

import inspect
from collections.abc import Sequence
from typing import Any

from langchain import agents
from langchain.agents.middleware import AgentMiddleware

from .review import is_batched

Middleware = AgentMiddleware[Any, Any, Any]

OR_OURS = "or import create_agent from toolweave_adapters.langchain, which sees to this"
_CREATE_AGENT = inspect.unwrap(agents.create_agent).__code__


def agent_being_made() -> tuple[Sequence[Any], list[Middleware]]:
    """The tools and middleware given to the `create_agent` that is calling us, or nothing."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not _CREATE_AGENT:
        frame = frame.f_back
    if frame is None:
        return (), []
    return frame.f_locals["tools"] or (), list(frame.f_locals["middleware"])


def check_neighbours(
    before: Sequence[Middleware], after: Sequence[Middleware], refers: bool
) -> None:
    """Raises `ValueError` if a middleware would see a call out of turn, or with its references."""
    for one in before:
        if wraps(one, "tool"):
            raise ValueError(
                f"{one.name} would see a call before its turn and its values. "
                f"List ToolweaveMiddleware before it, {OR_OURS}."
            )
    for one in (*before, *after):
        if refers and is_batched(one):
            raise ValueError(
                f"{one.name} would ask a person to approve references in place of their values. "
                f'Give it interrupt_mode="per_call", {OR_OURS}.'
            )


def wraps(middleware: Middleware, what: str) -> bool:
    """Whether it wraps calls to `what`, which is "tool" or "model"."""
    hooks = f"wrap_{what}_call", f"awrap_{what}_call"
    return any(getattr(type(middleware), h) is not getattr(AgentMiddleware, h) for h in hooks)
