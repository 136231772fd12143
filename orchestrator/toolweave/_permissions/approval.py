"""Asking a person about a call, and which of their answers stand.

Rules for the answers to a paused batch:

1. The first answer to a request stands, so that a repeated `resume` changes nothing.
2. An approval can be taken back, but only while its call has not begun.
3. An answer that comes after the request has expired is a denial.
4. A position alone approves an `[each]` call only while just one of its items waits. A loop that
   keys its answers by position would otherwise approve every item with the last one's answer.
"""

import inspect
from ast import literal_eval
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import anyio.to_thread

from .._base.calls import Error
from .._base.requests import Approver, Decision, Decisions, Request
from .._loop.backend import current_runtime
from .._planning.records import BatchInfo, CallRecord
from .._planning.redaction import revealed
from .policy import FINAL, request_for

PAUSED = Error(
    "needs_approval",
    "Not run yet: it needs a person's approval.",
    False,
    "Do not call it again. Tell the user that it awaits approval.",
)
EXPIRED = Decision(False, None, "The request for approval expired.")
CHANGED = Decision(False, None, "Its arguments or its rules changed while the batch was paused.")
UNOBTAINED = Decision(False, None, "Approval could not be obtained.")


class Paused(Exception):
    """Raised by a driver's approver or tool: the call waits for a person, and the driver holds it.

    The call is answered `needs_approval`, and those behind it are skipped for now. The batch
    stores nothing, so it is the driver that runs them later.
    """


async def ask(approve: Approver, request: Request) -> Decision:
    """Call an approver. A sync one runs in a thread, since it may wait on a person."""
    answer: Any
    if inspect.iscoroutinefunction(approve):
        answer = approve(request)
    else:
        answer = await anyio.to_thread.run_sync(
            approve, request, abandon_on_cancel=True, limiter=current_runtime().unlimited
        )
    if inspect.isawaitable(answer):
        answer = await answer
    # Only a plain yes counts: the text "no" is true too.
    return answer if isinstance(answer, Decision) else Decision(answer is True)


async def obtain_decision(approve: Approver, batch: BatchInfo, call: CallRecord) -> Decision:
    """The approver's decision on the call. If the approver fails, that is a denial."""
    try:
        request = request_for(batch, call)
        shown = revealed(request.arguments)
        decision = await ask(approve, request)
        # Lists and mappings refuse a change at once. A model's fields can only be checked after.
        if decision.arguments is None and revealed(request.arguments) != shown:
            raise TypeError(
                "it changed the arguments in place; return Decision(True, arguments=...)"
            )
    except Paused:
        raise
    except Exception as error:
        batch.complain("hook_failed", error, hook="approve", tool=call.job.name)
        return UNOBTAINED
    return decision


def denial(decision: Decision) -> Error | None:
    """What the model is told of a call with this decision, unless it is approved."""
    if decision.approved is True:
        return None
    message = f"Not run: approval was denied. {decision.message or ''}".strip()
    return Error("denied", message, False, FINAL)


class Asked(NamedTuple):
    """Where a paused call's request stands.

    Attributes:
        expires: The Unix time after which it can no longer be approved.
        decision: The answer so far, if any.
        begun: Whether the call has started.
    """

    expires: float
    decision: Decision | None
    begun: bool


def read_key(key: Any) -> Any:
    """A `Request.key`, which may have been through a form, as `str(key)` or `json.dumps(key)`."""
    if type(key) is str and key.startswith(("(", "[", '"')) and len(key) < 1000:
        with suppress(ValueError, SyntaxError, TypeError):
            return literal_eval(key.replace("[", "(").replace("]", ")"))
    return key


def by_place(decisions: Decisions) -> list[tuple[str, Decision]]:
    """Each decision with its call's place, such as `3` or `3.0`.

    Raises:
        TypeError: One is not True, False or a `Decision`.
    """
    placed = []
    for written, given in decisions.items():
        key = read_key(written)
        if type(given.approved if isinstance(given, Decision) else given) is not bool:
            raise TypeError(f"the decision on call {key} must be True, False or a Decision")
        place = ".".join(map(str, key)) if type(key) is tuple else str(key)
        placed.append((place, given if isinstance(given, Decision) else Decision(given)))
    return placed


def standing(
    placed: Sequence[tuple[str, Decision]], asked: Mapping[str, Asked], now: float
) -> dict[str, Decision]:
    """The decisions to store, by place, under the rules at the top of this module.

    Raises:
        ValueError: One is on a call that did not ask, or would approve several items.
    """
    items: dict[str, list[str]] = {}
    for place in asked:
        items.setdefault(place.partition(".")[0], []).append(place)
    given: dict[str, Decision] = {}
    # An answer for one item comes last, to override one for the whole call.
    for place, decision in sorted(placed, key=lambda pair: "." in pair[0]):
        places = [place] if place in asked else items.get(place)
        if places is None:
            raise ValueError(f"call {place} of this batch did not ask for approval")
        if decision.approved and sum(asked[one].decision is None for one in places) > 1:
            raise ValueError(
                f"call {place} has several items that wait for approval; key each decision by "
                "`request.key`, not by the position"
            )
        given |= dict.fromkeys(places, decision)
    made = {}
    for place, decision in given.items():
        expires, earlier, begun = asked[place]
        if earlier is None:
            made[place] = EXPIRED if now > expires else decision
        elif earlier.approved and not decision.approved and not begun:
            made[place] = decision
    return made
