"""A middleware for LangChain's agents that runs a turn's calls as a dependency graph."""

import inspect
from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import Any, Unpack

from toolweave import Orchestrator

from ._common.declare import Declare
from ._common.extras import needs_extra
from ._frameworks import HostOptions, Seat, Toolbox

with needs_extra("langgraph"):
    from langchain import agents
    from langchain.agents.middleware import AgentMiddleware, HumanInTheLoopMiddleware, ModelRequest
    from langchain_core.messages import AIMessage, SystemMessage, ToolMessage
    from langchain_core.tools import BaseTool
    from langchain_core.tools import tool as as_tool
    from langgraph.prebuilt.tool_node import ToolCallRequest
    from langgraph.runtime import get_runtime

    from ._frameworks.graphs import Handler, definition, executor, message_in, output_of
    from ._frameworks.steps import Steps

__all__ = ["ToolweaveMiddleware", "create_agent"]

Middleware = AgentMiddleware[Any, Any, Any]
Review = HumanInTheLoopMiddleware[Any, Any, Any]

_CREATE_AGENT = inspect.unwrap(agents.create_agent).__code__
_OR_OURS = "or import create_agent from toolweave_adapters.langchain, which sees to this"


class ToolweaveMiddleware(AgentMiddleware[Any, Any, Any]):
    """Ordering, references and limits for LangChain's `create_agent`. List it first.

    Making the agent raises `ValueError` if another middleware would rule on a call before its
    references have values.

    Args:
        declare: Options of `tool()` by tool name or pattern. Undeclared tools keep their order.
        orchestrator: One whose claims, limits, policy, journal and traces are to be shared.
        caller: Says who asks, given the agent's `context`, which is also `deps`.
    """

    def __init__(self, **options: Unpack[HostOptions]) -> None:
        self._toolbox = Toolbox(**options)
        self._teacher = _Teacher(self._toolbox)
        self._steps = Steps(self._toolbox)
        self._installed = False
        self._batched: list[Review] | None = None
        """Set by our `create_agent`, which has arranged the other middleware itself."""

    @property
    def tools(self) -> Sequence[BaseTool]:  # type: ignore[override]
        # LangChain has no hook that shows a middleware its neighbours, and safety depends on them.
        # `create_agent` reads this attribute, so its own arguments can be read in turn.
        frame = inspect.currentframe()
        while frame is not None and frame.f_code is not _CREATE_AGENT:
            frame = frame.f_back
        if frame is not None and self._batched is None:
            middleware = list(frame.f_locals["middleware"])
            if any(one is self for one in middleware):
                self._check_neighbours(middleware)
                self._install(frame.f_locals["tools"], [m for m in middleware if m is not self])
        return ()

    def _check_neighbours(self, middleware: list[Middleware]) -> None:
        at = middleware.index(self)
        for one in middleware[:at]:
            if _wraps(one, "tool"):
                raise ValueError(
                    f"{one.name} would see a call's references in place of their values. "
                    f"List ToolweaveMiddleware before it, {_OR_OURS}."
                )
        for one in filter(_is_batched, middleware):
            raise ValueError(
                f"{one.name} would ask a person to approve references in place of their values. "
                f'Give it interrupt_mode="per_call", {_OR_OURS}.'
            )
        self._teacher.twice |= any(_wraps(one, "model") for one in middleware[at + 1 :])

    def _install(self, tools: Sequence[Any] | None, others: Sequence[Middleware]) -> None:
        if any(isinstance(one, ToolweaveMiddleware) for one in others):
            raise ValueError("this agent has toolweave's middleware twice; leave one out")
        every = [*(tools or ()), *(one for other in others for one in getattr(other, "tools", ()))]
        own = [one for one in every if not isinstance(one, dict)]
        known = [one if isinstance(one, BaseTool) else as_tool(one) for one in own]
        self._toolbox.check(one.name for one in known)
        for other in others:
            if isinstance(other, HumanInTheLoopMiddleware):
                self._teacher.reviewed.update(other.interrupt_on)
        self._teacher.learn(known)
        self._installed = True

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[..., Any]) -> Any:
        return handler(self._teach(request))

    async def awrap_model_call(self, request: ModelRequest[Any], handler: Any) -> Any:
        return await handler(self._teach(request))

    def _teach(self, request: ModelRequest[Any]) -> ModelRequest[Any]:
        self._check_installed()
        return self._teacher.teach(request) if self._batched is None else request

    def _check_installed(self) -> None:
        if not self._installed:
            raise ValueError(
                "ToolweaveMiddleware could not see the agent's other middleware. "
                f"Put it directly in create_agent's middleware list, {_OR_OURS}."
            )

    def wrap_tool_call(self, request: ToolCallRequest, handler: Handler) -> Any:
        self._check_installed()
        step, seat = self._steps.join(request)
        with step.lock:
            if step.saver is not None:
                step.recall(step.saver.get_tuple(step.checkpoint))
        self._offer(seat, request, handler, sync=True)
        step.turn.start_sync()
        return output_of(seat, step.turn.answer_sync(seat))

    async def awrap_tool_call(self, request: ToolCallRequest, handler: Handler) -> Any:
        self._check_installed()
        step, seat = self._steps.join(request)
        self._offer(seat, request, handler, sync=False)
        if step.first is seat:
            try:
                if step.saver is not None:
                    step.recall(await step.saver.aget_tuple(step.checkpoint))
            except BaseException:
                step.turn.cancel()
                raise
            finally:
                step.turn.start()
        return output_of(seat, await step.turn.answer(seat))

    def _offer(self, seat: Seat, request: ToolCallRequest, handler: Handler, *, sync: bool) -> None:
        name = seat.call.name
        if self._toolbox.find(name) is None and self._toolbox.declared(name):
            # A later middleware may have added it. It must not run without its declaration.
            handler = _unknown if sync else _aunknown
        for review in (self._batched or ()) if seat.referring else ():
            if name in review.interrupt_on:
                handler = partial(_reviewed if sync else _areviewed, review, handler)
        seat.offer(executor(request, handler, sync=sync, answers=True))


def create_agent(
    model: Any,
    tools: Sequence[Any] | None = None,
    *,
    declare: Declare | None = None,
    orchestrator: Orchestrator | None = None,
    caller: Callable[[Any], Any] | None = None,
    middleware: Sequence[Middleware] = (),
    **options: Any,
) -> Any:
    """LangChain's `create_agent` with `ToolweaveMiddleware` installed, and the options of both.

    It also works with batched review, and with tools that a middleware adds as the agent runs.
    """
    ours = ToolweaveMiddleware(declare=declare, orchestrator=orchestrator, caller=caller)
    ours._batched = [one for one in middleware if _is_batched(one)]  # type: ignore[misc]
    ours._install(tools, middleware)
    others = [_of_literal_calls(ours._toolbox, m) if _is_batched(m) else m for m in middleware]
    chain = [ours, *others, _Teaching(ours._teacher)]
    return agents.create_agent(model, tools, middleware=chain, **options)


class _Teacher:
    """Shows the model how to write references.

    Attributes:
        twice: Say it in a tool's description too, since a later middleware may replace the prompt.
    """

    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox = toolbox
        self.reviewed: set[str] = set()
        self.twice = False
        self._shown: dict[str, tuple[BaseTool, BaseTool]] = {}

    def learn(self, tools: Sequence[BaseTool]) -> None:
        for tool in tools:
            known = self._shown.get(tool.name)
            if known is not None and known[0].args != tool.args:
                raise ValueError(
                    f"two different tools are named '{tool.name}'. If they are two agents', "
                    "give each its own ToolweaveMiddleware, and share an orchestrator"
                )
            self._shown.pop(tool.name, None)  # this agent may review it
            self._show(tool)

    def _show(self, tool: BaseTool) -> BaseTool:
        known = self._shown.get(tool.name)
        if known is None or known[0] is not tool:
            reviewed = tool.name in self.reviewed
            function = definition(self._toolbox, tool, reviewed=reviewed)["function"]
            shown = {"description": function["description"], "args_schema": function["parameters"]}
            known = self._shown[tool.name] = tool, tool.model_copy(update=shown)
        return known[1]

    def teach(self, request: ModelRequest[Any]) -> ModelRequest[Any]:
        if not request.tools:
            return request
        tools = [self._show(one) if isinstance(one, BaseTool) else one for one in request.tools]
        words = self._toolbox.orchestrator.instructions
        if self.twice and isinstance(first := tools[0], BaseTool):
            tools[0] = first.model_copy(update={"description": f"{first.description}\n\n{words}"})
        system = request.system_message or SystemMessage("")
        if isinstance(system.content, str):
            content: Any = f"{system.content}\n\n{words}".lstrip("\n")
        else:
            content = [*system.content, {"type": "text", "text": words}]
        system = system.model_copy(update={"content": content})
        return request.override(tools=tools, system_message=system)


class _Teaching(AgentMiddleware[Any, Any, Any]):
    """It comes last, to see the prompt and the tools as they are sent."""

    def __init__(self, teacher: _Teacher) -> None:
        self._teacher = teacher

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[..., Any]) -> Any:
        return handler(self._teacher.teach(request))

    async def awrap_model_call(self, request: ModelRequest[Any], handler: Any) -> Any:
        return await handler(self._teacher.teach(request))


def _wraps(middleware: Middleware, what: str) -> bool:
    hooks = f"wrap_{what}_call", f"awrap_{what}_call"
    return any(getattr(type(middleware), h) is not getattr(AgentMiddleware, h) for h in hooks)


def _unknown(request: ToolCallRequest) -> ToolMessage:
    call = request.tool_call
    names = ", ".join(one.name for one in request.runtime.tools)
    text = f"Not run: '{call['name']}' is not one of the agent's own tools: {names}."
    return ToolMessage(text, name=call["name"], tool_call_id=call["id"], status="error")


async def _aunknown(request: ToolCallRequest) -> ToolMessage:
    return _unknown(request)


def _is_batched(middleware: Any) -> bool:
    return isinstance(middleware, HumanInTheLoopMiddleware) and (
        middleware.interrupt_mode == "batched"
    )


def _of_literal_calls(toolbox: Toolbox, review: Any) -> Review:
    """A review before the turn that leaves out calls with references: `_review` asks for those."""

    def when(own: Callable[..., bool] | None, request: ToolCallRequest) -> bool:
        refers = toolbox.refers(request.tool_call["name"], request.tool_call["args"])
        return not refers and (own is None or own(request))

    early: Review = copy(review)
    early.interrupt_on = {
        name: {**rule, "when": partial(when, rule.get("when"))}  # type: ignore[typeddict-item]
        for name, rule in review.interrupt_on.items()
    }
    return early


def _review(review: Review, request: ToolCallRequest) -> ToolCallRequest | ToolMessage:
    """Put one resolved call to the application's review, in the form that it always takes."""
    asked = AIMessage("", tool_calls=[request.tool_call])
    state: Any = {**request.state, "messages": [*request.state["messages"], asked]}
    update = review.after_model(state, get_runtime()) or {}
    if refusal := message_in(update.pop("messages", None), request.tool_call["id"]):
        return refusal
    # The rest of the update is the reviewer's edit, which the review applies further in.
    return request.override(state={**request.state, **update})


def _reviewed(review: Review, handler: Handler, request: ToolCallRequest) -> Any:
    outcome = _review(review, request)
    return outcome if isinstance(outcome, ToolMessage) else handler(outcome)


async def _areviewed(review: Review, handler: Handler, request: ToolCallRequest) -> Any:
    outcome = _review(review, request)
    return outcome if isinstance(outcome, ToolMessage) else await handler(outcome)
