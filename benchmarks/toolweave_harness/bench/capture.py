"""Reduces a finished run to a `Batch`, hiding what came from its arguments."""

import math
import os
from bisect import bisect_right, insort
from collections.abc import Iterator, Sequence
from enum import Enum
from hashlib import blake2b
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary

from toolweave import Limit, Result
from toolweave.lowlevel import (
    AnyTool,
    CallRecord,
    Capacity,
    Claim,
    Engine,
    FinishedBatch,
    Job,
    LeakyLimit,
    as_spelled,
    fold,
    key_text,
)
from toolweave_adapters._common.script_names import RUN_SCRIPT

from .script import Batch, LimitSpec, Step, ToolSpec

UNKNOWN = "(unknown)"
"""Stands for a name that is no tool's. The model wrote it, so it may hold anything."""

_LONGEST_ARGUMENT = 200
_MOST_SOURCES = 100
_ROUNDING = 1e-9
_NOISE = 0.002
"""A shorter gap is the event loop's lag, and no sign of a stream."""


def in_order(calls: Sequence[CallRecord]) -> Iterator[CallRecord]:
    """The calls in the order they count as written, each `[each]` call after its items."""
    for call in sorted(calls, key=attrgetter("job.order")):
        yield from call.items or ()
        yield call


def code_of(result: Result) -> str | None:
    return None if result.error is None else result.error.code


def busy(result: Result) -> float:
    """Seconds in the tool, over all attempts."""
    if not result.attempts or result.items is not None:
        return 0.0
    waited = result.waited
    between = max(waited.get("backoff", 0.0), sum(waited.values()) - result.started)
    return max(0.0, result.ended - result.started - between)


def declared(tool: AnyTool) -> str:
    given: Any = tool.options
    said = []
    for mode in ("reads", "writes", "uses"):
        if callable(keys := given.get(mode)):
            said.append(f"{mode}=<function>")
        elif keys is not None:
            said.append(f"{mode}={keys if isinstance(keys, str) else list(keys)!r}")
    if given.get("reads") is None and given.get("writes") is None:
        said.insert(0, "read_only=True" if tool.read_only else "undeclared")
    return ", ".join(said)


class Capture:
    """Turns finished batches into what a recording stores.

    Args:
        salt: Keys the hashes. It is never stored, so a value cannot be found by trying guesses.
        values: Keep keys and short arguments readable, except sensitive ones.
    """

    def __init__(self, salt: bytes, *, values: bool) -> None:
        self._salt, self._values = blake2b(salt, digest_size=32).digest(), values
        # The segments that templates spell out. They are source code, and what-ifs must match them.
        self._words = {"file"}
        self._labels: WeakKeyDictionary[Limit, str] = WeakKeyDictionary()

    def batch(self, run: FinishedBatch, seconds: float, time: float = 0.0) -> Batch:
        calls = [call for call in in_order(run.calls) if not _was_declined(call)]
        indexes = {call.job: index for index, call in enumerate(calls)}
        self._words.update(*(tool.declaration.words for tool in run.info.config.tools.values()))
        batch = Batch([], {}, {}, round(time, 6), round(seconds, 6))
        batch.steps = [self._step(run, call, indexes, batch) for call in calls]
        if run.driver == RUN_SCRIPT:
            _note_script(batch, calls)
        else:
            _note_stream(batch, calls, seconds)
        return batch

    def _step(
        self, run: FinishedBatch, call: CallRecord, indexes: dict[Job, int], batch: Batch
    ) -> Step:
        job, result, tool = call.job, call.result, call.job.tool
        assert result is not None
        name = tool.name if tool else UNKNOWN
        if name not in batch.tools:
            batch.tools[name] = ToolSpec(job.writes, declared(tool) if tool else "not a tool")
        if call.items is not None:
            parts = [item.job for item in call.items] or job.sources
            sources = tuple(indexes[one] for one in parts)
            return Step(name, sources=sources, attempts=0, gathers=True)
        waited = result.waited
        # Attempts with no backoff between them were hedges, which ran side by side.
        attempts = call.attempts if waited["backoff"] else min(1, call.attempts)
        parts = list({*(job.parent or job).sources, *(job.preconditions if job.writes else ())})
        parts.sort(key=indexes.__getitem__)
        sources = tuple(indexes[one] for one in parts)
        step = Step(
            name,
            round(busy(result) / (attempts or 1), 6),
            self._claims(run, job.keys),
            sources,
            alone=job.alone,
            attempts=attempts,
            backoff=round(waited["backoff"], 6),
            approval=round(waited["approval"], 6),
            error="needs_approval" if call.step.provisional else code_of(result),
        )
        if tool is None:
            return step
        if call.source == "cache":  # it may have shared a call in flight
            step.seconds = round(max(0.0, result.ended - sum(waited.values())), 6)
        if job.arguments is not None:
            step.arguments = self._arguments(run, job)
            if attempts or step.prevented:
                step.needs = tuple(self._needs(run, job, batch))
        if job.links is not None:
            step.referenced = {
                name: tuple(sorted({indexes[job.links.targets[one]] for one in references}))
                for name, references in job.links.by_parameter.items()
                if name in tool.parameters
            }
            self._note_widening(run, job, step)
        return step

    def _note_widening(self, run: FinishedBatch, job: Job, step: Step) -> None:
        assert job.tool is not None and job.links is not None
        declaration = job.tool.declaration
        if awaited := declaration.names & step.referenced.keys():
            known = {
                n: v for n, v in (job.arguments or job.links.known).items() if n not in awaited
            }
            try:
                wide = declaration.claims(known, run.info.caller, run.info.deps)
            except Exception:  # from the user's key function
                return
            step.wide = self._claims(run, wide)
            step.keyed_by = step.sources_of(awaited)

    def _arguments(self, run: FinishedBatch, job: Job) -> dict[str, str]:
        """Those that could fill a key, for what-ifs that declare one."""
        assert job.tool is not None
        kept = {}
        for name, value in (job.arguments or {}).items():
            # With a raw schema, the model may have made the name up.
            named = name in job.tool.parameters and name not in job.tool.secrets
            if named and isinstance(value, str | int | Enum) and not (job.secret or job.concealed):
                text = key_text(value)
                if len(text) <= _LONGEST_ARGUMENT:
                    kept[name] = self._hide(run, fold(text))
        return kept

    def _needs(
        self, run: FinishedBatch, job: Job, batch: Batch
    ) -> Iterator[tuple[str, str, float]]:
        assert job.tool is not None
        for limit, tenant, cost in (*job.needs, *run.engine.shared.needs_of(job.tool)):
            if limit.rate is None and limit.concurrency is None:
                continue
            label = self._labels.get(limit) or self._labels.setdefault(
                limit, _label(limit, run.engine)
            )
            if label not in batch.limits:
                batch.limits[label] = _spec(limit)
            shared = bool(limit.name and run.engine.coordinator)
            yield label, self._hash(repr(tenant), shared), cost

    def _claims(self, run: FinishedBatch, claims: Sequence[Claim]) -> Any:
        return tuple((tuple(self._hide(run, part) for part in key), mode) for key, mode in claims)

    def _hide(self, run: FinishedBatch, text: str) -> str:
        """`text` is one folded segment of a key."""
        (spelled,) = as_spelled((text,))  # a secret is known in the case that it was given in
        if (self._values or text in self._words) and run.info.secrets.scrub(spelled) == spelled:
            return text.encode(errors="replace").decode()
        return self._hash(text, run.engine.coordinator is not None)

    def _hash(self, text: str, shared: bool) -> str:
        """Without a coordinator, two processes never wait for each other, so theirs differ."""
        process = b"" if shared else os.getpid().to_bytes(8)
        data = text.encode(errors="surrogatepass")
        return "#" + blake2b(data, key=self._salt, salt=process, digest_size=6).hexdigest()


def _label(limit: Limit, engine: Engine) -> str:
    """Its name, or that of the first tool to have it."""
    if limit.name:
        return limit.name
    for tool in engine.config.tools.values():
        for number, one in enumerate(tool.limits, 1):
            if getattr(one, "limiter", one) is getattr(limit, "limiter", limit):
                return tool.name if number == 1 else f"{tool.name}:{number}"
    return "orchestrator:threads" if limit is engine.shared.sync_needs[-1].limit else "orchestrator"


def _spec(limit: Limit) -> LimitSpec:
    spec = LimitSpec(limit.rate, limit.per, limit.concurrency, limit.max_wait)
    if isinstance(limit, LeakyLimit | Capacity):
        spec.kind = "leaky" if isinstance(limit, LeakyLimit) else "capacity"
    return spec


def _was_declined(call: CallRecord) -> bool:
    """A script's early read that was not started. The script makes the call again at its line."""
    return call.result is not None and code_of(call.result) == "not_early"


def _arrival(result: Result) -> float:
    """A call arrived as long before it started as it waited."""
    waited = result.waited
    return result.started - sum(waited.values()) + waited["backoff"]


def _note_script(batch: Batch, calls: list[CallRecord]) -> None:
    """A script has no references, so a call is taken to follow from what had ended before it.

    A read follows from the last of those, and a write from all that no earlier write stands for. A
    failed call is nobody's source, since a replay would skip what follows from it.
    """
    ends: list[tuple[float, int]] = []
    # For each write, how many of `ends` it followed from.
    covers: dict[int, int] = {}
    for index, (step, call) in enumerate(zip(batch.steps, calls, strict=True)):
        assert call.result is not None
        before = bisect_right(ends, (_arrival(call.result) + _ROUNDING, index))
        first = max(0, before - (_MOST_SOURCES if call.job.writes else 1))
        first = max([first, *(covers.get(source, 0) for _, source in ends[first:before])])
        step.sources = tuple(sorted({*step.sources, *(one for _, one in ends[first:before])}))
        if call.result.ok:
            insort(ends, (call.result.ended, index))
        if call.job.writes:
            covers[index] = before


def _note_stream(batch: Batch, calls: list[CallRecord], seconds: float) -> None:
    """A call of a stream arrived no later than the next did."""
    latest, ended = math.inf, 0.0
    closes = []
    for step, call in zip(reversed(batch.steps), reversed(calls), strict=True):
        job, result = call.job, call.result
        assert result is not None
        waited, ended = result.waited, max(ended, result.ended)
        if not result.attempts or job.parent or call.items is not None:
            continue  # its times do not say when it came
        latest = min(latest, _arrival(result))
        if latest > _NOISE:
            step.at = round(latest, 6)
        if job.writes:
            held = max(0.0, latest) + waited["data"] + waited["claims"] + waited["turn"]
            closes.append(held if waited["turn"] else 0.0)
    batch.closed = round(max(closes, default=seconds if seconds > ended + _NOISE else 0.0), 6)
