"""LangGraph's tool node, with a turn deciding when each of its calls runs.

PRIVATE NAMES. The node's public hook, `wrap_tool_call`, is called in a task or a new thread for
each call, which then only waits for the batch's. That doubles what a call costs. So this module,
alone, overrides the methods of the node that start its calls. Importing it fails if LangGraph has
renamed them, and `test_langgraph.py` if they come to mean something else.
"""

import inspect
from contextvars import ContextVar
from functools import partial
from typing import Any

from langchain_core.messages import ToolCall
from langchain_core.runnables import RunnableConfig
from langgraph import prebuilt
from langgraph.runtime import Runtime

from toolweave.lowlevel import run_blocking

from ..toolbox import Toolbox
from .node_turn import NodeTurn

_DEFAULT_THREADS = 32
"""The most that the `ThreadPoolExecutor` of LangGraph's node has by default, on any machine."""

_CURRENT: ContextVar[tuple[NodeTurn, Any]] = ContextVar("toolweave_node_turn")


def check_methods(node: type) -> None:
    """Raises `ImportError` unless LangGraph's node has the methods that are overridden here."""
    whole, one = ["input", "config", "runtime"], ["call", "input_type", "tool_runtime"]
    methods = {"_func": whole, "_afunc": whole, "_run_one": one, "_arun_one": one}
    for name, expected in methods.items():
        method = getattr(node, name, None)
        if method is None or list(inspect.signature(method).parameters)[1:] != expected:
            raise ImportError(
                f"toolweave cannot order calls in this version of langgraph-prebuilt, whose "
                f"ToolNode.{name} has changed. Upgrade toolweave, or use an earlier langgraph"
            )


check_methods(prebuilt.ToolNode)


class OrderedNode(prebuilt.ToolNode):
    """Runs each call with LangGraph's own code, in a task or a thread of the turn's batch."""

    toolbox: Toolbox

    # LangGraph passes `config` and `runtime` to a node's function by these names and types.
    def _func(self, input: Any, config: RunnableConfig, runtime: Runtime) -> Any:
        return run_blocking(self._run_turn(input, config, runtime, True))

    def _afunc(self, input: Any, config: RunnableConfig, runtime: Runtime) -> Any:
        sync = self._wrap_tool_call is not None and self._awrap_tool_call is None
        return self._run_turn(input, config, runtime, sync)

    async def _run_turn(
        self, input: Any, config: RunnableConfig, runtime: Runtime[Any], sync: bool
    ) -> Any:
        threads = (config.get("max_concurrency") or _DEFAULT_THREADS) if sync else None
        turn = NodeTurn(self.toolbox, self._messages_key, input, config, runtime.context, threads)
        async with turn:
            token = _CURRENT.set((turn, self._run_one if sync else super()._arun_one))
            try:
                return await super()._afunc(input, config, runtime)
            finally:
                _CURRENT.reset(token)

    def _arun_one(self, call: ToolCall, input_type: Any, tool_runtime: Any) -> Any:
        """The node gathers what this gives. A future, unlike a coroutine, needs no task."""
        turn, run_one = _CURRENT.get()
        run = partial(run_one, input_type=input_type, tool_runtime=tool_runtime)
        return turn.offer(call, run, tool_runtime)
