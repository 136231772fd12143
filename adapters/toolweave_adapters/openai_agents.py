"""Runs the function tools of an OpenAI Agents SDK agent as a dependency graph."""

from collections.abc import Callable
from typing import Any, TypeVar

from toolweave import Orchestrator

from ._common.declare import Declare
from ._common.extras import needs_extra
from ._frameworks import Toolbox

with needs_extra("openai-agents"):
    from agents import Agent

    from ._frameworks.openai_agents.agent import Weaving
    from ._frameworks.openai_agents.run_view import toolbox_of
    from ._frameworks.openai_agents.script import script_tool

__all__ = ["script_tool", "weave"]

A = TypeVar("A", bound=Agent[Any])


def weave(
    agent: A,
    *,
    declare: Declare | None = None,
    orchestrator: Orchestrator | None = None,
    caller: Callable[[Any], Any] | None = None,
    references: bool = True,
) -> A:
    """Give an agent's function tools ordering, references and limits, and return the agent.

    The agent is changed in place, so that handoffs to it still lead to it, and its clones are woven
    too. Its tools, guardrails and hooks stay the same objects, and other agents may share them.

    Example:
        ```python
        agent = Agent("coder", tools=[read, edit])
        weave(agent, declare={"edit": {"writes": "file:{path}"}})
        ```

    A tool's timeout starts once the calls ahead of it let it go, and covers its retries and its
    `[each]` elements. If `tool_use_behavior` would end the run on a skipped call, the model gets
    another turn. After `weave`, an agent without hooks has an empty set of them, and
    `needs_approval=True` reads as a function.

    Args:
        agent: An agent of the OpenAI Agents SDK.
        declare: Options of `tool()` by tool name or pattern. Undeclared tools keep their order.
        orchestrator: The one whose claims, limits, policy, middleware, journal and traces are to
            be shared. Drop-ins that are given none share one.
        caller: Says who asks, given the run's `context`, which is also `deps`.
        references: False leaves the prompt and the schemas as they are, and fills in nothing.
    """
    if toolbox_of(agent) is not None:
        raise ValueError(f"agent '{agent.name}' is woven already")
    toolbox = Toolbox(
        declare=declare, orchestrator=orchestrator, caller=caller, references=references
    )
    Weaving(toolbox).apply(agent)
    return agent
