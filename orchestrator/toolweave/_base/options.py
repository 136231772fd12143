"""What an application can say about one batch, and the sizes past which input is refused."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, TypedDict


class ResumeOptions(TypedDict, total=False):
    """Options that every way of starting a batch takes.

    Attributes:
        timeout: Seconds for the whole batch, waits included.
        caller: Who asks: a `Caller`, a string, or any object with `id` and `scopes`.
        deps: The application's per-request object, such as a database session. It is never stored.
        parent: The `Context` of the tool that starts this batch. A batch finds that tool by
            itself, except in a thread that lacks the tool's context variables.
    """

    timeout: float | None
    caller: Any
    deps: Any
    parent: Any


class RunOptions(ResumeOptions, total=False):
    """Options of a new batch.

    Attributes:
        key: Makes the batch idempotent: run again with this key, it returns what was stored.
        only: Names or tags of the tools that this batch may call.
        untrusted: The conversation holds untrusted content. `sensitive` tools are then withheld,
            and writes need approval even with `confirm=False`.
        references: False takes all arguments as plain data, with no `{{call:1}}` filled in.
        prompt: The model's input, for the audit record.
        attachment: Gives text to store if the batch pauses; `resume` hands it back.
    """

    key: str | None
    only: Collection[str] | None
    untrusted: bool
    references: bool
    prompt: Any
    attachment: Callable[[], str] | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Sizes:
    """Past these, a call is answered with `too_large`. `Orchestrator` describes each."""

    max_calls: int
    max_items: int
    max_depth: int
    max_argument_size: int
    max_resolved_size: int
    max_batch_size: int
