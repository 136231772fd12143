"""How a woven agent and its tools look to the run that is under way in this task."""

from contextvars import ContextVar
from typing import Any

from ..toolbox import Toolbox
from .intercept import changed_copy

TOOLBOX = "_toolweave_toolbox"
"""The attribute of a woven agent that holds its options."""


def toolbox_of(agent: Any) -> Toolbox | None:
    """The agent's options and declarations, if it is woven."""
    toolbox: Toolbox | None = getattr(agent, TOOLBOX, None)
    return toolbox


class RunView:
    """One step of a run, from the listing of its tools on. It holds nothing of the application's.

    Attributes:
        asking: The model is being asked, and is to see schemas that admit references.
        may_have_skips: Some call of the step may be answered with a skip.
    """

    asking = False
    may_have_skips = True

    def __init__(self, agent: object, shown: dict[int, dict[str, Any]]) -> None:
        self._agent, self._shown = id(agent), shown

    def is_of(self, agent: object) -> bool:
        """Whether the step is this agent's."""
        return self._agent == id(agent)

    def shown(self, tool: object, attribute: str, own: Any) -> Any:
        """What an attribute of a tool reads as."""
        changes = self._shown.get(id(tool)) if self.asking else None
        return own if changes is None else changes[attribute]

    def as_shown(self, tool: Any) -> Any:
        """The tool, or a copy of it that always reads as it does for the model."""
        changes = self._shown.get(id(tool)) if self.asking else None
        return tool if changes is None else changed_copy(tool, changes)


CURRENT: ContextVar[RunView | None] = ContextVar("toolweave_run_view", default=None)
