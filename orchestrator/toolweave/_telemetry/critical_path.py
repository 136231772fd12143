"""The chain of calls that made a finished batch take as long as it did."""

from collections.abc import Iterator, Sequence
from typing import Any

from .._planning.job import Job

NOTICEABLE = 0.01
"""Seconds below which a wait is not worth naming."""


def tool_name(job: Job) -> str:
    """Backends index names, and there is no end to those that a model can make up."""
    return job.name if hasattr(job, "tool") else "unknown"


def label(job: Job) -> str:
    item = "" if job.item is None else f"[{job.item}]"
    return f"{job.position}{item} {tool_name(job)}"


def chain_to(last: Job | None) -> list[Job]:
    """From the start of the batch to `last`, each job being the one whose end let the next go."""
    chain: dict[Job, None] = {}
    job: Any = last
    while job is not None and job not in chain:
        chain[job] = None
        job = job.after
    return [job for job in reversed(chain) if not job.items]


def gaps_before(job: Job, idle: float, streamed: bool) -> Iterator[tuple[str, float]]:
    """Shares out the `idle` seconds between the job ahead of it and its start, latest first.

    Time spent behind the batch's own calls is not idle, so what is left for claims was spent behind
    another batch. In a stream, the rest was spent waiting for the model to write.
    """
    if idle < NOTICEABLE:
        return
    waited = {**(job.waited or {}), "turn": idle if streamed else 0.0}
    for cause in ("slots", "rate", "approval", "claims", "turn"):
        seconds = min(waited.get(cause, 0.0), idle)
        idle -= seconds
        if seconds >= NOTICEABLE:
            yield cause, seconds


def summary(chain: Sequence[Job], streamed: bool) -> str:
    """The three things that the chain spent most on, such as `track waited 1.20 s for rate`."""
    spent: dict[tuple[str, str | None], float] = {}
    free = 0.0
    for job in chain:
        assert job.result is not None
        started, ended = job.result.started, job.result.ended
        backoff = (job.waited or {}).get("backoff", 0.0)
        ran = [(None, ended - started - backoff), ("backoff", backoff)]
        for cause, seconds in (*gaps_before(job, started - free, streamed), *ran):
            key = tool_name(job), cause
            spent[key] = spent.get(key, 0.0) + seconds
        free = ended
    return "; ".join(
        f"{name} waited {seconds:.2f} s for {cause}" if cause else f"{name} ran {seconds:.2f} s"
        for (name, cause), seconds in sorted(spent.items(), key=lambda pair: -pair[1])[:3]
        if seconds >= NOTICEABLE
    )
