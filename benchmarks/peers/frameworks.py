"""Each framework with toolweave in it: beside itself made safe, and the CPU added per call.

The arguments, if any, are the sizes of batch at which to measure CPU.
"""

import asyncio
import json
import statistics
import sys
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any
from unittest.mock import patch

import agents
import langchain.agents
import pydantic_ai
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph import prebuilt
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.runtime import Runtime
from pydantic_ai.capabilities import AbstractCapability

from toolweave import Call
from toolweave_adapters.langchain import create_agent
from toolweave_adapters.langgraph import ToolNode
from toolweave_adapters.openai_agents import weave
from toolweave_adapters.pydantic_ai import Toolweave
from toolweave_harness.peers import PEERS, Driver, driver

from .measure import batch_of, cpu_seconds, print_table

SECONDS, ROUNDS, SIZES = 0.1, 3, (1, 8, 64)
DECLARE = {"read": {"reads": "note:{name}"}, "edit": {"writes": "note:{name}"}}
SAVED, AGENT = "langgraph, with a checkpointer", "langchain"
FLOOR = "pydantic-ai, with a capability that only suspends in place of ours"
SYNC_NODE, SYNC_AGENT = SYNC = "langgraph, sync", "langchain, sync"

# Each note is read, edited and read again, so the longest chain is three calls.
MIXED = batch_of(
    (name, {"name": str(note)})
    for n in range(4)
    for name, note in (("read", n), ("read", n - 1), ("edit", n))
)


def functions(notes: dict[str, str], seconds: float) -> list[Callable[..., Any]]:
    async def read(name: str) -> str:
        """Read a note."""
        text = notes[name]
        if seconds:
            await asyncio.sleep(seconds)
        return f"<{text}>"

    async def edit(name: str) -> str:
        """Add to a note."""
        notes[name] = await read(name)
        return "done"

    return [read, edit]


class Suspending(AbstractCapability[Any]):
    """Shows what pydantic-ai itself charges for our two hooks, and for making calls wait."""

    async def wrap_tool_validate(self, ctx: Any, *, args: Any, handler: Any, **_: Any) -> Any:
        return await handler(args)

    async def wrap_tool_execute(self, ctx: Any, *, args: Any, handler: Any, **_: Any) -> Any:
        await asyncio.sleep(0)
        return await handler(args)


def woven(peer: str, tools: list[Callable[..., Any]], capability: Any = None) -> Driver:
    """The framework's plain driver, with the one line changed that an application would change."""
    plain, added = agents.Agent, capability or Toolweave(declare=DECLARE)

    class Capable(pydantic_ai.Agent[Any, Any]):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, capabilities=[added], **options)

    with (
        patch("langgraph.prebuilt.ToolNode", partial(ToolNode, declare=DECLARE)),
        patch("pydantic_ai.Agent", Capable),
        patch("agents.Agent", lambda *args, **more: weave(plain(*args, **more), declare=DECLARE)),
    ):
        return driver(peer, tools)


def message(calls: Sequence[Call]) -> AIMessage:
    parsed = [{"id": c.id, "name": c.name, "args": json.loads(str(c.arguments))} for c in calls]
    return AIMessage("", tool_calls=parsed)


def saved_node(node: prebuilt.ToolNode) -> Driver:
    builder = StateGraph(MessagesState).add_node("tools", node).add_edge(START, "tools")
    graph: Any = builder.compile(checkpointer=InMemorySaver())

    async def run(calls: Sequence[Call]) -> list[str]:
        config = {"configurable": {"thread_id": uuid.uuid4().hex}}
        state = await graph.ainvoke({"messages": [message(calls)]}, config)
        return [one.content for one in state["messages"][1:]]

    return run


@tool("read")
def read_sync(name: str) -> str:
    """Read a note."""
    return name


def sync_node(node: prebuilt.ToolNode) -> Driver:
    async def run(calls: Sequence[Call]) -> list[str]:
        return [one.content for one in node.invoke([message(calls)], runtime=Runtime())]

    return run


def agent(
    create: Callable[..., Any], tools: list[Any], cap: int | None, *, sync: bool = False
) -> Driver:
    class Scripted(GenericFakeChatModel):
        def bind_tools(self, *_: Any, **__: Any) -> Any:
            return self

    model = Scripted(messages=iter(()))
    graph = create(model, tools)

    async def run(calls: Sequence[Call]) -> list[str]:
        model.messages = iter([message(calls), AIMessage("Done.")])
        given = {"messages": [("user", "Go.")]}, {"max_concurrency": cap}
        state = graph.invoke(*given) if sync else await graph.ainvoke(*given)
        return [one.content for one in state["messages"][2:-1]]

    return run


def pair(peer: str, tools: list[Callable[..., Any]], *, safe: bool) -> tuple[Driver, Driver]:
    """The framework without toolweave, and with it."""
    if peer in PEERS:
        return driver(peer, tools, safe=safe, writes=["edit"]), woven(peer, tools)
    if peer == FLOOR:
        return driver("pydantic-ai", tools), woven("pydantic-ai", tools, Suspending())
    reads = {"read": DECLARE["read"]}
    if peer == SYNC_NODE:
        return sync_node(prebuilt.ToolNode([read_sync])), sync_node(
            ToolNode([read_sync], declare=reads)
        )
    if peer == SYNC_AGENT:
        plain = agent(langchain.agents.create_agent, [read_sync], None, sync=True)
        return plain, agent(partial(create_agent, declare=reads), [read_sync], None, sync=True)
    made = [tool(fn) for fn in tools]
    if peer == SAVED:
        return saved_node(prebuilt.ToolNode(made)), saved_node(ToolNode(made, declare=DECLARE))
    ours = agent(partial(create_agent, declare=DECLARE), made, None)
    return agent(langchain.agents.create_agent, made, 1 if safe else None), ours


async def wall(peer: str) -> list[str]:
    notes: dict[str, str] = defaultdict(str)
    read, edit = functions(notes, 0)
    serial = [
        await (read if call.name == "read" else edit)(**json.loads(str(call.arguments)))
        for call in MIXED
    ]
    medians = []
    for run in pair(peer, functions(notes, SECONDS), safe=True):
        await run(MIXED[:1])
        times = []
        for _ in range(ROUNDS):
            notes.clear()
            began = time.perf_counter()
            if await run(MIXED) != serial:
                raise SystemExit(f"{peer} did not give the results of a serial run")
            times.append(time.perf_counter() - began)
        medians.append(statistics.median(times))
    safe, ours = medians
    return [peer, f"{safe * 1000:.0f}", f"{ours * 1000:.0f}", f"{safe / ours:.1f}x"]


async def cpu(peer: str, sizes: Sequence[int]) -> list[str]:
    plain, ours = pair(peer, functions(defaultdict(str), 0), safe=False)
    row = [peer]
    for size in sizes:
        calls = batch_of(("read", {"name": str(n)}) for n in range(size))
        works = {"plain": partial(plain, calls), "ours": partial(ours, calls)}
        alone, both = (await cpu_seconds(works)).values()
        added = both - alone
        row.append(f"{alone / size * 1e6:.0f} + {added / size * 1e6:.0f} ({added / alone:.0%})")
    return row


def without_loop(work: Coroutine[Any, Any, list[str]]) -> list[str]:
    """Run work that never suspends, as a sync application has no event loop running."""
    try:
        work.send(None)
    except StopIteration as ended:
        return list(ended.value)
    raise RuntimeError("a sync case has suspended")


def main(sizes: Sequence[int]) -> None:
    print_table(
        "ms for 8 reads and 4 writes, each of a simulated 100 ms; the longest chain is 300 ms",
        ["", "Made safe by its own means", "With toolweave", "Faster"],
        [asyncio.run(wall(peer)) for peer in (*PEERS, AGENT)],
    )
    rows = [asyncio.run(cpu(peer, sizes)) for peer in (*PEERS, AGENT, SAVED, FLOOR)]
    rows += [without_loop(cpu(peer, sizes)) for peer in SYNC]
    title = "CPU µs per call of a no-op tool: the framework's + what toolweave adds"
    print_table(title, ["Batch of", *sizes], rows)


if __name__ == "__main__":
    main([int(size) for size in sys.argv[1:]] or SIZES)
