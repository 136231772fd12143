"""An agent's tools without the agent, for `toolweave lint`, `toolweave check` and tests."""

from importlib import import_module
from typing import Any

from toolweave import Orchestrator

__all__ = ["orchestrator_of"]

# By the package that an agent's class comes from, so that no other framework need be installed.
_LOADERS = {"langgraph": "langchain", "pydantic_ai": "pydantic_ai", "agents": "openai_agents"}


def orchestrator_of(agent: Any) -> Orchestrator | None:
    """An orchestrator of an agent's function tools, with what its drop-in declares about them.

    It shares the claims, limits and policy of the drop-in's orchestrator. Its calls run the tools
    themselves, with the batch's `deps` as the run's context. The framework's guardrails, hooks and
    middleware do not run, a tool with an approval rule always needs approval, and one that takes a
    graph's state or store fails. Tools that only a run can list, such as a server's, are left out.

    Args:
        agent: A LangGraph tool node or graph, or an agent of LangChain, pydantic-ai or the OpenAI
            Agents SDK. It need not have a drop-in.

    Returns:
        None if `agent` is none of those, or is a graph without a tool node.
    """
    packages = {one.__module__.partition(".")[0] for one in type(agent).__mro__}
    for package in packages & _LOADERS.keys():
        loading = import_module(f"._frameworks.{_LOADERS[package]}.loading", __package__)
        if (loaded := loading.load(agent)) is not None:
            toolbox, tools = loaded
            orchestrator: Orchestrator = toolbox.orchestrator.with_tools(tools)
            return orchestrator
    return None
