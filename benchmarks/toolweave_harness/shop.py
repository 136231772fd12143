"""The demo's tools: a small shop on a real SQLite database and real files.

Each tool sleeps, standing in for the network. `toolweave_harness.shop:tools` gives the tools of a
new shop in a temporary folder, to try other commands on.
"""

import atexit
import sqlite3
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from toolweave import Call, Tool, ToolError, tool

CALLS = [
    Call("paris", "get_weather", {"city": "Paris"}),
    Call("tokyo", "get_weather", {"city": "Tokyo"}),
    Call("lima", "get_weather", {"city": "Lima"}),
    Call("order", "place_order", {"item": "umbrella", "quantity": 2}),
    Call("ship", "ship_order", {"order_id": "{{call:4:place_order.order_id}}"}),
    Call("price", "edit_file", {"path": "shop.txt", "old": "price: 12", "new": "price: 15"}),
    Call("hours", "edit_file", {"path": "shop.txt", "old": "open: 9-17", "new": "open: 8-20"}),
    Call("refund", "refund_order", {"order_id": 1001}),
]

SCRIPT = """\
wet = [city for city in ["Paris", "Tokyo", "Lima"] if get_weather(city)["sky"] == "rain"]
order = place_order("umbrella", len(wet))
print("Rain in", wet, "->", ship_order(order["order_id"]))
"""

_SAMPLE = """
CREATE TABLE weather (city TEXT PRIMARY KEY COLLATE NOCASE, celsius INTEGER, sky TEXT);
INSERT INTO weather VALUES ('Paris', 11, 'rain'), ('Tokyo', 17, 'clear'), ('Lima', 22, 'cloud');
CREATE TABLE orders (id INTEGER PRIMARY KEY, item TEXT, quantity INTEGER, status TEXT);
INSERT INTO orders VALUES (1001, 'kettle', 1, 'delivered');
"""


class Shop:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).resolve()
        (self.folder / "shop.txt").write_text("price: 12\nopen: 9-17\n", encoding="utf-8")
        with self._database() as database:
            database.executescript(_SAMPLE)
        self.tools: list[Tool[..., Any]] = [
            tool(self.get_weather, reads="weather:{city}"),
            tool(self.place_order, writes="stock:{item}", confirm=False),
            tool(self.ship_order, writes="order:{order_id}", confirm=False),
            tool(self.edit_file, writes="file:{path}", root=self.folder, confirm=False),
            tool(self.refund_order, writes="order:{order_id}"),
        ]

    def get_weather(self, city: str) -> dict[str, Any]:
        """Look up the temperature and sky of a city in the shop's sample table.

        Args:
            city: Paris, Tokyo or Lima.
        """
        time.sleep(0.5)
        with self._database() as database:
            row = database.execute("SELECT * FROM weather WHERE city = ?", [city]).fetchone()
        if row is None:
            raise ToolError(f"No weather for {city}.", suggestion="Try Paris, Tokyo or Lima.")
        return dict(row)

    def place_order(self, item: str, quantity: int = 1) -> dict[str, Any]:
        """Place a new order for an item, and return its order_id.

        Args:
            item: What to order, such as "umbrella".
            quantity: How many of it.
        """
        time.sleep(0.2)
        with self._database() as database:
            insert = "INSERT INTO orders VALUES (NULL, ?, ?, 'placed')"
            return {"order_id": database.execute(insert, [item, quantity]).lastrowid}

    def ship_order(self, order_id: int) -> dict[str, Any]:
        """Hand an order that has been placed to the carrier.

        Args:
            order_id: The number that place_order returned.
        """
        time.sleep(0.2)
        return self._move(order_id, "placed", "shipped")

    def refund_order(self, order_id: int) -> dict[str, Any]:
        """Give the customer their money back for a delivered order.

        Args:
            order_id: The number of the order. The sample has 1001.
        """
        time.sleep(0.1)
        return self._move(order_id, "delivered", "refunded")

    def edit_file(self, path: str, old: str, new: str) -> str:
        """Replace a piece of text in one of the shop's files, and return the new contents.

        Args:
            path: The name of the file. The sample has shop.txt.
            old: The exact text to take out.
            new: The text to put in its place.
        """
        file = (self.folder / path).resolve()
        if file.parent != self.folder or file.suffix != ".txt" or not file.is_file():
            raise ToolError(f"The shop has no file {path}.", suggestion="Try shop.txt.")
        text = file.read_text(encoding="utf-8")
        if old not in text:
            raise ToolError(f"{path} does not hold {old!r}.")
        time.sleep(0.15)
        text = text.replace(old, new, 1)
        # Replaced in one step, as a careful editor would. That does not save a concurrent edit.
        with tempfile.NamedTemporaryFile(dir=self.folder, delete=False) as draft:
            draft.write(text.encode())
        Path(draft.name).replace(file)
        return text

    def statuses(self) -> dict[str, str]:
        """By item, the status of its order."""
        with self._database() as database:
            return dict(database.execute("SELECT item, status FROM orders").fetchall())

    def _move(self, order_id: int, before: str, after: str) -> dict[str, Any]:
        with self._database() as database:
            update = "UPDATE orders SET status = ? WHERE id = ? AND status = ?"
            if not database.execute(update, [after, order_id, before]).rowcount:
                raise ToolError(f"There is no {before} order {order_id}.")
        return {"order_id": order_id, "status": after}

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        with closing(sqlite3.connect(self.folder / "shop.db")) as database, database:
            database.row_factory = sqlite3.Row
            yield database


@cache
def _temporary() -> Shop:
    folder = tempfile.TemporaryDirectory(prefix="toolweave-shop-")
    atexit.register(folder.cleanup)
    return Shop(folder.name)


def __getattr__(name: str) -> Any:
    # On demand, so that importing this module makes no folder.
    if name == "tools":
        return _temporary().tools
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
