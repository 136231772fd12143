r"""A FastAPI support service: one orchestrator for all tenants, and a database session per call.

    pip install fastapi sqlalchemy uvicorn
    python examples/support_service.py

    curl -N localhost:8000/chat -H 'Authorization: Bearer acme-customer' \
        --json '{"text": "Where is order 1001? I want a refund."}'
    curl localhost:8000/approvals -H 'Authorization: Bearer acme-supervisor'
    curl localhost:8000/approvals/BATCH -H 'Authorization: Bearer acme-supervisor' \
        --json '{"key": "KEY", "approved": true}'

To check what its tools declare, in the folder `examples`:

    toolweave check support_turns.jsonl --tools support_service --deps support_service:desk \
        --reset support_service:reset --state support_service:state --tenant acme --scope refund

The model is scripted, the carrier's latency is simulated, the tokens are fixed and the database is
temporary, so this needs no key or network. Replace `ask_model`, `authenticate` and `engine`.
"""

import asyncio
import json
import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from typing import Annotated, Any

from fastapi import Depends, FastAPI, HTTPException
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import BaseModel, Field
from sqlalchemy import create_engine, select
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, sessionmaker

from toolweave import (
    Caller,
    Context,
    Decision,
    Event,
    Limit,
    Orchestrator,
    Request,
    ToolError,
    tool,
)
from toolweave_adapters import OpenAIChat, Turn

TOKENS = {
    "acme-customer": Caller("customer", {"refund"}, tenant="acme"),
    "acme-supervisor": Caller("supervisor", {"approve"}, tenant="acme"),
    "globex-customer": Caller("customer", {"refund"}, tenant="globex"),
    "globex-supervisor": Caller("supervisor", {"approve"}, tenant="globex"),
}


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"

    tenant: Mapped[str] = mapped_column(primary_key=True)
    id: Mapped[int] = mapped_column(primary_key=True)
    total: Mapped[int]
    tracking_no: Mapped[str]
    refunded: Mapped[int] = mapped_column(default=0)
    note: Mapped[str] = mapped_column(default="")


@dataclass
class Desk:
    """The `deps` of every batch. Calls overlap, so it holds a way to make sessions, and not one."""

    sessions: sessionmaker[Session]


folder = TemporaryDirectory()
engine = create_engine(f"sqlite:///{folder.name}/support.db", connect_args={"timeout": 30})
desk = Desk(sessionmaker(engine))


def reset() -> None:
    """Fill the database with the sample orders, and nothing else."""
    Base.metadata.drop_all(engine)
    Base.metadata.create_all(engine)
    with desk.sessions.begin() as db:
        db.add(Order(tenant="acme", id=1001, total=40, tracking_no="AC-7"))
        db.add(Order(tenant="acme", id=1002, total=15, tracking_no="AC-8"))
        db.add(Order(tenant="globex", id=1001, total=95, tracking_no="GX-2"))


def state() -> dict[str, Any]:
    """All the data, for `toolweave check`."""
    with desk.sessions() as db:
        return {f"{one.tenant}/{one.id}": fields_of(one) for one in db.scalars(select(Order))}


reset()


def session(context: Context[Desk]) -> Iterator[Session]:
    with context.deps.sessions.begin() as db:  # commits, or rolls back if the tool raised
        yield db


Database = Annotated[Session, Depends(session)]


def find_order(db: Session, context: Context[Desk], order_id: int) -> Order:
    """Only among the caller's tenant's orders, whatever the model asks for."""
    if (order := db.get(Order, (context.caller.tenant, order_id))) is None:
        raise ToolError(f"There is no order {order_id}.", suggestion="Ask for the number.")
    return order


def fields_of(order: Order) -> dict[str, Any]:
    return {name: getattr(order, name) for name in ("total", "tracking_no", "refunded", "note")}


# Each tenant has its own account with the carrier, so a busy one slows nobody else.
carrier = Limit(rate=5, per=1.0, by="{caller.tenant}", max_wait=10)


@tool(reads="order:{caller.tenant}/{order_id}")
def get_order(order_id: int, db: Database, context: Context[Desk]) -> dict[str, Any]:
    """An order's total, tracking number, refunded amount and note."""
    return fields_of(find_order(db, context, order_id))


@tool(reads=[], limit=carrier, timeout=5)
async def track_parcel(tracking_no: str) -> str:
    """Where the carrier last saw a parcel."""
    await asyncio.sleep(0.05)
    return f"{tracking_no} is at the depot"


@tool(writes="order:{caller.tenant}/{order_id}", confirm=False)
def add_note(order_id: int, text: str, db: Database, context: Context[Desk]) -> str:
    """Add a line to the note that staff keep on an order."""
    find_order(db, context, order_id).note += f"{text}\n"
    return "noted"


@tool(writes="order:{caller.tenant}/{order_id}", scopes="refund")
def refund_order(
    order_id: int, amount: Annotated[int, Field(gt=0)], db: Database, context: Context[Desk]
) -> str:
    """Give back some or all of an order's total."""
    order = find_order(db, context, order_id)
    if order.refunded + amount > order.total:
        raise ToolError(f"Only {order.total - order.refunded} is left to refund.")
    order.refunded += amount
    return f"refunded {amount}"


async def log_call(request: Request, call_next: Callable[[], Awaitable[Any]]) -> Any:
    logging.getLogger("support").info(
        "%s %s %r", request.caller.tenant, request.name, request.masked
    )
    return await call_next()


# With several workers, pass `journal=SQLiteJournal(path)`, so that any of them can resume a turn.
orchestrator = Orchestrator(
    [get_order, track_parcel, add_note, refund_order], middleware=[log_call]
)
chat = OpenAIChat(orchestrator)
app = FastAPI(title="Support")


async def ask_model(text: str, tools: list[Any]) -> dict[str, Any]:
    """Stands in for `await client.chat.completions.create(messages=..., tools=tools)`."""
    if not (numbers := [int(one) for one in re.findall(r"\d{1,9}", text)]):
        return {"role": "assistant", "content": "Which order is this about?"}
    order = {"order_id": numbers[0]}
    calls = [("get_order", order), ("track_parcel", {"tracking_no": "{{call:1.tracking_no}}"})]
    if "damaged" in text.lower():
        calls += [("add_note", {"order_id": one, "text": "Damaged."}) for one in numbers]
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


Supervisor = Annotated[Caller, Depends(supervisor)]


class Message(BaseModel):
    text: str


class Verdict(BaseModel):
    key: str
    approved: bool
    message: str | None = None
    arguments: dict[str, Any] | None = None
    """To approve something other than what was asked for, such as a smaller amount."""


def show(request: Request) -> dict[str, Any]:
    # `masked` has no secrets in it. A key is opaque, so it travels as text and is matched as text.
    where = {"batch": request.batch_id, "key": str(request.key)}
    return {**where, "tool": request.name, "arguments": request.masked}


def describe(turn: Turn) -> dict[str, Any]:
    return {"pending": [show(one) for one in turn.pending], "messages": turn.messages}


async def waiting_for(who: Caller) -> list[Request]:
    """The requests of the supervisor's own tenant."""
    askers = [one for one in TOKENS.values() if one.tenant == who.tenant]
    return [request for asker in askers for request in await orchestrator.pending(asker)]


@app.post("/chat", response_class=EventSourceResponse)
async def converse(message: Message, caller: User) -> AsyncIterator[ServerSentEvent]:
    """Streams `started` and `finished` for each call, then `turn`. Hanging up cancels the batch."""
    response = await ask_model(message.text, chat.tools())
    async with chat.start(response, caller=caller, deps=desk, prompt=message.text) as batch:
        async for event in batch:
            if isinstance(event, Event):
                data = {"position": event.position, "tool": event.name}
                if (result := event.result) is not None:
                    data |= {"error": result.error and result.error.code, "waited": result.waited}
                yield ServerSentEvent(event=event.kind, data=data)
    yield ServerSentEvent(event="turn", data=describe(batch.turn))


@app.get("/approvals")
async def list_approvals(who: Supervisor) -> list[dict[str, Any]]:
    return [show(request) for request in await waiting_for(who)]


@app.post("/approvals/{batch_id}")
async def decide(batch_id: str, verdict: Verdict, who: Supervisor) -> dict[str, Any]:
    """Finishes the paused turn. Sent twice, it refunds once."""
    waiting = {(one.batch_id, str(one.key)): one for one in await waiting_for(who)}
    if (request := waiting.get((batch_id, verdict.key))) is None:
        raise HTTPException(404, "No such request is waiting.")
    decision = Decision(
        verdict.approved, by=who.id, message=verdict.message, arguments=verdict.arguments
    )
    # The batch goes on as the customer who asked. The supervisor only decides.
    turn = await chat.resume(batch_id, {request.key: decision}, caller=request.caller, deps=desk)
    return describe(turn)


if __name__ == "__main__":
    import uvicorn

    uvicorn.run(app, host="127.0.0.1", port=8000)
