"""The calls of one pydantic-ai response, run by pydantic-ai as their turns come."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic import ValidationError
from pydantic_ai import RunContext
from pydantic_ai import exceptions as raised
from pydantic_ai.messages import ModelResponse, ToolCallPart, ToolReturn

from toolweave import Call

from ..calls import Answer, Reply, Status, TurnCall, references_in
from ..declared import DeclaredTool
from ..task_turn import InPlaceTurn
from ..toolbox import Toolbox, unknown_tool
from ..values import snapshot

_RUNNING: ContextVar["Step | None"] = ContextVar("toolweave_step", default=None)

_UNRESOLVED = (
    "Not run: it was approved with references in place of values. "
    "Call it again with the values written out."
)
_ANSWERED = (
    *(raised.ModelRetry, raised.ToolRetryError, raised.ToolFailed, raised.ToolFailedError),
    *(raised.RunCancelled, ValidationError),
)
"""What pydantic-ai tells the model of, where it would raise anything else."""
_BY_KIND = {"unapproved": Status.PENDING, "external": Status.DEFERRED}


class Step:
    """The calls of one response.

    pydantic-ai validates a group of them and then runs it: first those that need no approval, then
    those that were approved. Each group is a turn, in which the others stand as what they came to.

    Args:
        untrusted: The model wrote them after it had read untrusted content.
    """

    def __init__(
        self,
        toolbox: Toolbox,
        tools: Mapping[str, DeclaredTool],
        response: ModelResponse,
        untrusted: bool,
    ) -> None:
        self.response, self._untrusted = response, untrusted
        self._parts = {part.tool_call_id: part for part in response.tool_calls}
        self._toolbox, self._tools = toolbox, tools
        self._turn: InPlaceTurn | None = None
        self._calls: dict[str, TurnCall] = {}
        self._approved: dict[str, ToolCallPart] = {}
        self._group: dict[str, Status | None] = {}

    def owns(self, part: ToolCallPart) -> bool:
        """False for a call that the model did not make, or that this step is already running."""
        return part.tool_call_id in self._parts and _RUNNING.get() is not self

    async def validate(
        self, ctx: RunContext[Any], part: ToolCallPart, kind: str, args: Any, handler: Any
    ) -> Any:
        """Have pydantic-ai validate a call, unless its references have no values yet."""
        if kind != "function" and not ctx.tool_call_approved:
            # Calls to be handed out are validated after all others have run, so waiting is safe.
            return await handler(await self._resolved(ctx, part) or args)
        tool = self._tools.get(part.tool_name) or unknown_tool(part.tool_name)
        refers = self._toolbox.references and references_in(part.args, tool)
        id = part.tool_call_id
        if ctx.tool_call_approved:
            self._approved[id] = part  # the person may have given it other arguments
        if refers and not ctx.tool_call_approved:
            # Calls are validated one by one before any runs, so this one's turn comes later.
            self._group[id] = None
            return part.args_as_dict()
        self._group[id] = Status.FAILED
        if refers and any(refers.values()):  # a client kept the model's own text in the history
            raise raised.ToolFailed(_UNRESOLVED)
        try:
            valid = await handler(args)
        except raised.SkipToolValidation:
            self._group[id] = None
            raise
        except Exception as error:
            self._group[id] = _status_after_error(error)
            raise
        self._group[id] = None
        return valid

    async def execute(
        self, ctx: RunContext[Any], part: ToolCallPart, args: Any, handler: Callable[[Any], Any]
    ) -> Any:
        """Have pydantic-ai run a call once its turn has come."""
        turn, call = self._call(ctx, part)
        call.approved = ctx.tool_call_approved
        attempt = partial(self._attempt, ctx, part, args, handler)
        return _output(await turn.run(call, attempt))

    async def _attempt(
        self,
        ctx: RunContext[Any],
        part: ToolCallPart,
        args: Any,
        handler: Callable[[Any], Any],
        resolved: dict[str, Any] | None,
        item: bool,
    ) -> Reply:
        token = _RUNNING.set(self)
        try:
            output = await (handler(args) if resolved is None else _run_with(ctx, part, resolved))
        except raised.SkipToolExecution as skip:
            return Reply(skip.result, skip.result, raised=skip)  # a value, which pydantic-ai counts
        except (raised.ApprovalRequired, raised.CallDeferred) as wait:
            if resolved is not None and not item:
                self._rewrite(part, resolved)
            asks = isinstance(wait, raised.ApprovalRequired)
            return Reply(raised=wait, paused=asks, deferred=not asks)
        except _ANSWERED as failure:
            return Reply(raised=failure, failure=str(failure) or "It failed.")
        finally:
            _RUNNING.reset(token)
        # pydantic-ai keeps the object itself, and turns it into text only for the next request.
        if isinstance(output, ToolReturn):
            value = snapshot(output.return_value)
            return Reply(replace(output, return_value=value), value)
        output = snapshot(output)
        return Reply(output, output)

    def _call(self, ctx: RunContext[Any], part: ToolCallPart) -> tuple[InPlaceTurn, TurnCall]:
        if self._turn is None or self._group:
            self._turn = self._next_turn(ctx)
        return self._turn, self._calls[part.tool_call_id]

    def _next_turn(self, ctx: RunContext[Any]) -> InPlaceTurn:
        assert ctx.tool_manager is not None
        parts = self._parts | self._approved
        written = [Call(id, part.tool_name, part.args) for id, part in parts.items()]
        # An approved call has had its references replaced by their values.
        references = not ctx.tool_call_approved
        turn = InPlaceTurn(
            self._toolbox,
            written,
            ctx.deps,
            tools=self._tools,
            references=references,
        )
        if self._untrusted:
            turn.distrust()
        earlier, self._calls = self._calls, dict(zip(self._parts, turn.calls, strict=True))
        group, self._group = self._group, {}
        for id, call in self._calls.items():
            if id in group:
                if status := group[id]:
                    turn.settle(call, status)
                continue
            definition = ctx.tool_manager.get_tool_def(call.call.name)
            kind = definition.kind if definition else "unknown"
            before = earlier.get(id)
            if kind == "output" or ctx.tool_call_approved:
                # What could stop an approved call was weighed before it was put to a person.
                turn.settle(call, Status.ELSEWHERE)
            elif kind in _BY_KIND:
                turn.settle(call, _BY_KIND[kind])
            elif before is not None:
                turn.settle(call, _status_after(before), before.value)
            else:  # it has no tool, or is in a later group
                turn.settle(call, Status.FAILED if definition is None else Status.ELSEWHERE)
        return turn

    async def _resolved(self, ctx: RunContext[Any], part: ToolCallPart) -> dict[str, Any] | None:
        """The resolved arguments of a call that is about to be handed out, if it has references."""
        turn, call = self._call(ctx, part)
        await turn.wait(call)
        if call.resolved is None:
            raise raised.ToolFailed((call.answer and call.answer.text) or "Not run.")
        if not call.references:
            return None
        self._rewrite(part, call.resolved)
        return call.resolved

    def _rewrite(self, part: ToolCallPart, resolved: dict[str, Any]) -> None:
        """The history's call is what a person is shown, and what a later run will make."""
        part.args = self._parts[part.tool_call_id].args = resolved


async def _run_with(ctx: RunContext[Any], part: ToolCallPart, arguments: dict[str, Any]) -> Any:
    manager = ctx.tool_manager
    assert manager is not None
    valid = await manager.validate_tool_call(
        replace(part, args=arguments), approved=ctx.tool_call_approved, wrap_validation_errors=False
    )
    return await manager.execute_tool_call(valid, wrap_validation_errors=False)


def _status_after_error(error: BaseException | None) -> Status:
    """A validator may ask for approval, which pydantic-ai passes up as the cause of an error."""
    while error is not None and not isinstance(error, _ANSWERED):
        if isinstance(error, raised.ApprovalRequired):
            return Status.PENDING
        if isinstance(error, raised.CallDeferred):
            return Status.DEFERRED
        error = error.__cause__
    return Status.FAILED


def _status_after(call: TurnCall) -> Status:
    """How a call of an earlier group stands in the next."""
    if call.status is Status.PENDING or (call.reply is not None and call.reply.paused):
        return Status.PENDING
    if call.status is Status.DEFERRED or (call.reply is not None and call.reply.deferred):
        return Status.DEFERRED
    return Status.DONE if call.answer is not None and call.answer.ok else Status.FAILED


def _output(answer: Answer) -> Any:
    if answer.text is None:
        return answer.own_output()
    if not answer.ok:
        raise raised.ToolFailed(answer.text)
    if answer.reply is not None and isinstance(answer.reply.output, ToolReturn):
        return replace(answer.reply.output, return_value=answer.text)
    return answer.text
