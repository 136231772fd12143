"""Tools for scripts over a store of numbers, which take a second each and log what they do."""

import anyio

from toolweave import Orchestrator, ToolError, tool


class World:
    """Attributes:
    log: `(tool, arguments..., value)` for each call that ended, in that order.
    started: `(time, tool, arguments...)` for each call that began.
    """

    def __init__(self, seconds=lambda name, key: 1, **options):
        self.store, self.log, self.started = {}, [], []
        self._seconds = seconds
        self._began = None

        @tool(reads="cell:{key}")
        async def get(key: int) -> int:
            return await self._later("get", key)

        @tool(read_only=True, reads="rows")
        async def row(key: int) -> dict:
            return await self._later("row", key)

        @tool(read_only=True, reads="rows")
        async def check(key: int) -> int:
            return await self._later("check", key)

        @tool(writes="cell:{key}", confirm=False)
        async def put(key: int, value: int) -> int:
            return await self._later("put", key, value)

        @tool(writes="cell:{key}")
        async def pay(key: int, value: int) -> int:
            return await self._later("pay", key, value)

        self.tools = [get, row, check, put, pay]
        self.orchestrator = Orchestrator(self.tools, **options)

    async def _later(self, name, *arguments):
        now = anyio.current_time()
        self._began = now if self._began is None else self._began
        self.started.append((round(now - self._began, 1), name, *arguments))
        await anyio.sleep(self._seconds(name, arguments[0]))
        return self.call(name, *arguments)

    def call(self, name, key, value=None):
        """What a tool does, at once. `check` fails for a multiple of 5."""
        if name == "check" and key % 5 == 0:
            raise ToolError(f"{key} is not there.", code="not_found")
        if name == "row":
            result = {"n": key * 3 % 7, "ids": [key % 5 + step for step in range(key % 4)]}
        elif name == "check":
            result = key * 3 + 1
        else:
            result = self.store.get(key, key * 3 + 1)
        if value is not None:
            self.store[key] = value
        self.log.append((name, key, repr(result)) if value is None else (name, key, value, result))
        return result

    @property
    def writes(self):
        return [entry[:3] for entry in self.log if entry[0] in ("put", "pay")]

    @property
    def rounds(self):
        """How many latencies passed, if each call takes a second."""
        return round(self.started[-1][0]) + 1 if self.started else 0

    def start_of(self, *call):
        return next((entry[0] for entry in self.started if entry[1:] == call), None)
