r"""A FastAPI support service: one orchestrator for all requests and tenants.

    pip install fastapi uvicorn
    python examples/support_service.py

    curl -N localhost:8000/chat -H 'Authorization: Bearer acme-customer' \
        --json '{"text": "Where is order 1001? I want a refund."}'
    curl localhost:8000/approvals -H 'Authorization: Bearer acme-supervisor'
    curl localhost:8000/approvals/BATCH -H 'Authorization: Bearer acme-supervisor' \
        --json '{"position": 3, "approved": true}'

The model is scripted, the carrier's latency is simulated and the tokens are fixed, so this needs no
key or network. Replace `ask_model`, `authenticate` and `ORDERS` with your own.
"""

import asyncio
import json
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, FastAPI, HTTPException
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import BaseModel, Field

from toolweave import Caller, Context, Decision, Event, Limit, Orchestrator, ToolError, tool
from toolweave_adapters import OpenAIChat, Turn

TOKENS = {
    "acme-customer": Caller("customer", {"refund"}, tenant="acme"),
    "acme-supervisor": Caller("supervisor", {"approve"}, tenant="acme"),
    "globex-customer": Caller("customer", {"refund"}, tenant="globex"),
    "globex-supervisor": Caller("supervisor", {"approve"}, tenant="globex"),
}
ORDERS = {
    "acme": {1001: {"total": 40, "tracking_no": "AC-7", "refunded": 0}},
    "globex": {1001: {"total": 95, "tracking_no": "GX-2", "refunded": 0}},
}


@dataclass
class Desk:
    """The per-request `deps`. It reaches one tenant's orders, whatever the model asks for."""

    orders: dict[int, dict[str, Any]]

    def order(self, order_id: int) -> dict[str, Any]:
        if order_id not in self.orders:
            raise ToolError(f"There is no order {order_id}.", suggestion="Ask for the number.")
        return self.orders[order_id]


# Each tenant has its own account with the carrier, so a busy one slows nobody else.
carrier = Limit(rate=5, per=1.0, by="{caller.tenant}", max_wait=10)


@tool(reads="order:{caller.tenant}/{order_id}")
async def get_order(order_id: int, context: Context) -> dict[str, Any]:
    """An order's total, tracking number and refunded amount."""
    return dict(context.deps.order(order_id))


@tool(reads=[], limit=carrier, timeout=5)
async def track_parcel(tracking_no: str) -> str:
    """Where the carrier last saw a parcel."""
    await asyncio.sleep(0.05)
    return f"{tracking_no} is at the depot"


@tool(writes="order:{caller.tenant}/{order_id}", scopes="refund")
async def refund_order(order_id: int, amount: Annotated[int, Field(gt=0)], context: Context) -> str:
    """Give back some or all of an order's total."""
    order = context.deps.order(order_id)
    if order["refunded"] + amount > order["total"]:
        raise ToolError(f"Only {order['total'] - order['refunded']} is left to refund.")
    order["refunded"] += amount
    return f"refunded {amount}"


# With several workers, pass `journal=SQLiteJournal(path)` and keep `paused` in your database.
chat = OpenAIChat(Orchestrator([get_order, track_parcel, refund_order]))
paused: dict[str, tuple[Caller, Turn]] = {}
app = FastAPI(title="Support")


async def ask_model(text: str, tools: list[Any]) -> dict[str, Any]:
    """Stands in for `await client.chat.completions.create(messages=..., tools=tools)`."""
    if not (number := re.search(r"\d{1,9}", text)):
        return {"role": "assistant", "content": "Which order is this about?"}
    order = {"order_id": int(number[0])}
    calls = [("get_order", order), ("track_parcel", {"tracking_no": "{{call:1.tracking_no}}"})]
    if "refund" in text.lower():
        calls.append(("refund_order", {**order, "amount": "{{call:1.total}}"}))
    entries = [
        {"id": f"call_{position}", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for position, (name, arguments) in enumerate(calls, 1)
    ]
    return {"role": "assistant", "tool_calls": entries}


def authenticate(bearer: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> Caller:
    if bearer.credentials not in TOKENS:
        raise HTTPException(401, "Unknown token.")
    return TOKENS[bearer.credentials]


User = Annotated[Caller, Depends(authenticate)]


def supervisor(caller: User) -> Caller:
    if "approve" not in caller.scopes:
        raise HTTPException(403, "Only a supervisor can see or decide approvals.")
    return caller


def open_desk(caller: User) -> Desk:
    return Desk(ORDERS[caller.tenant])


Supervisor = Annotated[Caller, Depends(supervisor)]
RequestDesk = Annotated[Desk, Depends(open_desk)]


class Message(BaseModel):
    text: str


class Verdict(BaseModel):
    position: int
    approved: bool
    message: str | None = None


def describe(turn: Turn) -> dict[str, Any]:
    pending = [
        {"position": one.position, "tool": one.name, "arguments": one.arguments}
        for one in turn.pending
    ]
    return {"batch": turn.results.id, "pending": pending, "messages": turn.messages}


@app.post("/chat", response_class=EventSourceResponse)
async def converse(
    message: Message, caller: User, desk: RequestDesk
) -> AsyncIterator[ServerSentEvent]:
    """Streams `started` and `finished` for each call, then `turn`. Hanging up cancels the batch."""
    response = await ask_model(message.text, chat.tools())
    async with chat.start(response, caller=caller, deps=desk, prompt=message.text) as batch:
        async for event in batch:
            if isinstance(event, Event):
                data = {"position": event.position, "tool": event.name}
                if (result := event.result) is not None:
                    data |= {"error": result.error and result.error.code, "waited": result.waited}
                yield ServerSentEvent(event=event.kind, data=data)
    if batch.turn.pending:
        paused[batch.turn.results.id] = caller, batch.turn
    yield ServerSentEvent(event="turn", data=describe(batch.turn))


@app.get("/approvals")
async def list_approvals(who: Supervisor) -> list[dict[str, Any]]:
    mine = (turn for asker, turn in paused.values() if asker.tenant == who.tenant)
    return [describe(turn) for turn in mine if turn.pending]


@app.post("/approvals/{batch_id}")
async def decide(
    batch_id: str, verdict: Verdict, who: Supervisor, desk: RequestDesk
) -> dict[str, Any]:
    """Finishes the paused turn. Sent twice, it gives the same answer and refunds once."""
    asker, _ = paused.get(batch_id, (None, None))
    if asker is None or asker.tenant != who.tenant:
        raise HTTPException(404, "No such batch.")
    decision = Decision(verdict.approved, by=who.id, message=verdict.message)
    try:
        # The batch goes on as the customer who asked. The supervisor only decides.
        turn = await chat.resume(batch_id, {verdict.position: decision}, caller=asker, deps=desk)
    except LookupError:
        paused.pop(batch_id, None)
        raise HTTPException(410, "The request has expired.") from None
    except ValueError as error:
        raise HTTPException(422, str(error)) from None
    paused[batch_id] = asker, turn
    return describe(turn)


if __name__ == "__main__":
    import uvicorn

    uvicorn.run(app, host="127.0.0.1", port=8000)
