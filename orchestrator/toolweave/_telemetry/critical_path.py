"""The chain of calls that made a finished batch take as long as it did."""

from collections import defaultdict
from collections.abc import Sequence

from .._planning.job import Job
from .._planning.records import CallRecord

_MAX_PATH = 100
NOTICEABLE = 0.01
"""Seconds below which a wait is not worth naming."""


def tool_name(job: Job) -> str:
    """The name of the job's tool. Backends index names, and a model can make up any number."""
    return "unknown" if job.tool is None else job.name


def label(job: Job) -> str:
    """Names a call on a span, such as `3 track`."""
    item = "" if job.item is None else f"[{job.item}]"
    return f"{job.position}{item} {tool_name(job)}"


def describe_path(path: Sequence[CallRecord]) -> str:
    """A chain such as `1 get_order > 3 track`, without the middle of a very long one."""
    if len(path) <= _MAX_PATH:
        return " > ".join([label(call.job) for call in path])
    half = _MAX_PATH // 2
    ends = describe_path(path[:half]), describe_path(path[-half:])
    return f" > ({len(path) - 2 * half} more) > ".join(ends)


def gaps_before(call: CallRecord, idle: float, streamed: bool) -> list[tuple[str, float]]:
    """Shares out the `idle` seconds between the call ahead and this one's start, latest first.

    Time spent behind the batch's own calls is not idle, so what is left for claims was spent behind
    another batch. In a stream, the rest was spent waiting for the model to write.
    """
    if idle < NOTICEABLE:
        return []
    gaps, waited = [], {**(call.waited or {}), "turn": idle if streamed else 0.0}
    for cause in ("slots", "rate", "approval", "claims", "turn"):
        seconds = min(waited.get(cause, 0.0), idle)
        idle -= seconds
        if seconds >= NOTICEABLE:
            gaps.append((cause, seconds))
    return gaps


def bottleneck(chain: Sequence[CallRecord], streamed: bool) -> str:
    """The three things that the chain spent most on, such as `track waited 1.20 s for rate`."""
    spent: defaultdict[tuple[str, str | None], float] = defaultdict(float)
    free = 0.0
    for call in chain:
        result, name = call.result, tool_name(call.job)
        assert result is not None
        for cause, seconds in gaps_before(call, result.started - free, streamed):
            spent[name, cause] += seconds
        backoff = call.waited.get("backoff", 0.0) if call.waited else 0.0
        spent[name, None] += result.ended - result.started - backoff
        spent[name, "backoff"] += backoff
        free = result.ended
    return "; ".join(
        f"{name} waited {seconds:.2f} s for {cause}" if cause else f"{name} ran {seconds:.2f} s"
        for (name, cause), seconds in sorted(spent.items(), key=lambda pair: -pair[1])[:3]
        if seconds >= NOTICEABLE
    )
