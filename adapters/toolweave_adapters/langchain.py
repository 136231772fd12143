"""A middleware for LangChain's agents that runs a turn's calls as a dependency graph."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Unpack

from toolweave import Orchestrator

from ._common.declare import Declare
from ._common.extras import needs_extra
from ._frameworks import DropInOptions, TaskTurn, ThreadTurn, Toolbox, TurnCall

with needs_extra("langgraph"):
    from langchain import agents
    from langchain.agents.middleware import HumanInTheLoopMiddleware, ModelRequest
    from langchain_core.messages import ToolCall, ToolMessage
    from langchain_core.tools import BaseTool
    from langchain_core.tools import tool as as_tool
    from langgraph.prebuilt.tool_node import ToolCallRequest

    from ._frameworks.langchain import loading, neighbours, review
    from ._frameworks.langchain.lesson import Lesson, LessonMiddleware, LightMiddleware
    from ._frameworks.langchain.messages import Executor, Handler, output_of
    from ._frameworks.langchain.neighbours import Middleware
    from ._frameworks.langchain.script import script_tool
    from ._frameworks.langchain.steps import Steps

__all__ = ["ToolweaveMiddleware", "create_agent", "script_tool"]


class _Ordering(LightMiddleware):
    """Makes each call wait for its turn. It must come before all that wrap tool calls."""

    def __init__(self, **options: Unpack[DropInOptions]) -> None:
        self.toolbox = Toolbox(**options)
        self.lesson = Lesson(self.toolbox)
        self.reviews: list[review.Review] = []
        self._steps = Steps(self.toolbox)
        self._installed = False

    def install(self, tools: Sequence[Any], others: Sequence[Middleware]) -> None:
        """Take in the tools of an agent that is being made with these other middleware."""
        if any(isinstance(one, _Ordering) for one in others):
            raise ValueError("this agent has toolweave's middleware twice; leave one out")
        every = [*tools, *(one for other in others for one in getattr(other, "tools", ()))]
        own = [one for one in every if not isinstance(one, dict)]
        known = [one if isinstance(one, BaseTool) else as_tool(one) for one in own]
        self.toolbox.check([one.name for one in known])
        for other in others:
            if isinstance(other, HumanInTheLoopMiddleware):
                self.lesson.reviews.update(other.interrupt_on)
        self.lesson.learn(known)
        loading.TOOLBOXES.add(self.toolbox)
        self._installed = True

    def _check_installed(self) -> None:
        if not self._installed:
            raise ValueError(
                "ToolweaveMiddleware could not see the agent's other middleware. "
                f"Put it directly in create_agent's middleware list, {neighbours.OR_OURS}."
            )

    def wrap_tool_call(self, request: ToolCallRequest, handler: Handler) -> Any:
        if (answer_to_probe := loading.answer_probe(request, self.toolbox)) is not None:
            return answer_to_probe
        self._check_installed()
        step, call = self._steps.join(request, ThreadTurn)
        try:
            if step.first is call and step.saver is not None:
                step.recall(step.saver.get_tuple(step.checkpoint))
            executor = self._executor(call, request, handler, sync=True)
            answer = step.turn.run(call, executor.run_sync)
        except BaseException:
            self._steps.forget(step)
            raise
        return output_of(call, answer)

    def awrap_tool_call(self, request: ToolCallRequest, handler: Handler) -> Any:
        return self._run_in_turn(request, handler)

    async def _run_in_turn(self, request: ToolCallRequest, handler: Handler) -> Any:
        self._check_installed()
        step, call = self._steps.join(request, TaskTurn)
        try:
            if step.first is call and step.saver is not None:
                step.recall(await step.saver.aget_tuple(step.checkpoint))
            executor = self._executor(call, request, handler, sync=False)
            answer = await step.turn.run(call, executor.run)
        except BaseException:
            self._steps.forget(step)
            raise
        return output_of(call, answer)

    def _executor(
        self, call: TurnCall, request: ToolCallRequest, handler: Handler, *, sync: bool
    ) -> Executor:
        name = call.call.name
        if name not in self.toolbox.tools and self.toolbox.entries_for(name):
            # A later middleware may have added it. It must not run without its declaration.
            handler = _refuse_sync if sync else _refuse
        for one in self.reviews if call.references else ():
            if name in one.interrupt_on:
                handler = partial(review.reviewed_sync if sync else review.reviewed, one, handler)
        return Executor(request.tool_call, partial(_handle, handler, request))


class ToolweaveMiddleware(_Ordering):
    """Ordering, references and limits for LangChain's `create_agent`. List it first.

    Making the agent raises `ValueError` if another middleware would rule on a call before its
    references have values.

    Example:
        ```python
        ordering = ToolweaveMiddleware(declare={"edit": {"writes": "file:{path}"}})
        agent = create_agent(model, [read, edit], middleware=[ordering])
        ```

    Args:
        declare: Options of `tool()` by tool name or pattern. Undeclared tools keep their order.
        orchestrator: The one whose claims, limits, policy, middleware, journal and traces are to
            be shared. Drop-ins that are given none share one.
        caller: Says who asks, given the agent's `context`, which is also `deps`.
        references: False leaves the prompt and the schemas as they are, and fills in nothing.
    """

    @property
    def tools(self) -> Sequence[BaseTool]:  # type: ignore[override]
        """None. `create_agent` reads this, which is the moment to look at the agent."""
        tools, middleware = neighbours.agent_being_made()
        for at in (n for n, one in enumerate(middleware) if one is self):
            before, after = middleware[:at], middleware[at + 1 :]
            neighbours.check_neighbours(before, after, self.toolbox.references)
            self.lesson.in_description |= any(neighbours.wraps(one, "model") for one in after)
            self.install(tools, [*before, *after])
        return ()

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[..., Any]) -> Any:
        """Teach the model references."""
        self._check_installed()
        return handler(self.lesson.teach(request))

    awrap_model_call = wrap_model_call


def create_agent(
    model: Any,
    tools: Sequence[Any] | None = None,
    *,
    declare: Declare | None = None,
    orchestrator: Orchestrator | None = None,
    caller: Callable[[Any], Any] | None = None,
    references: bool = True,
    middleware: Sequence[Middleware] = (),
    **options: Any,
) -> Any:
    """LangChain's `create_agent`, with toolweave placed among the middleware where it belongs.

    Unlike `ToolweaveMiddleware`, it works with batched review, and with tools that a middleware
    adds as the agent runs.

    With `HumanInTheLoopMiddleware` in its `"batched"` mode, calls without references are reviewed
    together before the turn, and a call with references once its values are known. Under
    `ToolweaveMiddleware`, a tool that a later middleware adds runs as undeclared, or is answered
    with an error if `declare` matches it; here its declaration applies.

    Args:
        model: As for LangChain's `create_agent`.
        tools: As for LangChain's `create_agent`.
        declare: As for `ToolweaveMiddleware`.
        orchestrator: As for `ToolweaveMiddleware`.
        caller: As for `ToolweaveMiddleware`.
        references: As for `ToolweaveMiddleware`.
        middleware: Your own, without `ToolweaveMiddleware`.
        options: The other options of LangChain's `create_agent`.
    """
    ours = _Ordering(
        declare=declare, orchestrator=orchestrator, caller=caller, references=references
    )
    ours.install(tools or (), middleware)
    chain: list[Middleware] = [ours]
    for one in middleware:
        if references and review.is_batched(one):
            ours.reviews.append(one)  # type: ignore[arg-type]
            one = review.of_literal_calls(ours.toolbox, one)
        chain.append(one)
    chain.append(LessonMiddleware(ours.lesson))
    return agents.create_agent(model, tools, middleware=chain, **options)


def _handle(handler: Handler, request: ToolCallRequest, call: ToolCall) -> Any:
    return handler(request if call is request.tool_call else request.override(tool_call=call))


def _refuse_sync(request: ToolCallRequest) -> ToolMessage:
    call = request.tool_call
    names = ", ".join(one.name for one in request.runtime.tools)
    text = f"Not run: '{call['name']}' is not one of the agent's own tools: {names}."
    return ToolMessage(text, name=call["name"], tool_call_id=call["id"], status="error")


async def _refuse(request: ToolCallRequest) -> ToolMessage:
    return _refuse_sync(request)
