"""The scripts that `peers.scripts` times, their tools, and the loop that serves one side's runs.

This runs in both sides' environments, so it imports nothing outside the standard library.
"""

import asyncio
import json
import resource
import sys
import time
from collections.abc import Awaitable, Callable, Iterator

# Awaited, with keyword arguments, because `CodeMode` takes no other style.
TIMED = {
    "Loop of 10, dependent step": """
for n in range(10):
    order = await get_order(id=n)
    print(await get_customer(id=order["customer"]))
""",
    "The same in a helper function": """
async def customer_of(n: int):
    order = await get_order(id=n)
    return await get_customer(id=order["customer"])

for n in range(10):
    print(await customer_of(n))
""",
    "The same with a hand-written `gather`": """
import asyncio
orders = await asyncio.gather(*[get_order(id=n) for n in range(10)])
print(await asyncio.gather(*[get_customer(id=order["customer"]) for order in orders]))
""",
}
COUNTED = {
    "Loop": "for n in range({calls}):\n    await get_customer(id=n)\n",
    "Chain": "n = 0\nfor _ in range({calls}):\n    n = await get_customer(id=n)\n",
    "Gather": "import asyncio\n"
    "x = await asyncio.gather(*[get_customer(id=n) for n in range({calls})])",
}
EDITS = """
import asyncio
await asyncio.gather(append(path="a", text="x"), append(path="a", text="y"))
"""


class Shop:
    """Each call sleeps for `seconds`.

    Attributes:
        slept: How long each call did sleep, which is a little longer.
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        self.slept: list[float] = []
        self.text = ""

    async def get_order(self, id: int) -> dict[str, int]:
        return {"customer": await self.get_customer(id) + 100}

    async def get_customer(self, id: int) -> int:
        began = time.perf_counter()
        await asyncio.sleep(self.seconds)
        self.slept.append(time.perf_counter() - began)
        return id + 1

    async def append(self, path: str, text: str) -> str:
        before = self.text
        await self.get_customer(0)
        self.text = before + text
        return self.text


def pieces(code: str) -> Iterator[str]:
    """The arguments of the model's call, as a stream gives them."""
    text = json.dumps({"code": code})
    return (text[start : start + 20] for start in range(0, len(text), 20))


async def serve(shop: Shop, run: Callable[[str], Awaitable[object]]) -> None:
    """Run the script on each line of standard input, and print what it cost."""
    for line in sys.stdin:
        code, shop.seconds = json.loads(line)
        shop.slept, shop.text = [], ""
        began, cpu, children = time.perf_counter(), time.process_time(), cpu_of_children()
        await run(code)
        figures = {
            "seconds": time.perf_counter() - began,
            "cpu": time.process_time() - cpu,
            "workers": cpu_of_children() - children,
            "calls": len(shop.slept),
            "sleep": min(shop.slept, default=0.0),
            "text": shop.text,
        }
        print(json.dumps(figures), flush=True)


def cpu_of_children() -> float:
    """Both sides end their Monty processes with each run, so these have been waited for."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
