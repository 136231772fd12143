"""The policy and the approver of a turn's batch, which put the framework's approval beside ours.

The framework's rules decide what a person is asked. The batch still has to know of such calls, to
keep later ones behind them, so the policy here says "ask" for them and the approver answers for
the framework. Everything else goes on to the application's own policy and approver.
"""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace

from toolweave import Decision, Request, Ruling
from toolweave.lowlevel import Paused, ask, consult, read_only_arguments

from .calls import Status, TurnCall
from .toolbox import Toolbox

ONE_BY_ONE = "Write one call for each element instead of [each]."
_FRAMEWORK_DECIDES = "The application decides on it."


class Permissions:
    """The two hooks for the batch of these calls."""

    def __init__(self, toolbox: Toolbox, calls: Sequence[TurnCall]) -> None:
        self._toolbox, self._settings, self._calls = toolbox, toolbox.settings, calls

    @property
    def needs_policy(self) -> bool:
        """A policy costs a task for each call, so most turns go without."""
        return self._settings.policy is not None or any(map(_framework_asks, self._calls))

    async def policy(self, request: Request) -> Ruling:
        """The application's ruling, or "ask" for an allowed call that the framework may review."""
        call = self._calls[request.position - 1]
        if (own := self._settings.policy) is not None:
            verdict, reason = await consult(own, _typed(call, request))
            if verdict != "allow":
                return "ask" if verdict == "ask" else "deny", reason or ""
        return ("ask", _FRAMEWORK_DECIDES) if _framework_asks(call) else "allow"

    async def approve(self, request: Request) -> Decision:
        """The decision on a call whose turn has come.

        Raises:
            Paused: The framework will put the call to a person.
        """
        call = self._calls[request.position - 1]
        if call.status is Status.PENDING:
            if request.item is not None:
                return Decision(False, None, ONE_BY_ONE)
            call.resolved = call.resolve(request.arguments) or dict(call.written)
            raise Paused
        if call.approved or request.reason == _FRAMEWORK_DECIDES:
            return Decision(True)
        if self._settings.approve is None:
            self._toolbox.mention_denied(call.tool.name)
        decision = await ask(self._settings.approve or nobody, _typed(call, request))
        call.edited = call.edited or (decision.approved and decision.arguments is not None)
        return decision


async def nobody(request: Request) -> Decision:
    """The approver of an orchestrator that has none. A framework cannot resume a paused batch."""
    return Decision(False, None, f"{request.reason} Nobody is here to approve it.")


def _framework_asks(call: TurnCall) -> bool:
    return call.tool.reviewed or call.approved or call.status is Status.PENDING


def _typed(call: TurnCall, request: Request) -> Request:
    """The request with its arguments in the types that the framework's tool will get."""
    typed = call.tool.typed(deepcopy(request.arguments))  # a copy is made of plain dicts and lists
    masked = request.masked
    hides = masked != request.arguments
    return replace(request, arguments=read_only_arguments(typed, masked if hides else None))
