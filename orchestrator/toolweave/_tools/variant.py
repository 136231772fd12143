"""Copies of a tool that behave otherwise, for code that acts tools out or reorders them."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from copy import copy
from typing import Any, Protocol, TypedDict, Unpack

from .._base.hooks import Hook
from .._scheduling.claims import Claim
from .tool import AnyTool


class Declares(Protocol):
    """Says what a tool's calls touch. A tool's `declaration` is one."""

    @property
    def names(self) -> Collection[str]:
        """The parameters that the keys depend on."""

    @property
    def names_files(self) -> bool:
        """Whether any key may be a `file:` key."""

    @property
    def words(self) -> Collection[str]:
        """The segments of keys that come from no argument."""

    def claims(self, values: Mapping[str, Any], caller: Any, deps: Any) -> list[Claim]:
        """The claims of a call with these values. They widen where a value is absent."""


class ToolChanges(TypedDict, total=False):
    """What a variant may change. `Tool` describes each attribute; `run` must be async."""

    name: str
    run: Callable[..., Awaitable[Any]]
    declaration: Declares
    read_only: bool
    confirm: bool | Hook
    untrusted: bool
    returns_secrets: bool
    scopes: frozenset[str]
    needs: Sequence[Hook]
    max_retries: int
    timeout: float | None


def variant(tool: AnyTool, **changes: Unpack[ToolChanges]) -> AnyTool:
    """A copy of `tool` with these attributes changed.

    Unlike `tool(other, ...)` this takes microseconds, since the signature is not built again.
    """
    made = copy(tool)
    vars(made).update(changes)
    made.is_async = made.is_async or "run" in changes
    return made
