"""Ways to order a batch's calls.

Each is the real orchestrator with other claims, so validation, references, limits and retries are
the same for all, and only the order differs.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import AsyncExitStack
from typing import Any

from toolweave import MemoryJournal, Orchestrator, Request
from toolweave.lowlevel import (
    ANYTHING,
    READ,
    USE,
    AnyTool,
    Claim,
    Declares,
    Key,
    Shared,
    derive,
    engine_of,
    note_wait,
    variant,
)

STRATEGIES = {
    "serial": "one at a time",
    "gather": "all at once",
    "barriers": "write barriers",
    "locks": "lock per key",
    "graph": "graph",
}
REFERENCE, GRAPH = "serial", "graph"


def arrange(strategy: str, host: Orchestrator) -> Orchestrator:
    """A new orchestrator with the tools and settings of `host`, and a journal of its own."""
    engine = engine_of(host)
    ordered = strategy not in ("gather", "locks")
    locking = [_Locks(host.tools)] if strategy == "locks" else []
    return derive(
        host.with_tools(_rearranged(strategy, one) for one in host.tools.values()),
        # A plain semaphore serves calls as they come, and knows nothing of the chains behind them.
        shared=Shared(engine.shared.concurrency, engine.shared.threads, ranks=strategy == GRAPH),
        serial_writes=engine.config.serial_writes and ordered,
        middleware=[*locking, *engine.middleware],
        journal=MemoryJournal(),
    )


def _rearranged(strategy: str, tool: AnyTool) -> AnyTool:
    if strategy == GRAPH:
        return variant(tool)
    if strategy in ("gather", "locks"):
        # These would order writes. Nothing is lost: the bench approves every call it runs.
        free = variant(tool, declaration=_Claims(None), confirm=False, untrusted=False)
        return variant(free, timeout=None) if strategy == "locks" else free
    # A claim on anything holds within its batch only, and `uses` makes no call skip.
    shares = strategy == "barriers" and tool.read_only
    return variant(tool, declaration=_Claims(tool.declaration, (ANYTHING, READ if shares else USE)))


class _Claims:
    """The claims that `inner` declares, if it is given, and the `added` ones."""

    def __init__(self, inner: Declares | None, *added: Claim) -> None:
        self._inner, self._added = inner, added
        self.names: Collection[str] = inner.names if inner else frozenset()
        self.words: Collection[str] = inner.words if inner else ()
        self.names_files = inner is not None and inner.names_files

    def claims(self, values: Mapping[str, Any], caller: Any, deps: Any) -> list[Claim]:
        return [*(self._inner.claims(values, caller, deps) if self._inner else ()), *self._added]


class _Locks:
    """As people write it: inside the tool, a plain lock on each key. Readers do not share it."""

    def __init__(self, tools: Mapping[str, AnyTool]) -> None:
        self._tools = tools
        self._locks: dict[Key, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def __call__(self, request: Request, call_next: Callable[[], Awaitable[Any]]) -> Any:
        tool, now = self._tools[request.name], asyncio.get_running_loop().time
        claims = tool.declaration.claims(request.arguments, request.caller, request.deps)
        asked = now()
        async with AsyncExitStack() as held:
            # Those that name no key share one lock within their batch.
            for key in sorted({key or ("", request.batch_id) for key, _ in claims}):
                await held.enter_async_context(self._locks[key])
            note_wait("claims", now() - asked)
            async with asyncio.timeout(tool.timeout):
                return await call_next()
