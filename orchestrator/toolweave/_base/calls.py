"""What goes into a batch and what comes out of it: calls, results, errors and events."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic_core import core_schema

CAUSES = ("data", "claims", "turn", "approval", "rate", "slots", "backoff")
"""Everything a call can wait for."""


@dataclass(slots=True)
class Call:
    """One tool call as the model wrote it.

    Example:
        ```python
        Call("call_1", "get_order", {"order_id": 7})
        ```

    Attributes:
        id: The provider's id for the call. It may be empty or repeated, so a batch knows its calls
            by their positions instead.
        name: The tool to run.
        arguments: A mapping, or the JSON text of one.
    """

    id: str
    name: str
    arguments: Mapping[str, Any] | str | None = None


@dataclass(frozen=True, slots=True)
class Error:
    """Why a call failed, in words meant for the model.

    Attributes:
        code: The kind of failure, such as `invalid_arguments` or `timeout`.
        message: What happened.
        retryable: Whether the same call might succeed later.
        suggestion: What the model can do about it.
    """

    code: str
    message: str
    retryable: bool = False
    suggestion: str | None = None


class Media:
    """An image or file in a tool's value.

    Adapters send it in the provider's own form. The value's JSON holds a short description of it.

    Args:
        data: The file's content.
        media_type: Such as `image/png`.
        name: The file name to show the model.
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
    """The one answer that a call gets, whether or not its tool ran.

    Attributes:
        id: The call's id.
        name: The tool that the call named.
        position: The call's place in its batch, from 1.
        value: What the tool returned.
        json: The value as JSON text, taken when the call ended. References and adapters read
            this, so a later change to `value` reaches neither.
        error: Why the call failed, or None. A call that `tool(failed=)` failed has a value too.
        attempts: How many times the tool was started.
        started: Seconds from the start of the batch to the first attempt, or to the answer.
        ended: Seconds from the start of the batch to the answer.
        timestamp: The Unix time of the answer.
        untrusted: The `untrusted` tools whose output this is, or was made from.
        media: The images and files in the value.
        items: For an `[each]` call, one result per element, in order.
        note: What the model must be told beside the value, such as that the person who approved
            the call changed its arguments.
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
    note: str | None = field(default=None, repr=False)

    @property
    def ok(self) -> bool:
        """Whether the call succeeded."""
        return self.error is None

    @property
    def waited(self) -> dict[str, float]:
        """Seconds spent waiting, by cause, such as `rate` or `approval`."""
        return dict.fromkeys(CAUSES, 0.0) | (self._waited or {})


def gather_items(whole: Result, items: Sequence[Result]) -> Result:
    """Complete the result of an `[each]` call, whose `error` is set, from those of its items."""
    whole.items = tuple(items)
    whole.attempts = sum(item.attempts for item in items)
    whole.media = tuple(one for item in items for one in item.media)
    whole.started = min((item.started for item in items), default=whole.started)
    notes = [f"Item {index}: {item.note}" for index, item in enumerate(items) if item.note]
    whole.note = " ".join(notes) or None
    if notes:  # a sub-agent's may quote outside content
        marks = (name for one in (whole, *items) for name in one.untrusted)
        whole.untrusted = tuple(dict.fromkeys(marks))
    if whole.ok:
        whole.value = [item.value for item in items]
        whole.json = f"[{','.join(item.json for item in items)}]"
    return whole


@dataclass(slots=True)
class Event:
    """News of one call, for an application that watches a batch while it runs.

    Attributes:
        kind: The call `started`, reported `progress` through its `Context`, or `finished`.
        position: The call's place in its batch, from 1.
        id: The call's id.
        name: The tool that the call named.
        item: The index of the element, in an `[each]` call.
        result: Set when the call has finished.
        message: For progress, what the tool is doing.
        done: For progress, how much it has done, in units of its own.
        total: For progress, how much there is to do.
    """

    kind: Literal["started", "progress", "finished"]
    position: int
    id: str
    name: str
    item: int | None = None
    result: Result | None = None
    message: str | None = None
    done: float | None = None
    total: float | None = None


class TurnCutOff(Exception):
    """Raised by an iterable of calls to say that the model's turn did not end normally.

    Reads finish, no write runs, and the batch returns its results as usual.
    """
