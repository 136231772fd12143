"""CPU per call beside the peers, from JSON arguments to result messages, on default settings."""

import asyncio
import platform
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

from toolweave import Orchestrator, tool
from toolweave_adapters import OpenAIChat
from toolweave_harness.peers import PEERS, driver

from .measure import Work, batch_of, chat_message, cpu_seconds, print_table

SIZES = (1, 8, 64, 1000)


async def get_order(order_id: str, page: int = 1) -> dict[str, Any]:
    """Look an order up."""
    await asyncio.sleep(0)
    return {"id": order_id, "page": page, "status": "shipped"}


def get_order_sync(order_id: str, page: int = 1) -> dict[str, Any]:
    """Look an order up."""
    return {"id": order_id, "page": page, "status": "shipped"}


class Discard(SpanExporter):
    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        return SpanExportResult.SUCCESS


def ours(fn: Callable[..., Any], mode: str = "reads", **settings: Any) -> OpenAIChat:
    declared: Any = {mode: "order:{order_id}", "confirm": False}
    # A writer of the same keys is registered, so that the reads' claims have something to guard.
    writer = tool(get_order, name="cancel_order", writes="order:{order_id}")
    return OpenAIChat(Orchestrator([tool(fn, **declared), writer], **settings))


async def compare(title: str, fn: Callable[..., Any], variants: dict[str, OpenAIChat]) -> None:
    drivers = {peer: driver(peer, [fn]) for peer in PEERS}
    columns = []
    for size in SIZES:
        calls = batch_of((fn.__name__, {"order_id": str(n), "page": 2}) for n in range(size))
        message = chat_message(calls)
        works: dict[str, Work] = {peer: partial(run, calls) for peer, run in drivers.items()}
        for name, chat in variants.items():
            works[name] = partial(chat.run, message)
            assert [r.ok for r in (await chat.run(message)).results] == [True] * size
        for run in drivers.values():
            assert ["shipped" in text for text in await run(calls)] == [True] * size
        columns.append({name: s / size * 1e6 for name, s in (await cpu_seconds(works)).items()})
    rows = [[peer, *(f"{column[peer]:.0f}" for column in columns)] for peer in PEERS]
    for name in variants:
        ratios = [min(column[peer] for peer in PEERS) / column[name] for column in columns]
        cells = (f"{c[name]:.1f} ({ratio:.1f}x)" for c, ratio in zip(columns, ratios, strict=True))
        rows.append([name, *cells])
    print_table(title, ["Batch of", *SIZES], rows)


async def main() -> None:
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(Discard(), max_queue_size=100_000))
    version = f"Python {platform.python_version()}"
    await compare(
        f"CPU µs per call (times lower than the best peer), async tool, {version}",
        get_order,
        {
            "toolweave": ours(get_order),
            "toolweave, SDK recording": ours(get_order, tracer_provider=provider),
            "toolweave, audited write": ours(get_order, "writes"),
        },
    )
    await compare(
        f"The same, sync tool, {version}", get_order_sync, {"toolweave": ours(get_order_sync)}
    )


if __name__ == "__main__":
    asyncio.run(main())
