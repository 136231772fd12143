"""A few tools that remember being called."""

from pydantic import BaseModel

from toolweave import Orchestrator, tool


class Order(BaseModel):
    id: int
    tracking_no: str
    items: list[str]


class Shop:
    def __init__(self, *others, **options):
        self.ran = []

        @tool(reads="order:{order_id}")
        async def get_order(order_id: int) -> Order:
            """Look up an order."""
            self.ran.append(("get_order", order_id))
            return Order(id=order_id, tracking_no=f"T{order_id}", items=["pen", "ink"])

        @tool(reads=[])
        async def echo(value: object = None) -> object:
            self.ran.append(("echo", value))
            return value

        @tool(reads=[])
        async def now() -> str:
            self.ran.append(("now",))
            return "noon"

        @tool(writes="note:", confirm=False)
        async def note(text: str = "blank") -> str:
            """Write a note."""
            self.ran.append(("note", text))
            return "noted"

        @tool(writes="order:{order_id}")
        async def refund(order_id: int) -> str:
            """Refund an order."""
            self.ran.append(("refund", order_id))
            return "refunded"

        self.orchestrator = Orchestrator([get_order, echo, now, note, refund, *others], **options)

    @property
    def writes(self):
        return [entry for entry in self.ran if entry[0] in ("note", "refund")]
