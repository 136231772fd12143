"""Batches reduced to what decides their timing, and the recording that stores them.

A recording is JSON Lines with a batch on each line. Every line describes its own tools and limits,
so recordings can be cut, rotated and joined with ordinary file tools.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import ConfigDict, Field, TypeAdapter, with_config

from toolweave.lowlevel import ALL_WRITES, READ, WRITE, Claim, Edges, describe_edge
from toolweave_harness.files import Record

FORMAT, VERSION = "toolweave-recording", 1

# A misspelt field would otherwise take its default, and the replay would quietly be of less.
_stored = with_config(ConfigDict(extra="forbid", allow_inf_nan=False))
Seconds = Annotated[float, Field(ge=0, le=1e7)]
Index = Annotated[int, Field(ge=0)]
Keys = tuple[
    tuple[Annotated[tuple[str, ...], Field(max_length=32)], Literal["reads", "writes", "uses"]], ...
]


@_stored
@dataclass(slots=True)
class ToolSpec:
    """`declared` is its declaration as the source has it, for reports."""

    writes: bool = False
    declared: str = ""


@_stored
@dataclass(slots=True)
class LimitSpec:
    """`kind` tells a `Limit` from an aiolimiter bucket and from the host's own slots."""

    rate: Annotated[float, Field(ge=1e-6)] | None = None
    per: Annotated[float, Field(gt=0, le=1e7)] = 1.0
    concurrency: Annotated[int, Field(ge=1)] | None = None
    max_wait: Seconds | None = None
    kind: Literal["window", "leaky", "capacity"] = "window"

    def __post_init__(self) -> None:
        if self.rate is None and (self.concurrency is None or self.kind == "leaky"):
            raise ValueError("a limit needs a rate or a concurrency")

    def __str__(self) -> str:
        rate = [f"{self.rate:g} per {self.per:g} s"] if self.rate else []
        return ", ".join(rate + ([f"{self.concurrency} at once"] if self.concurrency else []))


@_stored
@dataclass(slots=True)
class Step:
    """One call, or one item of an `[each]` call.

    Attributes:
        seconds: Each attempt's time in the tool.
        sources: The indexes of the earlier steps whose values it uses.
        referenced: Those, by the argument that they fill.
        wide: Its claims until the steps in `keyed_by` have given the rest of its keys.
        alone: It keeps its order with every write, as a call that may need approval does.
        needs: The limit, the tenant and the cost, for each limit it passes.
        at: When a stream gave it, from the start of the batch.
        attempts: 0 if the tool was never started.
        backoff: All its time between attempts.
        gathers: It stands for an `[each]` call as a whole, whose items are its sources.
    """

    tool: str
    seconds: Seconds = 0.0
    keys: Keys = ()
    sources: tuple[Index, ...] = ()
    referenced: dict[str, tuple[Index, ...]] = field(default_factory=dict)
    wide: Keys | None = None
    keyed_by: tuple[Index, ...] = ()
    alone: bool = False
    needs: tuple[tuple[str, str, Annotated[float, Field(ge=0)]], ...] = ()
    at: Seconds = 0.0
    attempts: Annotated[int, Field(ge=0, le=1000)] = 1
    backoff: Seconds = 0.0
    approval: Seconds = 0.0
    error: str | None = None
    gathers: bool = False
    arguments: dict[str, str] = field(default_factory=dict)

    def sources_of(self, arguments: Iterable[str]) -> tuple[int, ...]:
        return tuple(sorted({one for name in arguments for one in self.referenced.get(name, ())}))

    @property
    def refused(self) -> bool:
        """It was answered without running or waiting, as it would be under any schedule."""
        return not self.attempts and self.error not in (None, "denied") and not self.prevented

    @property
    def prevented(self) -> bool:
        """The schedule kept it from running, so under another it may run."""
        return not self.attempts and self.error in ("skipped", "rate_limited")


@_stored
@dataclass(slots=True)
class Batch:
    """Attributes:
    time: When it began, as a Unix time.
    seconds: How long it took when it was recorded.
    closed: When its stream ended, from its start.
    """

    steps: Annotated[list[Step], Field(max_length=20_000)]
    tools: dict[str, ToolSpec]
    limits: dict[str, LimitSpec] = field(default_factory=dict)
    time: Annotated[float, Field(ge=0, le=1e11)] = 0.0
    seconds: Seconds | None = None
    closed: Seconds = 0.0

    def __post_init__(self) -> None:
        for index, step in enumerate(self.steps):
            if step.tool not in self.tools:
                raise ValueError(f"`steps[{index}]` calls {step.tool!r}, which is not in `tools`")
            if step.sources and max(step.sources) >= index:
                raise ValueError(f"`steps[{index}].sources` must be indexes of earlier steps")
            if not {*step.keyed_by, *step.sources_of(step.referenced)}.issubset(step.sources):
                raise ValueError(f"`steps[{index}]` is keyed by or refers to what is no source")
            for limit, _, _ in step.needs:
                if limit not in self.limits:
                    raise ValueError(f"`steps[{index}]` needs {limit!r}, which is not in `limits`")


@dataclass(slots=True)
class Script:
    """Batches in order of arrival. Where they describe a tool or limit twice, the last counts."""

    batches: list[Batch]
    tools: dict[str, ToolSpec]
    limits: dict[str, LimitSpec]

    @classmethod
    def of(cls, batches: Iterable[Batch]) -> "Script":
        script = cls(sorted(batches, key=lambda batch: batch.time), {}, {})
        for batch in script.batches:
            script.tools |= batch.tools
            script.limits |= batch.limits
        return script

    def steps(self) -> Iterable[Step]:
        return (step for batch in self.batches for step in batch.steps)

    def changed(self, tool: str, change: Callable[[Step], dict[str, Any]]) -> "Script":
        """A copy in which each step of this tool has the fields that `change(step)` gives."""
        batches = []
        for batch in self.batches:
            if tool in batch.tools:
                steps = [replace(s, **change(s)) if s.tool == tool else s for s in batch.steps]
                batch = replace(batch, steps=steps)
            batches.append(batch)
        return replace(self, batches=batches)


@cache
def _adapter() -> TypeAdapter[Batch]:
    return TypeAdapter(Batch)


def write_line(batch: Batch) -> bytes:
    head = f'{{"format":"{FORMAT}","version":{VERSION},'.encode()
    return head + _adapter().dump_json(batch, exclude_defaults=True)[1:] + b"\n"


def read_line(record: Record) -> Batch:
    if not isinstance(record.value, dict) or record.value.get("format") != FORMAT:
        raise record.error(f'not a recorded batch: it lacks "format": "{FORMAT}"')
    fields = {name: value for name, value in record.value.items() if name != "format"}
    if (version := fields.pop("version", None)) != VERSION:
        raise record.error(f"recorded in format {version!r}; this toolweave reads format {VERSION}")
    return replace(record, value=fields).parse(Batch)


class Link(NamedTuple):
    """Why the step at `target` must wait for the one at `source`."""

    source: int
    target: int
    kind: str
    edge: Any
    node: Any

    @property
    def on_key(self) -> bool:
        """The two conflict over a resource, which the order among writes for approval is not."""
        return self.edge.claims is not None and self.edge.claims[0][0] != ALL_WRITES

    @property
    def reason(self) -> str:
        return describe_edge(self.edge, self.node)


@dataclass(eq=False, slots=True)
class _Node:
    """As much of a job as the core needs to find and word its edges."""

    position: int
    claims: Sequence[Claim]
    sources: Sequence["_Node"]
    alone: bool
    preconditions: Sequence["_Node"] = ()  # a recording has them among the sources


def links(batch: Batch, tools: dict[str, ToolSpec]) -> list[Link]:
    """The batch's graph once every key is known, ordered by target."""
    edges = Edges()
    nodes: list[Any] = []
    found = []
    ordered = any(step.alone for step in batch.steps)
    for index, step in enumerate(batch.steps):
        claims: list[Claim] = list(step.keys)
        if ordered and not step.gathers and (step.alone or tools[step.tool].writes):
            claims.append((ALL_WRITES, WRITE if step.alone else READ))
        nodes.append(_Node(index + 1, claims, [nodes[one] for one in step.sources], step.alone))
        for edge in edges.add(nodes[-1]):
            found.append(Link(edge.source.position - 1, index, edge.kind, edge, nodes[-1]))
    return found
