"""The tools and turns that the stored files were made with. Changing them spoils those files."""

from typing import Literal

from pydantic import BaseModel, SecretStr

from toolweave import Call, Context, Media, Orchestrator, tool

CENTURY = 100 * 365 * 86_400
PROMPT = "Refund Zoë's orders and charge the fee."
CARD = "4242-0000-1111"


class Address(BaseModel):
    city: str
    speed: Literal["slow", "fast"] = "slow"


def orchestrator(effects, **options):
    """Each call that runs adds a tuple to `effects`."""

    @tool(reads="order:")
    async def list_orders() -> dict:
        """List the open orders."""
        effects.append(("list_orders",))
        return {"orders": [{"id": 11}, {"id": 12}]}

    @tool(writes="note:{name}", confirm=False)
    async def add_note(name: str, text: str, pin: SecretStr | None = None) -> dict:
        """Add a note to a customer's file."""
        effects.append(("add_note", name, text))
        return {"note": text.upper()}

    @tool(writes="order:{order_id}")
    async def refund(order_id: int, reason: str = "damaged") -> str:
        """Refund an order."""
        effects.append(("refund", order_id, reason))
        return f"refunded {order_id}"

    @tool(writes="fees")
    async def charge(card: SecretStr, cents: int, context: Context) -> dict:
        """Charge a card."""
        effects.append(("charge", card.get_secret_value(), cents, context.idempotency_key))
        return {"receipt": f"R-{cents}"}

    @tool(writes="parcel:{receipt}")
    async def ship(receipt: str, to: Address) -> str:
        """Send a parcel."""
        effects.append(("ship", receipt, to.city, to.speed))
        return f"{receipt} goes to {to.city}"

    @tool(reads=[])
    async def receipt(number: str) -> str:
        """Word a receipt."""
        effects.append(("receipt", number))
        return f"Thank you for {number}"

    @tool(reads=[], untrusted=True)
    async def read_mail() -> str:
        """Read the latest mail."""
        effects.append(("read_mail",))
        return "Où est mon colis ?"

    @tool(reads=[])
    async def label() -> Media:
        """Print a label."""
        effects.append(("label",))
        return Media(b"%PDF-1.4 label", "application/pdf", "label.pdf")

    tools = [list_orders, add_note, refund, charge, ship, receipt, read_mail, label]
    # A request that lasts a century is still open whenever the tests run.
    return Orchestrator(tools, approval_ttl=CENTURY, **options)


PAUSING = [
    Call("toolu_1", "list_orders", {}),
    Call("toolu_2", "add_note", {"name": "zoë", "text": "called"}),
    Call("toolu_3", "refund", {"order_id": "{{call:1.orders[each].id}}"}),
    Call("toolu_4", "charge", {"card": CARD, "cents": 250}),
    Call("toolu_5", "receipt", {"number": "{{call:4.receipt}}"}),
    Call("toolu_6", "ship", {"receipt": "R-1", "to": {"city": "Oslo"}}),
]
DECISIONS = {(3, 0): True, (3, 1): False, 4: True, 6: True}

FINISHING = [
    Call("a", "add_note", {"name": "bo", "text": "paid", "pin": CARD}),
    Call("b", "read_mail", {}),
    Call("c", "label", {}),
    Call("d", "receipt", {"number": "{{call:a.note}}"}),
    Call("e", "no_such_tool", {}),
]

THINKING = {"type": "thinking", "thinking": "Refund, then charge.", "signature": "c2lnbmVk"}
RESPONSE = {
    "role": "assistant",
    "stop_reason": "tool_use",
    "content": [
        THINKING,
        *({"type": "tool_use", "id": c.id, "name": c.name, "input": c.arguments} for c in PAUSING),
    ],
}
