"""Reduces a finished run to a `Batch`, hiding what came from its arguments."""

import math
import os
from collections.abc import Iterator, Sequence
from enum import Enum
from hashlib import blake2b
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary

from toolweave import Limit, Orchestrator, Result
from toolweave._base.json import parse_arguments
from toolweave._execution.run import Run
from toolweave._planning.job import Job
from toolweave._planning.references.syntax import Reference, scan
from toolweave._scheduling.claims import Claim, Template, _segment
from toolweave._scheduling.limit import Capacity, LeakyLimit
from toolweave._tools.tool import AnyTool

from .script import Batch, LimitSpec, Step, ToolSpec

UNKNOWN = "(unknown)"
"""Stands for a name that is no tool's. The model wrote it, so it may hold anything."""

_LONGEST_ARGUMENT = 200
_NOISE = 0.002
"""A shorter gap is the event loop's lag, and no sign of a stream."""


def in_order(jobs: Sequence[Job]) -> Iterator[Job]:
    """The jobs in the order they count as written, each `[each]` call after its items."""
    for job in sorted(jobs, key=attrgetter("order")):
        items: Any = job.items or ()
        yield from items
        yield job


def code_of(result: Result) -> str | None:
    return None if result.error is None else result.error.code


def busy(result: Result) -> float:
    """Seconds in the tool, over all attempts."""
    if not result.attempts or result.items is not None:
        return 0.0
    waited = result._waited or {}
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
    """Args:
    salt: Keys the hashes. It is never stored, so a value cannot be found by trying guesses.
    values: Keep keys and short arguments readable, except sensitive ones.
    """

    def __init__(self, salt: bytes, *, values: bool) -> None:
        self._salt, self._values = blake2b(salt, digest_size=32).digest(), values
        self._words: WeakKeyDictionary[Orchestrator, frozenset[str]] = WeakKeyDictionary()
        self._labels: WeakKeyDictionary[Limit, str] = WeakKeyDictionary()

    def batch(self, run: Run, seconds: float, time: float = 0.0) -> Batch:
        jobs = list(in_order(run.planner.jobs))
        indexes = {job: index for index, job in enumerate(jobs)}
        batch = Batch([], {}, {}, round(time, 6), round(seconds, 6))
        batch.steps = [self._step(run, job, indexes, batch) for job in jobs]
        _note_stream(batch, jobs, seconds)
        return batch

    def _step(self, run: Run, job: Job, indexes: dict[Job, int], batch: Batch) -> Step:
        result, tool = job.result, getattr(job, "tool", None)
        assert result is not None
        name = tool.name if tool else UNKNOWN
        if name not in batch.tools:
            batch.tools[name] = ToolSpec(job.writes, declared(tool) if tool else "not a tool")
        if job.items is not None:
            parts: Any = job.items or job.sources
            sources = tuple(indexes[one] for one in parts)
            return Step(name, sources=sources, attempts=0, gathers=True)
        waited = result.waited
        # Attempts with no backoff between them were hedges, which ran side by side.
        attempts = job.attempts if waited["backoff"] else min(1, job.attempts)
        parts = (job.parent or job).sources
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
            error="needs_approval" if job.provisional else code_of(result),
        )
        if tool is None:
            return step
        if not attempts and result.ok and tool.cache:  # it may have shared a call in flight
            step.seconds = round(max(0.0, result.ended - sum(waited.values())), 6)
        if job.arguments is not None:
            step.arguments = self._arguments(run, job)
            if attempts or step.prevented:
                step.needs = tuple(self._needs(run, job, batch))
        if sources:
            step.referenced = _referenced(run, job, indexes)
            self._note_widening(run, job, step)
        return step

    def _note_widening(self, run: Run, job: Job, step: Step) -> None:
        declaration = job.tool.declaration
        if awaited := declaration.names & step.referenced.keys():
            known = {n: v for n, v in (job.arguments or job.known).items() if n not in awaited}
            try:
                wide = declaration.claims(known, run.caller, run.deps)
            except Exception:  # from the user's key function
                return
            step.wide = self._claims(run, wide)
            step.keyed_by = step.sources_of(awaited)

    def _arguments(self, run: Run, job: Job) -> dict[str, str]:
        """Those that could fill a key, for what-ifs that declare one."""
        kept = {}
        for name, value in (job.arguments or {}).items():
            # With a raw schema, the model may have made the name up.
            named = name in job.tool.parameters and name not in job.tool.secrets
            if named and isinstance(value, str | int | Enum) and not job.secret:
                text = _segment(value)
                if len(text) <= _LONGEST_ARGUMENT:
                    kept[name] = self._hide(run, text)
        return kept

    def _needs(self, run: Run, job: Job, batch: Batch) -> Iterator[tuple[str, str, float]]:
        for limit, tenant, cost in (*job.needs, *run.host._needs[job.name]):
            if limit.rate is None and limit.concurrency is None:
                continue
            label = self._labels.get(limit) or self._labels.setdefault(
                limit, _label(limit, run.host)
            )
            if label not in batch.limits:
                batch.limits[label] = _spec(limit)
            shared = bool(limit.name and run.host.coordinator)
            yield label, self._hash(repr(tenant), shared), cost

    def _claims(self, run: Run, claims: Sequence[Claim]) -> Any:
        return tuple((tuple(self._hide(run, part) for part in key), mode) for key, mode in claims)

    def _hide(self, run: Run, text: str) -> str:
        host = run.host
        if (words := self._words.get(host)) is None:
            words = self._words[host] = _words(host)
        plain = self._values or text in words
        if plain and (not host._has_secrets or run.secrets.scrub(text) == text):
            return text.encode(errors="replace").decode()
        return self._hash(text, host.coordinator is not None)

    def _hash(self, text: str, shared: bool) -> str:
        """Without a coordinator, two processes never wait for each other, so theirs differ."""
        process = b"" if shared else os.getpid().to_bytes(8)
        data = text.encode(errors="surrogatepass")
        return "#" + blake2b(data, key=self._salt, salt=process, digest_size=6).hexdigest()


def _referenced(run: Run, job: Job, indexes: dict[Job, int]) -> dict[str, tuple[int, ...]]:
    targets = {reference.text: indexes[target] for reference, target in job.targets.items()}
    referenced = {}
    for name, value in parse_arguments(job.text, run.host.sizes, False).items():
        found: list[Reference] = []
        if name in job.tool.parameters and name not in job.tool.verbatim:
            scan(value, found, job.tool.marks.get(name))
        if found:
            referenced[name] = tuple(sorted({targets[one.text] for one in found}))
    return referenced


def _words(host: Orchestrator) -> frozenset[str]:
    """The segments that templates spell out. They are source code, and what-ifs must match them."""
    words = {"file"}
    for tool in host.tools.values():
        for source, _ in tool.declaration._sources:
            if isinstance(source, Template) and not source.is_file:
                words.update(s[0] for s in source._segments if len(s) == 1 and type(s[0]) is str)
    return frozenset(words)


def _label(limit: Limit, host: Orchestrator) -> str:
    """Its name, or that of the first tool to have it."""
    if limit.name:
        return limit.name
    for tool in host.tools.values():
        for number, one in enumerate(tool.limits, 1):
            if getattr(one, "limiter", one) is getattr(limit, "limiter", limit):
                return tool.name if number == 1 else f"{tool.name}:{number}"
    return "orchestrator:threads" if limit is host._thread[0].limit else "orchestrator"


def _spec(limit: Limit) -> LimitSpec:
    spec = LimitSpec(limit.rate, limit.per, limit.concurrency, limit.max_wait)
    if isinstance(limit, LeakyLimit | Capacity):
        spec.kind = "leaky" if isinstance(limit, LeakyLimit) else "capacity"
    return spec


def _note_stream(batch: Batch, jobs: list[Job], seconds: float) -> None:
    """A call arrived as long before it started as it waited, and no later than the next did."""
    latest, ended = math.inf, 0.0
    closes = []
    for step, job in zip(reversed(batch.steps), reversed(jobs), strict=True):
        result = job.result
        assert result is not None
        waited, ended = result.waited, max(ended, result.ended)
        if not result.attempts or job.parent or job.items is not None:
            continue  # its times do not say when it came
        latest = min(latest, result.started - sum(waited.values()) + waited["backoff"])
        if latest > _NOISE:
            step.at = round(latest, 6)
        if job.writes:
            held = max(0.0, latest) + waited["data"] + waited["claims"] + waited["turn"]
            closes.append(held if waited["turn"] else 0.0)
    batch.closed = round(max(closes, default=seconds if seconds > ended + _NOISE else 0.0), 6)
