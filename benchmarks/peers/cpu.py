"""CPU per call beside the peers, from JSON arguments to result messages, on default settings."""

import asyncio
import platform
from collections.abc import Callable, Collection, Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from toolweave_harness.peers import PEERS, driver

from .cpu_cases import (
    READ,
    SIZES,
    SYNC,
    TRACED,
    WRITE,
    calls_to,
    get_order,
    get_order_sync,
    prepare,
)
from .cpu_peers import Answers, anthropic_runner, by_hand, haystack_agent
from .measure import Work, cpu_seconds, print_table

HAYSTACK, ANTHROPIC, BY_HAND = "haystack", "anthropic", "`asyncio.gather`"
TIMED = {
    "langgraph": "`ToolNode.ainvoke`",
    "pydantic-ai": "A run, up to its first request",
    "openai-agents": "A run of one turn",
    HAYSTACK: "A run of one turn; it checks no arguments",
    ANTHROPIC: "The tool step alone, on parsed arguments; one call at a time",
    BY_HAND: "Parse, validate, call and dump, with no order and no errors",
}
FRAMEWORKS = f"the cheapest of {', '.join(PEERS)}"

Column = dict[str, float]


async def measure(function: Callable[..., Any], cases: Sequence[str], size: int) -> Column:
    """CPU µs per call, for each peer and each of toolweave's cases."""
    calls = calls_to(function, size)
    async with AsyncExitStack() as stack:
        peers: dict[str, Answers] = {p: partial(driver(p, [function]), calls) for p in PEERS}
        peers[HAYSTACK] = haystack_agent(function, calls)
        if function is get_order:  # its async runner refuses a sync tool
            peers[ANTHROPIC] = await stack.enter_async_context(anthropic_runner(function, calls))
            peers[BY_HAND] = by_hand(function, calls)
        for answers in peers.values():
            assert ["shipped" in text for text in await answers()] == [True] * size
        works: dict[str, Work] = {**peers, **{case: await prepare(case, size) for case in cases}}
        return {name: seconds / size * 1e6 for name, seconds in (await cpu_seconds(works)).items()}


def print_costs(title: str, columns: list[Column]) -> None:
    rows = [
        [
            name if name in TIMED else f"toolweave, {name}",
            TIMED.get(name, "`OpenAIChat.run`"),
            *(f"{column[name]:.1f}" for column in columns),
        ]
        for name in columns[0]
    ]
    print_table(title, ["", "What is timed", *(f"Batch of {size}" for size in SIZES)], rows)


def ratios(columns: list[Column], over: Collection[str], under: str) -> list[str]:
    return [f"{min(column[name] for name in over) / column[under]:.2f}x" for column in columns]


async def main() -> None:
    plain = [await measure(get_order, [READ, TRACED, WRITE], size) for size in SIZES]
    sync = [await measure(get_order_sync, [SYNC], size) for size in SIZES]
    python = f"Python {platform.python_version()}"
    print_costs(f"CPU µs per call, with an async tool that suspends once, {python}", plain)
    print_costs("The same, with a sync tool in a thread", sync)
    sizes = [f"Batch of {size}" for size in SIZES]
    print_table(
        "How many times lower toolweave's CPU is. Under 1, the peer is cheaper. No peer is traced",
        ["toolweave", "Against", *sizes],
        [
            [READ, FRAMEWORKS, *ratios(plain, PEERS, READ)],
            [READ, HAYSTACK, *ratios(plain, [HAYSTACK], READ)],
            [READ, ANTHROPIC, *ratios(plain, [ANTHROPIC], READ)],
            [TRACED, FRAMEWORKS, *ratios(plain, PEERS, TRACED)],
            [SYNC, FRAMEWORKS, *ratios(sync, PEERS, SYNC)],
            [SYNC, HAYSTACK, *ratios(sync, [HAYSTACK], SYNC)],
        ],
    )
    print_table(
        "toolweave's CPU as a multiple of its own plain read",
        ["", *sizes],
        [[case, *ratios(plain, [case], READ)] for case in (TRACED, WRITE)],
    )


if __name__ == "__main__":
    asyncio.run(main())
