"""Finds the turn that a call belongs to, as the SDK takes the call up."""

import weakref
from collections.abc import Mapping
from typing import Any

from agents import FunctionTool, ModelResponse, RunContextWrapper
from agents.tool_context import ToolContext

from toolweave import Call

from ..calls import Status, TurnCall
from ..declared import DeclaredTool
from ..task_turn import InPlaceTurn
from ..toolbox import Toolbox
from . import history, sdk

Offered = Mapping[str, tuple[FunctionTool, DeclaredTool]]
"""The function tools of one request to the model, by name."""

_STEPS: weakref.WeakKeyDictionary[RunContextWrapper[Any], "Step"] = weakref.WeakKeyDictionary()
_BY_ITEM: weakref.WeakValueDictionary[int, "Step"] = weakref.WeakValueDictionary()
_RESUMED: dict[int, dict[int, InPlaceTurn]] = {}


class Step:
    """The function calls of one response.

    Attributes:
        tools: Those that the model was offered, by name.
        asked: The ids of the calls that the SDK is putting to a person.
    """

    def __init__(
        self,
        toolbox: Toolbox,
        offered: Offered,
        context: RunContextWrapper[Any],
        response: ModelResponse,
    ) -> None:
        self.tools = tools = {name: pair[0] for name, pair in offered.items()}
        declared = {name: pair[1] for name, pair in offered.items()}
        # Holding the items keeps their ids from being reused.
        self._items = items = [one for one in response.output if one.type == "function_call"]
        written = [Call(one.call_id, _name_of(one), one.arguments) for one in items]
        self.turn = turn = InPlaceTurn(toolbox, written, context.context, tools=declared)
        if context in history.DISTRUSTED:
            turn.distrust()
        self.asked: set[str] = set()
        self._calls: dict[str, TurnCall] = {}
        self._seen: set[TurnCall] = set()
        self._passed = 0
        for item, call in zip(items, turn.calls, strict=True):
            _BY_ITEM[id(item)] = self
            tool = tools.get(call.call.name)
            # A handoff, a tool that is not there, or an id again: the SDK sees to those itself.
            if tool is None or self._calls.setdefault(item.call_id, call) is not call:
                turn.settle(call, Status.ELSEWHERE)
            elif call.tool.reviewed and sdk.asks_without_rule(item.arguments):
                turn.settle(call, Status.PENDING)
                self.asked.add(item.call_id)
        _STEPS[context] = self

    @staticmethod
    def of_run(context: RunContextWrapper[Any]) -> "Step | None":
        """The latest step of the run that has this context."""
        return _STEPS.get(context)

    @staticmethod
    def of_call(context: ToolContext[Any]) -> "Step | None":
        """The step of the call that has this context, unless its run has been resumed since."""
        return _BY_ITEM.get(id(context.tool_call))

    @staticmethod
    def forget(context: RunContextWrapper[Any]) -> None:
        """The run is about to ask for another response, or to resume."""
        if (step := _STEPS.pop(context, None)) is not None:
            step.turn.halt()
            for item in step._items:
                _BY_ITEM.pop(id(item), None)

    def find(self, call_id: str, tool: FunctionTool | None = None) -> TurnCall | None:
        """The call with this id, if it is to `tool` and has not been put to a person."""
        call = self._calls.get(call_id)
        if call is None or call_id in self.asked:
            return None
        if tool is not None and vars(self.tools[call.call.name]) is not vars(tool):
            return None
        self._seen.add(call)
        return call

    def reached(self, call: TurnCall) -> None:
        """The SDK takes calls up in order, so it has dropped those before this that we missed."""
        for earlier in self.turn.calls[self._passed : call.position]:
            if earlier not in self._seen:
                # It was refused for good, or the SDK has its result from an earlier response.
                self.turn.settle(
                    earlier, Status.DENIED if earlier.tool.reviewed else Status.ELSEWHERE
                )
        self._passed = max(self._passed, call.position)


def resumed_call(toolbox: Toolbox, context: ToolContext[Any]) -> tuple[InPlaceTurn, TurnCall]:
    """Place a call of a resumed run, which has no response to announce its calls.

    They form a turn in the order in which the SDK takes them up. One that comes too late for that
    turn starts another, which follows it.
    """
    # A tool's context is made for the call, but all of a run's share its usage.
    if (turns := _RESUMED.get(id(context.usage))) is None:
        turns = _RESUMED[id(context.usage)] = {}
        weakref.finalize(context.usage, _RESUMED.pop, id(context.usage), None)
    call = Call(context.tool_call_id, context.qualified_tool_name, context.tool_arguments)
    turn = before = turns.get(id(context.agent))
    is_repeat = turn is not None and any(one.call.id == call.id for one in turn.calls)
    if turn is None or turn.started or is_repeat:
        turn = turns[id(context.agent)] = InPlaceTurn(
            toolbox, (), context.context, references=False
        )
        turn.after = before if before is not None and (before.started or before.after) else None
    return turn, turn.add(call)


def _name_of(item: Any) -> str:
    is_bare = item.namespace in (None, "", item.name)
    return item.name if is_bare else f"{item.namespace}.{item.name}"
