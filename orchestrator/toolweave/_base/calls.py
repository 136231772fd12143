"""What goes into a batch and what comes out of it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, overload

from pydantic_core import core_schema

CAUSES = ("data", "claims", "turn", "approval", "rate", "slots", "backoff")
"""Everything a call can wait for."""


@dataclass(slots=True)
class Call:
    """One tool call as the model wrote it. Its identity is its position, not its id."""

    id: str
    name: str
    arguments: Mapping[str, Any] | str | None = None


@dataclass(frozen=True, slots=True)
class Error:
    """Why a call failed, in words meant for the model."""

    code: str
    message: str
    retryable: bool = False
    suggestion: str | None = None


class Media:
    """An image or file in a tool's value.

    Adapters send it in the provider's own form. The value's JSON holds a short description of it.
    """

    # Not a dataclass: pydantic would serialise the bytes instead of handing the object to us.
    __slots__ = ("data", "media_type", "name")

    def __init__(self, data: bytes, media_type: str, name: str | None = None) -> None:
        self.data = data
        self.media_type = media_type
        self.name = name

    def __repr__(self) -> str:
        return f"Media(<{len(self.data)} bytes>, {self.media_type!r}, {self.name!r})"

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> core_schema.CoreSchema:
        return core_schema.json_or_python_schema(
            core_schema.any_schema(), core_schema.is_instance_schema(cls)
        )


@dataclass(slots=True)
class Result:
    """The one answer a call gets.

    Attributes:
        json: The value as JSON text, taken when the call ended. References and adapters read
            this, so a later change to `value` reaches neither.
        attempts: How many times the tool was started.
        started: Seconds from the start of the batch to the first attempt, or to the answer.
        ended: Seconds from the start of the batch to the answer.
        timestamp: The Unix time of the answer.
        untrusted: The `untrusted` tools whose output this is, or was made from.
        items: For an `[each]` call, one result per element, in order.
    """

    id: str
    name: str
    position: int
    value: Any = None
    json: str = field(default="null", repr=False)
    error: Error | None = None
    attempts: int = 0
    started: float = field(default=0.0, repr=False)
    ended: float = field(default=0.0, repr=False)
    timestamp: float = field(default=0.0, repr=False)
    untrusted: tuple[str, ...] = field(default=(), repr=False)
    media: tuple[Media, ...] = field(default=(), repr=False)
    items: "tuple[Result, ...] | None" = field(default=None, repr=False)
    _waited: dict[str, float] | None = field(default=None, repr=False)

    @property
    def ok(self) -> bool:
        return self.error is None

    @property
    def waited(self) -> dict[str, float]:
        """Seconds spent waiting, by cause."""
        return dict.fromkeys(CAUSES, 0.0) | (self._waited or {})


@dataclass(frozen=True, slots=True)
class Request:
    """A call with its final arguments, put to a policy or to a person.

    Attributes:
        item: The index of the element, in an `[each]` call.
        reason: Why approval is needed. Empty for a policy.
        untrusted: The `untrusted` tools that the arguments came from.
        expires: The Unix time after which a paused call can no longer be approved.
    """

    position: int
    id: str
    name: str
    arguments: Mapping[str, Any]
    reason: str = ""
    item: int | None = None
    caller: Any = None
    read_only: bool = False
    untrusted: tuple[str, ...] = ()
    expires: float | None = None


@dataclass(frozen=True, slots=True)
class Decision:
    """An answer to a request for approval, with who gave it and a message for the model."""

    approved: bool
    by: str | None = None
    message: str | None = None

    def __bool__(self) -> bool:
        return self.approved


Decisions = Mapping[Any, bool | Decision]
"""Keyed by position, or by `(position, item)` for one element of an `[each]` call."""


class Results(Sequence[Result]):
    """A batch's results, in call order.

    Attributes:
        id: Names the batch to `resume`.
        pending: The calls that wait for approval.
        trace_id: The batch's trace as 32 hex digits, if one was recorded.
        attachment: What the `attachment` option stored with the batch, after `resume`.
    """

    __slots__ = ("_results", "attachment", "id", "pending", "trace_id")

    def __init__(
        self,
        results: list[Result],
        id: str,
        pending: tuple[Request, ...] = (),
        trace_id: str | None = None,
        attachment: str | None = None,
    ) -> None:
        self._results = results
        self.id = id
        self.pending = pending
        self.trace_id = trace_id
        self.attachment = attachment

    @overload
    def __getitem__(self, index: int) -> Result: ...
    @overload
    def __getitem__(self, index: slice) -> list[Result]: ...
    def __getitem__(self, index: int | slice) -> Result | list[Result]:
        return self._results[index]

    def __iter__(self) -> Iterator[Result]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def __repr__(self) -> str:
        return f"Results({self._results!r})"


@dataclass(frozen=True, slots=True)
class Event:
    """A call started or finished. `item` is set for one element of an `[each]` call."""

    kind: Literal["started", "finished"]
    position: int
    id: str
    name: str
    item: int | None = None
    result: Result | None = None


class TurnCutOff(Exception):
    """Raised by an iterable of calls to say that the model's turn did not end normally.

    Reads finish, no write runs, and the batch returns its results as usual.
    """
