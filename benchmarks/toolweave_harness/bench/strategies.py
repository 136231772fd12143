"""Ways to order a batch's calls.

Each is the real orchestrator with other claims, so validation, references, limits and retries are
the same for all, and only the order differs.
"""

import asyncio
from collections import defaultdict
from collections.abc import Mapping
from contextlib import AsyncExitStack
from copy import copy
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from toolweave import Orchestrator
from toolweave._execution.attempt import CURRENT
from toolweave._loop.threads import ThreadCall
from toolweave._scheduling.claims import ANYTHING, READ, USE, Claim, Declaration, Key
from toolweave._tools.tool import AnyTool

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
    locks: dict[Key, asyncio.Lock] = defaultdict(asyncio.Lock)
    ordered = strategy not in ("gather", "locks")
    tools = []
    for original in host.tools.values():
        made: Any = copy(original)
        if not ordered:
            # These would order writes. Nothing is lost: the bench approves every call it runs.
            made.declaration, made.confirm, made.untrusted = _UNDECLARED, False, False
        elif strategy != GRAPH:
            # A claim on anything holds within its batch only, and `uses` makes no call skip.
            shares = strategy == "barriers" and original.read_only
            made.declaration = _Added(original.declaration, (ANYTHING, READ if shares else USE))
        if strategy == "locks":
            made.run, made.is_async, made.timeout = partial(_locked, original, locks), True, None
        tools.append(made)
    return (Orchestrator if strategy == GRAPH else _FirstCome)(
        tools,
        concurrency=host.concurrency,
        threads=host.threads,
        serial_writes=host.serial_writes and ordered,
        read_only=host.read_only,
        policy=host.policy,
        approve=host.approve,
        coordinator=host.coordinator,
        **asdict(host.sizes),
    )


class _FirstCome(Orchestrator):
    """A plain semaphore serves calls as they come, and knows nothing of the chains behind them."""

    def _may_queue(self, *_: Any) -> bool:
        return False


_UNDECLARED = Declaration({"reads": [], "writes": None, "uses": None}, True, (), None)


@dataclass(frozen=True)
class _Added:
    inner: Declaration
    claim: Claim

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def claims(self, values: Mapping[str, Any], caller: Any, deps: Any) -> list[Claim]:
        return [*self.inner.claims(values, caller, deps), self.claim]


async def _locked(tool: AnyTool, locks: dict[Key, asyncio.Lock], /, **arguments: Any) -> Any:
    """As people write it: inside the tool, a plain lock on each key. Readers do not share it."""
    attempt = CURRENT.get()
    assert attempt is not None
    run, job = attempt._run, attempt.job
    claims = tool.declaration.claims(arguments, run.caller, run.deps)
    asked = run.now()
    async with AsyncExitStack() as held:
        # Those that name no key share one lock within their batch.
        for key in sorted({key or ("", run.id) for key, _ in claims}):
            await held.enter_async_context(locks[key])
        job.note_wait("claims", run.now() - asked)
        if job.attempts == 1:
            job.started = run.now()
        async with asyncio.timeout(tool.timeout):
            if tool.is_async:
                return await tool.run(**arguments)
            call = ThreadCall(partial(tool.run, **arguments))
            return await call.run(run.runtime, tool.thread)
