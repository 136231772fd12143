"""The tool, the batches and the toolweave set-ups whose CPU is measured.

`cpu_since` runs this module on earlier commits too, so it uses only documented names.
"""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

from toolweave import Call, Orchestrator, tool
from toolweave_adapters import OpenAIChat

from .measure import Work, batch_of, chat_message

SIZES = (1, 8, 64, 1000)
READ, TRACED, WRITE, SYNC = CASES = ("read", "read, SDK recording", "audited write", "sync read")


async def get_order(order_id: str, page: int = 1) -> dict[str, Any]:
    """Look an order up."""
    await asyncio.sleep(0)
    return {"id": order_id, "page": page, "status": "shipped"}


def get_order_sync(order_id: str, page: int = 1) -> dict[str, Any]:
    """Look an order up."""
    return {"id": order_id, "page": page, "status": "shipped"}


def calls_to(function: Callable[..., Any], size: int) -> list[Call]:
    return batch_of((function.__name__, {"order_id": str(n), "page": 2}) for n in range(size))


class _Discard(SpanExporter):
    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        return SpanExportResult.SUCCESS


async def prepare(case: str, size: int) -> Work:
    """One batch of a case, from a Chat Completions message to the result messages."""
    function = get_order_sync if case == SYNC else get_order
    declared: Any = {"writes" if case == WRITE else "reads": "order:{order_id}", "confirm": False}
    # A writer of the same keys is registered, so that the reads' claims have something to guard.
    writer = tool(get_order, name="cancel_order", writes="order:{order_id}")
    provider = None
    if case == TRACED:
        provider = TracerProvider()
        provider.add_span_processor(BatchSpanProcessor(_Discard(), max_queue_size=100_000))
    chat = OpenAIChat(Orchestrator([tool(function, **declared), writer], tracer_provider=provider))
    work = partial(chat.run, chat_message(calls_to(function, size)))
    assert [result.ok for result in (await work()).results] == [True] * size
    return work
