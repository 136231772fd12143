"""What one adapter was set up with. Every part of a turn reads this, and none changes it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from toolweave import Orchestrator

from .._common.read_result import ClippedValues
from .._common.script_names import RUN_SCRIPT
from .format import Format
from .names import Names

if TYPE_CHECKING:
    from ..scripts import Session

Fields = Mapping[str, Mapping[str, Any]]
"""A provider's own fields for tool definitions, by tool name, by tag, or "*" for all tools."""

Scripts = bool | Literal["only"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """The options of `Adapter`, which describes them, and what follows from them.

    Attributes:
        orchestrator: The application's.
        runner: Runs the direct calls: `orchestrator`, with the tools of `clipped` if there are any.
        clipped: The store behind `read_result`, if that is offered.
    """

    orchestrator: Orchestrator
    runner: Orchestrator
    format: Format
    names: Names
    clipped: ClippedValues | None
    references: bool
    strict: bool
    run_batch: bool
    scripts: Scripts
    final_answer: bool
    fields: Fields
    envelope: bool
    max_result_size: int
    max_turn_size: int
    max_stream_size: int

    def __post_init__(self) -> None:
        if min(self.max_result_size, self.max_turn_size, self.max_stream_size) < 1:
            raise ValueError("max_result_size, max_turn_size and max_stream_size must be positive.")
        if self.scripts not in (True, False, "only"):
            raise ValueError(f'scripts= takes True, False or "only", not {self.scripts!r}.')
        if self.scripts and RUN_SCRIPT in self.names.registered:
            raise ValueError(f"scripts=True, but a tool is already called {RUN_SCRIPT}.")

    def new_session(self) -> "Session":
        """An empty session for a conversation's scripts."""
        from ..scripts import Session

        return Session(self.orchestrator, final_answer=self.final_answer)
