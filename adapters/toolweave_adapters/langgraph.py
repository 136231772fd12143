"""A `ToolNode` for LangGraph that runs a turn's calls as a dependency graph."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from toolweave import Orchestrator

from ._common.declare import Declare
from ._common.extras import needs_extra
from ._frameworks import Toolbox

with needs_extra("langgraph"):
    from langchain_core.runnables import RunnableConfig, ensure_config
    from langchain_core.tools import BaseTool
    from langgraph import prebuilt

    from ._frameworks.langchain.node_turn import NodeOptions, NodeTurn, wrap, wrap_sync
    from ._frameworks.langchain.script import script_tool
    from ._frameworks.langchain.tools import definition, learn

__all__ = ["ToolNode", "script_tool"]


class ToolNode(prebuilt.ToolNode):
    """LangGraph's `ToolNode`, with ordering, references and limits. It takes the same options.

    Example:
        ```python
        node = ToolNode([read, edit], declare={"edit": {"writes": "file:{path}"}})
        model = model.bind_tools(node.definitions())
        ```

    Args:
        tools: Functions or LangChain tools.
        declare: Options of `tool()` by tool name or pattern. Undeclared tools keep their order.
        orchestrator: The one whose claims, limits, policy, middleware, journal and traces are to
            be shared. Drop-ins that are given none share one.
        caller: Says who asks, given the graph's `context`, which is also `deps`.
        references: False takes all arguments as they are written.
        wrap_tool_call: As for LangGraph's node.
        awrap_tool_call: As for LangGraph's node.
        messages_key: As for LangGraph's node.
        options: The other options of LangGraph's node.

    Attributes:
        toolbox: Its options and declarations, for toolweave's own use.
    """

    def __init__(
        self,
        tools: Sequence[BaseTool | Callable[..., Any]],
        *,
        declare: Declare | None = None,
        orchestrator: Orchestrator | None = None,
        caller: Callable[[Any], Any] | None = None,
        references: bool = True,
        wrap_tool_call: Callable[..., Any] | None = None,
        awrap_tool_call: Callable[..., Any] | None = None,
        messages_key: str = "messages",
        **options: Any,
    ) -> None:
        super().__init__(
            tools,
            wrap_tool_call=wrap_sync,
            awrap_tool_call=wrap,
            messages_key=messages_key,
            **options,
        )
        self.toolbox = toolbox = Toolbox(
            declare=declare, orchestrator=orchestrator, caller=caller, references=references
        )
        toolbox.check(self.tools_by_name)
        toolbox.mention_undeclared([learn(toolbox, one) for one in self.tools_by_name.values()])
        self._sync_wrapper, self._async_wrapper = wrap_tool_call, awrap_tool_call
        self._options = NodeOptions(toolbox, messages_key, bool(options.get("handle_tool_errors")))

    def definitions(self) -> list[dict[str, Any]]:
        """The tools for `model.bind_tools`, admitting references and saying how to write one."""
        return [
            definition(self.toolbox, tool, learn(self.toolbox, tool), teach=not index)
            for index, tool in enumerate(self.tools_by_name.values())
        ]

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        """Run the calls of the last `AIMessage`, as LangGraph's node does."""
        config = ensure_config() if config is None else config
        with NodeTurn(self._options, input, config, self._sync_wrapper):
            return super().invoke(input, config, **kwargs)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        """`invoke`, for an event loop."""
        if self._sync_wrapper and not self._async_wrapper:
            return await asyncio.to_thread(self.invoke, input, config, **kwargs)
        config = ensure_config() if config is None else config
        with NodeTurn(self._options, input, config, self._async_wrapper):
            return await super().ainvoke(input, config, **kwargs)
