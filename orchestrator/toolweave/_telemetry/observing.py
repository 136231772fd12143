"""Makes the observer of a batch that has a tracer or a meter provider."""

from collections.abc import Mapping
from contextvars import Context
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from .._planning.records import BatchInfo
from .observer import Observer, complain

if TYPE_CHECKING:  # these import OpenTelemetry, which a batch with no provider does without
    from .metrics import Metrics
    from .spans import Spans


def observe(
    batch: BatchInfo,
    traces: Any,
    meters: Any,
    variables: Context,
    name: str,
    part_of: Mapping[str, str] | None = None,
) -> Observer:
    """Begin to watch one run of a batch.

    Args:
        batch: The batch.
        traces: A tracer provider, or None.
        meters: A meter provider, or None.
        variables: The context of the batch's tasks. Its span is made the current one there.
        name: What to call that span.
        part_of: If another process leads the batch, the W3C headers of its span there, which are
            empty if it has none. That process counts the batch, and this one only its calls.
    """
    metrics = None if meters is None else _metrics_of(meters)
    if traces is not None:
        try:
            kind, tracer = _tracing(traces)
            return kind(metrics, tracer, batch, variables, name, part_of)
        except Exception as error:
            complain(error, None)
    return Observer(metrics, part_of is None)


@lru_cache(maxsize=16)
def _tracing(provider: Any) -> "tuple[type[Spans], Any]":
    from .spans import Spans

    return Spans, provider.get_tracer("toolweave")


@lru_cache(maxsize=16)
def _metrics_of(provider: Any) -> "Metrics":
    from .metrics import Metrics

    return Metrics(provider.get_meter("toolweave"))
