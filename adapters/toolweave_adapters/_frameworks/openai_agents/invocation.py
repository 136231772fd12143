"""One call on its way through the SDK: approval, guardrails, the tool, and guardrails again."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from copy import copy
from functools import partial
from typing import Any

from agents import (
    FunctionTool,
    ToolGuardrailFunctionOutput,
    ToolInputGuardrailData,
    ToolInputGuardrailTripwireTriggered,
    ToolOutputGuardrailData,
    ToolOutputText,
)
from agents.tool_context import ToolContext

from toolweave import Error, ToolError
from toolweave.lowlevel import as_tool_error

from ..answers import refusal
from ..calls import Reply, Status, TurnCall
from ..feeder import ARRIVAL_TIMEOUT
from ..handover import Handover
from ..task_turn import InPlaceTurn
from ..values import snapshot
from . import sdk
from .intercept import without_views

_WRITE_OUT = "Call it again with the values written out."
# The SDK binds an approval to the arguments as the model wrote them.
_NEEDS_APPROVAL = Error(
    "needs_approval",
    "Not run: it needs approval, which cannot be given to a call with references.",
    False,
    _WRITE_OUT,
)
LOST_REFERENCES = Error(
    "skipped", "Not run: the run was resumed without its values.", False, _WRITE_OUT
)

Guard = Callable[[Any], Awaitable[ToolGuardrailFunctionOutput]]


class Invocation:
    """What the SDK's callbacks for one call share. It is kept on the call's `ToolContext`.

    The call waits for its turn at the first of three places: before its input guardrails, which
    are to see resolved arguments; before its timeout starts; or before the tool itself.

    Attributes:
        running: Its tool has been invoked, so any further invocation is the tool's own doing.
        refused: Why it is not to run, if that is for us to say.
    """

    running = False
    refused: Error | None = None
    _waited = False
    _guarded = False
    _handover: Handover | None = None
    _timer: asyncio.TimerHandle | None = None

    def __init__(self, turn: InPlaceTurn, call: TurnCall, tool: FunctionTool | None) -> None:
        self._turn, self._call, self._tool = turn, call, tool
        self._verdicts: dict[int, ToolGuardrailFunctionOutput] = {}

    async def _wait(self, context: ToolContext[Any]) -> None:
        if not self._waited:
            self._waited = True
            self._note_approval(context)
            self._turn.settle(self._call, Status.OFFERED)
            self._handover = await self._turn.wait(self._call)

    def _note_approval(self, context: ToolContext[Any]) -> None:
        self._call.approved = self._call.tool.reviewed and is_approved(context)

    async def wait_before_timeout(self, context: ToolContext[Any]) -> None:
        """Wait in the agent's start hook, for a tool whose timeout must not count the wait."""
        if not self._waited:
            await asyncio.sleep(0)  # for a resumed turn's other calls to check in before it starts
            await self._wait(context)
            # If another hook raises, nothing tells us, and the call would keep its claims.
            self._timer = asyncio.get_running_loop().call_later(ARRIVAL_TIMEOUT, self._give_up)

    def _give_up(self, _: object = None) -> None:
        if not self.running and self._call.answer is None:
            self._turn.abandon(self._call)

    async def guard_input(self, run: Guard, data: ToolInputGuardrailData) -> Any:
        """Run an input guardrail for the SDK, once the arguments are those that would run."""
        context, call = data.context, self._call
        if not self._waited:
            task = asyncio.current_task()
            assert task is not None
            task.add_done_callback(self._give_up)
            await self._wait(context)
            if self._handover is not None and self._handover.arguments is not None:
                self._guarded = await self._resolve(context, self._handover.arguments)
        if (call.references or call.edited) and not self._guarded:
            return ToolGuardrailFunctionOutput.allow()  # it will not run, or `_attempt` guards it
        verdict = await run(data)
        if verdict.behavior["type"] == "reject_content":
            self.running = True
            if self._handover is not None:
                self._handover.drop(verdict.behavior["message"])
            else:
                self._turn.abandon(call, alone=True)
        return verdict

    async def _resolve(self, context: ToolContext[Any], arguments: dict[str, Any]) -> bool:
        """Put resolved arguments in the context. Returns whether they may run unasked."""
        context.tool_arguments = text = json.dumps(arguments, ensure_ascii=False)
        call = self._call
        if not call.tool.reviewed or call.approved or self._tool is None:
            return True
        return not await sdk.needs_approval(without_views(self._tool), context, text, call.call.id)

    async def invoke(self, tool: FunctionTool, context: ToolContext[Any], arguments: str) -> Any:
        """Run the tool when its turn comes, and give what the SDK is to take as its output."""
        self.running, self._tool = True, tool
        if self._timer is not None:
            self._timer.cancel()
        if not self._waited:
            self._note_approval(context)
        attempt = partial(self._attempt, tool, context, arguments)
        timed = tool.timeout_seconds is not None
        answer = await self._turn.run(self._call, attempt, timed=timed)
        if answer.text is None:
            return answer.own_output()
        await sdk.excuse_from_output_schema(tool, context)
        return answer.text

    async def _attempt(
        self,
        tool: FunctionTool,
        context: ToolContext[Any],
        arguments: str,
        resolved: dict[str, Any] | None,
        item: bool,
    ) -> Reply:
        if self.refused is not None:
            return await _refuse(tool, context, refusal(self.refused))
        if resolved is not None:
            context = copy(context) if item else context
            if not self._guarded and (stop := await self._check(tool, context, resolved)):
                return stop
            arguments = context.tool_arguments
        output, failure = await sdk.invoke(tool, context, arguments)
        if sdk.nested_run_waits(context):
            return Reply(output, paused=True)
        if failure is not None:
            # The SDK keeps an exception's text from the model, and so must we.
            cause = as_tool_error(failure)
            told = ToolError(str(output), retryable=cause.retryable, retry_after=cause.retry_after)
            return Reply(output, failure=told)
        if self._call.position < len(self._turn.calls):
            output = snapshot(output)  # a later call may start before the SDK has made it text
        options = self._call.tool.options
        if item or self._call.referenced or options.get("cache") or options.get("untrusted"):
            return await self._guard_early(tool, context, output, item)
        return Reply(output, _value(output))

    async def _check(
        self, tool: FunctionTool, context: ToolContext[Any], resolved: dict[str, Any]
    ) -> Reply | None:
        """Apply the approval rule and input guardrails to arguments that the SDK has not seen."""
        if not await self._resolve(context, resolved):
            return await _refuse(tool, context, refusal(_NEEDS_APPROVAL))
        agent: Any = context.agent
        for guardrail in tool.tool_input_guardrails or ():
            verdict = await without_views(guardrail).run(ToolInputGuardrailData(context, agent))
            if verdict.behavior["type"] == "raise_exception":
                raise ToolInputGuardrailTripwireTriggered(guardrail, verdict)
            if verdict.behavior["type"] == "reject_content":
                return await _refuse(tool, context, verdict.behavior["message"])
        return None

    async def _guard_early(
        self, tool: FunctionTool, context: ToolContext[Any], output: Any, item: bool
    ) -> Reply:
        """Run the output guardrails now, before a reference or the cache takes what they block."""
        agent: Any = context.agent
        for guardrail in tool.tool_output_guardrails or ():
            data = ToolOutputGuardrailData(context, agent, output)
            verdict = await without_views(guardrail).run(data)
            blocks = verdict.behavior["type"] != "allow"
            if blocks or not item:
                self._verdicts[id(guardrail)] = verdict
            if blocks:
                return Reply(output, failure="A guardrail withheld its output.")
        return Reply(output, _value(output))

    async def guard_output(self, guardrail: object, run: Guard, data: Any) -> Any:
        """Run an output guardrail for the SDK, unless it has given its verdict already."""
        return self._verdicts.pop(id(guardrail), None) or await run(data)


def is_approved(context: ToolContext[Any]) -> bool:
    """Whether a person has approved the call, or all calls to its tool."""
    name, namespace = context.tool_name, context.tool_namespace
    return bool(context.get_approval_status(name, context.tool_call_id, tool_namespace=namespace))


async def _refuse(tool: FunctionTool, context: ToolContext[Any], text: str) -> Reply:
    await sdk.excuse_from_output_schema(tool, context)
    return Reply(text, failure=text)


def _value(output: Any) -> Any:
    if isinstance(output, ToolOutputText):
        return output.text
    is_text = isinstance(output, dict) and output.keys() == {"type", "text"}
    return output["text"] if is_text and output["type"] == "text" else output
