"""Spans of database and HTTP clients, from OpenTelemetry's instrumentations."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any
from weakref import WeakSet

from opentelemetry import trace
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_ON, Decision

# The module that each instrumentation watches, by the instrumentation's entry point.
_CLIENTS = {
    "aiohttp-client": "aiohttp",
    "aiopg": "aiopg",
    "asyncpg": "asyncpg",
    "httpx": "httpx",
    "httpx2": "httpx2",
    "mysql": "mysql.connector",
    "mysqlclient": "MySQLdb",
    "psycopg": "psycopg",
    "psycopg2": "psycopg2",
    "pymssql": "pymssql",
    "pymysql": "pymysql",
    "requests": "requests",
    "sqlalchemy": "sqlalchemy",
    "urllib": "urllib.request",
    "urllib3": "urllib3",
}


class _Relay(SpanProcessor):
    """A provider cannot lose a processor, so this one stays, and does nothing between checks."""

    def __init__(self) -> None:
        self.receive: Callable[[Mapping[str, Any]], None] | None = None
        self.providers: WeakSet[TracerProvider] = WeakSet()

    def on_end(self, span: ReadableSpan) -> None:
        if self.receive is not None and span.kind is trace.SpanKind.CLIENT:
            self.receive(span.attributes or {})


_RELAY = _Relay()
_OWN = TracerProvider(ALWAYS_ON, shutdown_on_exit=False)


@cache
def _installed() -> list[EntryPoint]:
    return [one for one in entry_points(group="opentelemetry_instrumentor") if one.name in _CLIENTS]


def _records_all(provider: TracerProvider) -> bool:
    """A sampler that keeps a share of the traces drops the highest trace id first."""
    return provider.sampler.should_sample(None, 2**64 - 1, "").decision is not Decision.DROP


@contextmanager
def receiving(
    receive: Callable[[Mapping[str, Any]], None],
    providers: Sequence[TracerProvider],
    engines: Sequence[Any],
    notes: list[str],
) -> Iterator[None]:
    """Pass the attributes of each client span to `receive`.

    The installed instrumentations that are off are turned on for the block.

    Args:
        receive: Called in the thread that ends the span.
        providers: The application's, which get the spans of what it has instrumented itself.
        engines: SQLAlchemy's. Its instrumentation does not find those that exist already.
        notes: Gets a line for each instrumentation that cannot be relied on.
    """
    for provider in {_OWN, *providers}.difference(_RELAY.providers):
        provider.add_span_processor(_RELAY)
        _RELAY.providers.add(provider)
    records_all = any(_records_all(one) for one in providers if one is not _OWN)
    with ExitStack() as stack:
        for point in _installed():
            try:
                instrumentor = point.load()()
                if not instrumentor.is_instrumented_by_opentelemetry:
                    # Its list of versions lags behind the libraries, and one that fails is noted.
                    instrumentor.instrument(
                        tracer_provider=_OWN, engines=engines, skip_dep_check=True
                    )
                    stack.callback(instrumentor.uninstrument)
                elif not records_all:
                    notes.append(
                        f"The application has instrumented {point.name}, and no tracer provider"
                        " records all its spans."
                    )
            except Exception as error:
                if _CLIENTS[point.name] in sys.modules:
                    notes.append(f"The instrumentation of {point.name} failed: {error}")
        _RELAY.receive = receive
        try:
            yield
        finally:
            _RELAY.receive = None
