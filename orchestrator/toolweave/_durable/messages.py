"""The facts about a batch that travel between a client, a workflow engine and its workers.

An engine stores these, so the stored name and the meaning of a field never change. An `alias` is
the name under which a field is stored. Keyword-only fields are absent from batches that release
0.1.0 began, and their defaults say what those batches meant.

A call's place is its position as text, or `3.0` for the first item of an `[each]` call.
"""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from .._base.caller import Caller, identity_of, scopes_of
from .._base.calls import Error
from .._base.requests import Decision
from .._base.text import shorten
from .._planning.redaction import revealed
from .._scheduling.claims import Claim

Progress = tuple[str, float | None, float | None]
"""What a tool gave to `Context.progress`: a message, how much is done, and the total."""


def place_of(position: int, item: int | None) -> str:
    """The place of a call, or of one of its items."""
    return str(position) if item is None else f"{position}.{item}"


@dataclass(slots=True)
class StoredCaller:
    """A `Caller`, or with no `scopes` at all, a caller that was given as a string."""

    id: str
    scopes: list[str] | None = None
    tenant: str | None = None

    @property
    def identity(self) -> str | None:
        """Text that is equal for the same caller, whatever its scopes."""
        return identity_of(restore_caller(self))


def store_caller(caller: Any) -> StoredCaller | None:
    """The form in which a batch's `caller` travels.

    Raises:
        TypeError: It is some other object. A copy could hold its tokens, or lack what a policy
            looks at.
    """
    if caller is None or isinstance(caller, str):
        return None if caller is None else StoredCaller(caller)
    if type(caller) is not Caller:
        kind = type(caller).__name__
        raise TypeError(f"in a durable batch, caller= is a Caller or a string, not {kind}")
    tenant = None if caller.tenant is None else str(caller.tenant)
    return StoredCaller(str(caller.id), sorted(scopes_of(caller)), tenant)


def restore_caller(stored: StoredCaller | None) -> Caller | str | None:
    """The caller that `store_caller` was given."""
    if stored is None or stored.scopes is None:
        return stored.id if stored else None
    return Caller(stored.id, tuple(stored.scopes), stored.tenant)


def store_decision(decision: Decision) -> Decision:
    """The decision in JSON form, with its texts bounded. Only a plain yes counts."""
    by, message = (one and shorten(str(one), 2000) for one in (decision.by, decision.message))
    arguments = None if decision.arguments is None else revealed(dict(decision.arguments))
    return Decision(decision.approved is True, by or None, message or None, arguments)


@dataclass(slots=True)
class BatchFacts:
    """What a worker must know of a batch. Those not listed here are options of `run`.

    Attributes:
        batch: Its id.
        trace: The W3C headers of the client's span.
        secrets: The texts to keep out of errors and records.
    """

    batch: str
    caller: StoredCaller | None
    trace: dict[str, str]
    only: list[str] | None
    untrusted: bool
    secrets: list[str]
    prompt: Any = None
    _: KW_ONLY
    references: bool = True


@dataclass(slots=True)
class PlannedCall:
    """A call as the planner leaves it. Those not listed here are as in a `Step`.

    Attributes:
        idempotent: Its tool may be run twice, even if it writes.
        refusal: Why it cannot run as written.
        targets: The position that each of its references names.
        narrows: Its keys depend on a reference.
        untrusted: The `untrusted` tools that its value would come from.
        secret: Its value may hold something sensitive.
        preconditions: The positions of the calls that must succeed before it may write.
        priority: It is stored, so that a change in how calls are ranked alters no replay.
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
    _: KW_ONLY
    preconditions: tuple[int, ...] = ()
    priority: float = 0.0


@dataclass(slots=True)
class PlannedBatch:
    """A batch as the planner leaves it.

    Attributes:
        calls: In the order that they are to run.
        secrets: Those in the arguments as written.
        asks: The workers have an `approve` callback, so the batch never pauses.
        approval_ttl: Seconds for which a paused call can be approved.
    """

    calls: list[PlannedCall]
    secrets: list[str]
    asks: bool
    approval_ttl: float


@dataclass(slots=True)
class SourceCall:
    """A call whose value another uses. Those not listed here are as in `PlannedCall`.

    Attributes:
        span: The id of its span, to link to.
        json: Its value, if that has come and references have yet to be followed into it.
        each: That value is the list of an `[each]` call's items.
    """

    position: int
    name: str
    untrusted: list[str]
    secret: bool
    span: int | None
    json: str | None = None
    _: KW_ONLY
    each: bool = False


@dataclass(slots=True)
class CheckedCall:
    """A call with its references followed and its permission checked.

    Attributes:
        claims: None leaves them as they were.
        error: Why it may not run.
        alone: It keeps its order with every write.
        parts: The JSON that each reference stands for, if its arguments are valid. Only these
            travel on, and not the whole values that they are parts of.
        filled: Characters that references put in.
        secrets: Those that its references brought.
        reason: Why it needs approval, if it does. The next two are then set.
        shown: The JSON of the arguments that an approver sees.
        digest: What the approval is tied to.
        items: One for each element, if it is an `[each]` call.
        hidden: The parameters that hold secrets. Release 0.1.0 has only this to mask by.
        masked: `shown` with its secrets masked, if it has any.
        pinned: The values in `shown` that validation made. The call is to run with these,
            whatever validation makes next time.
        writes: Whether it writes, if its arguments decide that.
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
    items: "list[CheckedCall] | None" = None
    hidden: list[str] = field(default_factory=list)
    _: KW_ONLY
    masked: str | None = None
    pinned: dict[str, Any] | None = None
    writes: bool | None = None


@dataclass(slots=True)
class AssignedCall:
    """One call or item, with all that a worker needs to take it up.

    Attributes:
        call: Its id, its name and the text of its arguments.
        targets: From its `PlannedCall`.
        refusal: Likewise.
        checked: What `CallWorker.check` said of it, if it has got that far.
        decision: The answer to its request for approval.
        stale: It was checked before a pause, so its permission is to be checked again.
        attempts: How many times its tool has been started.
        waited: Seconds spent waiting so far, by cause.
        error: How it ended, if it is only to be reported.
        provisional: That answer stands only until the batch is resumed.
        priority: Its step's, for when limits are short.
    """

    position: int
    item: int | None
    call: list[str]
    targets: dict[str, int]
    refusal: Error | None
    checked: CheckedCall | None = field(metadata={"alias": "verdict"})
    decision: Decision | None = None
    stale: bool = False
    attempts: int = 0
    waited: dict[str, float] = field(default_factory=dict)
    error: Error | None = None
    provisional: bool = False
    _: KW_ONLY
    priority: float = 0.0


@dataclass(slots=True)
class Assignment:
    """Some calls of a batch, given to a worker.

    Attributes:
        sources: The calls whose values they use.
        binds: How many of `calls`, from the first, are to be checked in full. Of the rest, only
            the claims are wanted.
        count: How many calls and items the batch has so far.
        filled: How many characters references have put into them.
        max_size: Bytes that one call's outcome may take.
        followed: Some call of the batch has yet to start.
        reports: How many times the worker may send the call's progress.
    """

    facts: BatchFacts = field(metadata={"alias": "setting"})
    calls: list[AssignedCall] = field(metadata={"alias": "subjects"})
    sources: list[SourceCall]
    binds: int = 0
    count: int = 0
    filled: int = 0
    max_size: int = field(default=0, metadata={"alias": "room"})
    followed: bool = False
    _: KW_ONLY
    reports: int = 0


@dataclass(slots=True)
class CallOutcome:
    """How a call ended. Those not listed here are as in a `Result`.

    Attributes:
        seconds: From its first attempt to its end.
        media: The data in base64, the media type and the name of each.
        span: The id of its span.
        still_running: Its thread could not be stopped.
        interrupted: Its worker gave it up, and it is safe to run on another.
        wrote: It is a write, and its tool was started.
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
    _: KW_ONLY
    note: str | None = None
    wrote: bool = False


@dataclass(slots=True)
class PendingCall:
    """A request for approval. Its fields are as in a `Request` and a `CheckedCall`."""

    reason: str
    shown: str
    read_only: bool
    untrusted: list[str]
    expires: float
    hidden: list[str] = field(default_factory=list)
    _: KW_ONLY
    masked: str | None = None


@dataclass(slots=True)
class News:
    """A call has started, reported `progress`, or been answered with an `outcome`.

    Attributes:
        at: Seconds from the start of the run.
        pending: Its request, if that answer is that it waits for approval.
        items: How many it has, if it is an `[each]` call. Their outcomes hold its value.
        provisional: Its answer stands only until the batch is resumed.
        report: Counts the call's reports of progress, from 1.
        again: How often the call has been planned again in this run, after an edit of an earlier
            one. The latest outcome stands.
    """

    position: int
    item: int | None
    at: float
    outcome: CallOutcome | None = None
    pending: PendingCall | None = None
    items: int | None = None
    provisional: bool = False
    _: KW_ONLY
    progress: tuple[Progress, ...] = ()
    report: int = 0
    again: int = 0

    @property
    def name(self) -> str:
        """Tells it from all the other news of its run."""
        kind = "" if self.outcome else f"+{self.report or ''}"
        return place_of(self.position, self.item) + kind + "'" * self.again
