"""The tools that the tests of every framework share."""

import json
import time

DECLARE = {
    "get_order": {"reads": "order:{order}"},
    "refund": {"writes": "order:{order}"},
    "append": {"writes": "note:{name}"},
    "read": {"reads": "note:{name}"},
}


class Shop:
    def __init__(self):
        self.notes, self.log = {}, []
        self.tools = [self.get_order, self.refund, self.append, self.read, self.fail]

    def get_order(self, order: int) -> dict:
        self.log.append(f"get {order}")
        return {"id": order, "cents": 1250, "lines": [1, 2, 3]}

    def refund(self, order: int, cents: int) -> str:
        self.log.append(f"refund {order} {cents!r}")
        return f"refunded {cents}"

    def append(self, name: str, text: str) -> str:
        before = self.notes.get(name, "")
        time.sleep(0.03)
        self.notes[name] = before + text
        return "ok"

    def read(self, name: str) -> str:
        return self.notes.get(name, "empty")

    def fail(self, cents: int) -> str:
        """Every framework answers a call to this that lacks its argument."""
        raise OSError("the disk is full")


def append(text, name="a"):
    return "append", {"name": name, "text": text}


def code(text):
    return json.loads(text)["error"]


def double(n: int) -> int:
    return 2 * n
