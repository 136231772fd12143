"""What the client, the workflow and its activities tell each other.

Temporal stores all of it, so a change that an open workflow could not read needs a new `VERSION`.
A call's place is its position as text, or `3.0` for the first item of an `[each]` call.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal, TypeVar

from pydantic import TypeAdapter
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue

from toolweave._base.calls import Decision, Error
from toolweave._scheduling.claims import Claim

T = TypeVar("T")

VERSION = 1
TASK_QUEUE = "toolweave"


@dataclass(slots=True)
class Asker:
    """A `Caller`, or with no `scopes` at all, a caller given as a string."""

    id: str
    scopes: list[str] | None = None
    tenant: str | None = None


@dataclass(slots=True)
class Visit:
    """One `run` or `resume` of a batch.

    Attributes:
        trace: The W3C headers of the client's span.
        fingerprint: Of the calls, if the batch is being repeated by its key.
    """

    id: str
    caller: Asker | None
    timeout: float | None
    trace: dict[str, str]
    decisions: list[tuple[str, Decision]] = field(default_factory=list)
    fingerprint: str | None = None


@dataclass(slots=True)
class Order:
    """The workflow's input. Each of `calls` is an id, a name and the arguments as text."""

    version: int
    batch: str
    calls: list[list[str]]
    cut: Error | None
    only: list[str] | None
    untrusted: bool
    prompt: Any
    attachment: str | None
    worker_timeout: float
    max_value_size: int
    visit: Visit


@dataclass(slots=True)
class Stop:
    visit: str
    reason: Error


@dataclass(slots=True)
class Admission:
    """What is to become of a visit to a batch that already exists.

    Attributes:
        problem: The kind of exception that the visitor gets, and its message.
        answered_by: An earlier visit whose results stand, because this one brings nothing new.
        waits: How many the workflow has announced in its history so far.
    """

    problem: tuple[Literal["caller", "value"], str] | None = None
    answered_by: str | None = None
    waits: int = 0
    calls: list[list[str]] = field(default_factory=list)
    attachment: str | None = None


@dataclass(slots=True)
class Setting:
    """What an activity must know of its batch. `secrets` are to be kept out of its records."""

    batch: str
    caller: Asker | None
    trace: dict[str, str]
    only: list[str] | None
    untrusted: bool
    secrets: list[str]
    prompt: Any = None


@dataclass(slots=True)
class Planned:
    """A call as the planner leaves it.

    Attributes:
        targets: The position that each of its references names.
        narrows: Its keys depend on a reference.
        untrusted, secret: What its value passes on to the calls that use it.
    """

    position: int
    order: int
    claims: list[Claim]
    writes: bool
    idempotent: bool
    refusal: Error | None
    targets: dict[str, int]
    narrows: bool
    untrusted: list[str]
    secret: bool


@dataclass(slots=True)
class Plan:
    """Attributes:
    calls: In the order they are to run.
    asks: The workers have an `approve` callback.
    """

    calls: list[Planned]
    secrets: list[str]
    asks: bool
    approval_ttl: float


@dataclass(slots=True)
class Source:
    """A call whose value another uses. `json` is that value, where it is needed and has come."""

    position: int
    name: str
    untrusted: list[str]
    secret: bool
    span: int | None
    json: str | None = None


@dataclass(slots=True)
class Verdict:
    """A call with its references followed and its permission checked.

    Attributes:
        claims: None leaves them as they were.
        parts: The JSON that each reference stands for. Only these travel on, not whole values.
        filled: Characters that references put in.
        reason: Why it needs approval, if it does.
        shown, digest: The arguments as an approver sees them, and what the approval is tied to.
        items: One per element, for an `[each]` call.
        hidden: The parameters that a printed request leaves out.
    """

    claims: list[Claim] | None
    error: Error | None = None
    alone: bool = False
    parts: dict[str, str] | None = None
    filled: int = 0
    secrets: list[str] = field(default_factory=list)
    reason: str = ""
    shown: str = ""
    digest: str = ""
    items: "list[Verdict] | None" = None
    hidden: list[str] = field(default_factory=list)


@dataclass(slots=True)
class Subject:
    """One call, with all that a worker needs to rebuild its job.

    Attributes:
        stale: It was checked before a pause, so its permission is to be checked again.
        error: How it ended, if it is only to be recorded.
    """

    position: int
    item: int | None
    call: list[str]
    targets: dict[str, int]
    refusal: Error | None
    verdict: Verdict | None
    decision: Decision | None = None
    stale: bool = False
    attempts: int = 0
    waited: dict[str, float] = field(default_factory=dict)
    error: Error | None = None
    provisional: bool = False


@dataclass(slots=True)
class Work:
    """An activity's input.

    Attributes:
        binds: How many of `subjects`, from the first, want a verdict. The rest want their claims.
        count, filled: The batch's calls so far, and what references have put into them.
        room: Bytes that one call's outcome may take.
        followed: Some call of the batch has yet to start.
    """

    setting: Setting
    subjects: list[Subject]
    sources: list[Source]
    binds: int = 0
    count: int = 0
    filled: int = 0
    room: int = 0
    followed: bool = False


@dataclass(slots=True)
class Outcome:
    """How a call ended. It is a `Result` but for its name and its place in time.

    Attributes:
        seconds: From its first attempt to its end.
        media: The data in base64, the media type and the name of each.
        still_running: Its thread could not be stopped.
        interrupted: Its worker was shutting down, and another may run it.
    """

    error: Error | None
    json: str = "null"
    attempts: int = 0
    seconds: float = 0.0
    timestamp: float = 0.0
    untrusted: list[str] = field(default_factory=list)
    media: list[tuple[str, str, str | None]] = field(default_factory=list)
    waited: dict[str, float] = field(default_factory=dict)
    span: int | None = None
    still_running: bool = False
    interrupted: bool = False


@dataclass(slots=True)
class Pending:
    reason: str
    shown: str
    read_only: bool
    untrusted: list[str]
    expires: float
    hidden: list[str] = field(default_factory=list)


@dataclass(slots=True)
class Entry:
    """A call started, or with an `outcome`, was answered.

    Attributes:
        at: Seconds from the start of the visit.
        items: How many it has, if it is an `[each]` call. Their entries hold its value.
    """

    position: int
    item: int | None
    at: float
    outcome: Outcome | None = None
    pending: Pending | None = None
    items: int | None = None
    provisional: bool = False

    @property
    def name(self) -> str:
        """Tells it from the visit's other entries."""
        return place_of(self.position, self.item) + ("" if self.outcome else "+")


@dataclass(slots=True)
class Page:
    """Some of a visit's entries. It is `last` if the visit has ended and none are left."""

    visit: str
    entries: list[Entry]
    more: bool
    last: bool


def place_of(position: int, item: int | None) -> str:
    return str(position) if item is None else f"{position}.{item}"


def _encode(message: object) -> bytes:
    text = json.dumps(message, default=_fields, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="surrogatepass")  # as a file name or a model's id may need


def _fields(message: Any) -> dict[str, Any]:
    return {name: getattr(message, name) for name in message.__dataclass_fields__}


def size_of(message: object) -> int:
    return len(_encode(message))


def fitting(messages: Iterable[T], room: int) -> list[T]:
    """As many as fit in `room` bytes, from the first."""
    taken = []
    for message in messages:
        room -= size_of(message) + 1
        if room < 0:
            break
        taken.append(message)
    return taken


def pack(message: object) -> RawValue:
    """Its size is then known, whichever converter the client has. Codecs still apply."""
    return RawValue(Payload(metadata={"encoding": b"json/plain"}, data=_encode(message)))


def unpack(kind: type[T], packed: RawValue) -> T:
    message: T = _adapter(kind).validate_python(json.loads(packed.payload.data))  # type: ignore[arg-type]
    return message


_adapter = cache(TypeAdapter)
