"""A `ToolNode` for LangGraph that runs a turn's calls as a dependency graph."""

from collections.abc import Callable, Sequence
from typing import Any

from toolweave import Orchestrator

from ._common.declare import Declare
from ._common.extras import needs_extra
from ._frameworks import Toolbox

with needs_extra("langgraph"):
    from langchain_core.tools import BaseTool

    from ._frameworks.langchain.node import OrderedNode
    from ._frameworks.langchain.script import script_tool
    from ._frameworks.langchain.tools import definition, learn

__all__ = ["ToolNode", "script_tool"]


class ToolNode(OrderedNode):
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
        options: The options of LangGraph's node.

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
        **options: Any,
    ) -> None:
        super().__init__(tools, **options)
        self.toolbox = toolbox = Toolbox(
            declare=declare, orchestrator=orchestrator, caller=caller, references=references
        )
        toolbox.check(self.tools_by_name)
        toolbox.mention_undeclared([learn(toolbox, one) for one in self.tools_by_name.values()])

    def definitions(self) -> list[dict[str, Any]]:
        """The tools for `model.bind_tools`, admitting references and saying how to write one."""
        return [
            definition(self.toolbox, tool, learn(self.toolbox, tool), teach=not index)
            for index, tool in enumerate(self.tools_by_name.values())
        ]
