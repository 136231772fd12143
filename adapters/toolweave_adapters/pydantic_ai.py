"""A capability for pydantic-ai that runs a turn's calls as a dependency graph."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

from toolweave import Orchestrator

from ._common.declare import Declare
from ._common.extras import needs_extra
from ._frameworks import DeclaredTool, Toolbox
from ._frameworks.untrusted import holds_untrusted

with needs_extra("pydantic-ai"):
    from pydantic_ai import RunContext, ToolDefinition
    from pydantic_ai.agent import AbstractAgent
    from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
    from pydantic_ai.messages import InstructionPart, ModelMessage, ModelResponse, ToolCallPart
    from pydantic_ai.models import ModelRequestContext
    from pydantic_ai.toolsets import AbstractToolset, FunctionToolset

    from ._frameworks.pydantic_ai.history import history_of
    from ._frameworks.pydantic_ai.script import script_tool
    from ._frameworks.pydantic_ai.step import Step
    from ._frameworks.pydantic_ai.tools import Functions, learn

__all__ = ["Toolweave", "script_tool"]


class Toolweave(AbstractCapability[Any]):
    """Gives the tools of a pydantic-ai agent ordering, references and limits.

    Example:
        ```python
        ordering = Toolweave(declare={"edit": {"writes": "file:{path}"}})
        agent = Agent(model, tools=[read, edit], capabilities=[ordering])
        ```

    The message history holds a copy of each value, taken as its call ended, and a run that is
    cancelled keeps the results of the calls that had finished. `declare` is checked against the
    tools at the first request to the model.

    Args:
        declare: Options of `tool()` by tool name or pattern. Undeclared tools keep their order.
        orchestrator: The one whose claims, limits, policy, middleware, journal and traces are to
            be shared. Drop-ins that are given none share one.
        caller: Says who asks, given the run's `deps`.
        references: False leaves the prompt and the schemas as they are, and fills in nothing.

    Attributes:
        toolbox: Its options and declarations, for toolweave's own use.
    """

    def __init__(
        self,
        *,
        declare: Declare | None = None,
        orchestrator: Orchestrator | None = None,
        caller: Callable[[Any], Any] | None = None,
        references: bool = True,
    ) -> None:
        self.toolbox = Toolbox(
            declare=declare, orchestrator=orchestrator, caller=caller, references=references
        )
        # Shared by the copies that runs make.
        self._built_with: list[AbstractToolset[Any]] = []
        self._seen: set[str] = set()
        self._functions = Functions()
        self._definitions: dict[str, tuple[object, ToolDefinition]] = {}
        # Each run's own.
        self._tools: dict[str, DeclaredTool] = {}
        self._step: Step | None = None
        self._untrusted = False

    def get_ordering(self) -> CapabilityOrdering:
        """Outermost: other capabilities are to see resolved arguments, and keep no call from us."""
        return CapabilityOrdering(position="outermost")

    def for_agent(self, agent: AbstractAgent[Any, Any]) -> "Toolweave":
        """Note the agent's own toolsets, which `Agent.override` may hide from a run."""
        self._built_with[:] = agent.toolsets
        return self

    async def for_run(self, ctx: RunContext[Any]) -> "Toolweave":
        """A copy with a state of its own."""
        own = copy(self)
        own._tools, own._step, own._untrusted = {}, None, False
        return own

    async def prepare_tools(
        self, ctx: RunContext[Any], tool_defs: list[ToolDefinition]
    ) -> list[ToolDefinition]:
        """Learn the tools of this step, and let their schemas admit references."""
        is_new = not self._seen or any(one.name not in self._seen for one in tool_defs)
        if is_new:
            self._check_declare(ctx.agent.toolsets if ctx.agent else (), tool_defs)
        for one in tool_defs:
            self._tools[one.name] = learn(self.toolbox, one, self._functions.find(one))
        if is_new:
            self.toolbox.mention_undeclared(self._tools[d.name] for d in tool_defs if _slowed(d))
        return list(map(self._shown, tool_defs)) if self.toolbox.references else tool_defs

    def _check_declare(
        self, toolsets: Sequence[AbstractToolset[Any]], tool_defs: list[ToolDefinition]
    ) -> None:
        every = [*self._built_with, *toolsets]
        for toolset in every:
            self._functions.add(toolset)
        # A tool that its `prepare` hides for now is still the agent's.
        names = sorted({*self._seen, *self._functions.by_name, *(one.name for one in tool_defs)})
        # Other runs may have other tools. An entry that matches none is surely a mistake only if
        # the agent's are fixed, and one of them is without an entry of its own.
        fixed = all(isinstance(one, FunctionToolset) for one in every) and all(
            any(one is own for own in self._built_with) for one in toolsets
        )
        lacking = any(self.toolbox.entries_for(name).keys() <= {"*"} for name in names)
        self.toolbox.check(names, complete=fixed and lacking)
        self._seen.update(names)

    def _shown(self, given: ToolDefinition) -> ToolDefinition:
        """The definition with references admitted. It is worked out again only if it changes."""
        declared = self._tools[given.name]
        made_from, shown = self._definitions.get(given.name, (None, given))
        if made_from != (declared, given):
            text = declared.described(given.description or "", returns=given.return_schema)
            shown = replace(
                given, parameters_json_schema=declared.shown, description=text or given.description
            )
            self._definitions[given.name] = (declared, copy(given)), shown
        return copy(shown)  # another capability may change it in place

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        """Teach references to a model that has tools. The history is left as it is."""
        parameters = request_context.model_request_parameters
        if not self.toolbox.references or not parameters.function_tools:
            return request_context
        lesson = InstructionPart(self.toolbox.orchestrator.instructions)
        parts = InstructionPart.sorted([*(parameters.instruction_parts or ()), lesson])
        parameters = replace(parameters, instruction_parts=parts)
        return replace(request_context, model_request_parameters=parameters)

    async def wrap_tool_validate(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: Any,
        handler: Callable[..., Any],
    ) -> Any:
        """Put off the validation of a call with references until they have values."""
        if (step := self._step_of(ctx, call)) is None:
            return await handler(args)
        return await step.validate(ctx, call, tool_def.kind, args, handler)

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: Any,
        handler: Callable[..., Any],
    ) -> Any:
        """Make a call wait for its turn."""
        if (step := self._step_of(ctx, call)) is None:
            return await handler(args)
        return await step.execute(ctx, call, args, handler)

    def _step_of(self, ctx: RunContext[Any], call: ToolCallPart) -> Step | None:
        """None for a call that the model did not make, such as one from a tool's own code."""
        step, messages = self._step, ctx.messages
        if step is None or not messages or messages[-1] is not step.response:
            step = self._latest_step(messages)
        return step if step is not None and step.owns(call) else None

    def _latest_step(self, messages: list[ModelMessage]) -> Step | None:
        for count in range(len(messages), 0, -1):
            if isinstance(response := messages[count - 1], ModelResponse):
                if self._step is None or self._step.response is not response:
                    # Kept for the run, since a history processor may put a summary in its place.
                    history = history_of(messages[:count])
                    self._untrusted = self._untrusted or holds_untrusted(history, self._tools)
                    self._step = Step(self.toolbox, self._tools, response, self._untrusted)
                return self._step
        return None


def _slowed(definition: ToolDefinition) -> bool:
    """Not one that runs alone anyway, runs elsewhere, or is pydantic-ai's own."""
    return not (definition.sequential or definition.kind == "external" or definition.tool_kind)
