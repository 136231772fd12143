"""Shows a LangChain agent's model how to write references, and where they may stand."""

from collections.abc import Callable, Sequence
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, TracePolicy, omit_payload
from langchain_core.messages import SystemMessage
from langchain_core.tools import BaseTool

from ..toolbox import Toolbox
from .tools import definition, learn


class Lesson:
    """Learns the tools of each model request, and rewrites the request.

    Attributes:
        reviews: The rules for putting calls to a person, by the tool's name.
        in_description: Say it in a tool's description too, as later middleware may replace the
            prompt.
    """

    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox = toolbox
        self.reviews: dict[str, Any] = {}
        self.in_description = False
        self._shown: dict[str, tuple[BaseTool, BaseTool]] = {}

    def learn(self, tools: Sequence[BaseTool]) -> None:
        """Take in the tools of an agent that is being made."""
        for tool in tools:
            known = self._shown.get(tool.name)
            if known is not None and known[0].args != tool.args:
                raise ValueError(
                    f"two different tools are named '{tool.name}'. If they are two agents', "
                    "give each its own ToolweaveMiddleware"
                )
            self._shown.pop(tool.name, None)  # this agent may review it
            self._show(tool)
        self._toolbox.mention_undeclared(filter(None, (self._toolbox.find(t.name) for t in tools)))

    def _show(self, tool: BaseTool) -> BaseTool:
        known = self._shown.get(tool.name)
        if known is None or known[0] is not tool:
            declared = learn(self._toolbox, tool, self.reviews.get(tool.name))
            function = definition(self._toolbox, tool, declared).get("function")
            shown = tool
            if function and self._toolbox.references:
                changes = {"description": function["description"], "args_schema": declared.shown}
                shown = tool.model_copy(update=changes)
            known = self._shown[tool.name] = tool, shown
        return known[1]

    def teach(self, request: ModelRequest[Any]) -> ModelRequest[Any]:
        """The request with the lesson, and with schemas that admit references."""
        tools = [self._show(one) if isinstance(one, BaseTool) else one for one in request.tools]
        if not tools or not self._toolbox.references:
            return request
        words = self._toolbox.orchestrator.instructions
        if self.in_description and isinstance(first := tools[0], BaseTool):
            tools[0] = first.model_copy(update={"description": f"{first.description}\n\n{words}"})
        system = request.system_message or SystemMessage("")
        if isinstance(system.content, str):
            content: Any = f"{system.content}\n\n{words}".lstrip("\n")
        else:
            content = [*system.content, {"type": "text", "text": words}]
        system = system.model_copy(update={"content": content})
        return request.override(tools=tools, system_message=system)


class LightMiddleware(AgentMiddleware[Any, Any, Any]):
    """The base of our middleware, whose async hooks are plain functions that give an awaitable.

    LangChain wraps every hook for LangSmith, even with tracing off. Around an `async def`, that
    wrapper starts a task and hands over to a thread twice, which costs more than all that we do.
    """

    # A hook's span would show only a copy of the request, and an awaitable.
    trace_policy = TracePolicy(process_inputs=omit_payload, process_outputs=omit_payload)


class LessonMiddleware(LightMiddleware):
    """Gives the lesson from the end of the list, where it sees the request as it is sent."""

    def __init__(self, lesson: Lesson) -> None:
        self._lesson = lesson

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[..., Any]) -> Any:
        return handler(self._lesson.teach(request))

    awrap_model_call = wrap_model_call
