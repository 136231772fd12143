"""What the `run_script` tool of each framework does."""

from collections.abc import Callable
from typing import Any

from toolweave import Orchestrator, ToolOptions, Verbatim
from toolweave.lowlevel import derive, engine_of, listing

from .._common.render import render
from .permissions import nobody

OPTIONS: ToolOptions = {
    "marks": {"code": Verbatim},
    "read_only": lambda: False,
    "confirm_untrusted": False,
}
"""How a drop-in orders a script: as a write of anything, whose failure skips later writes.

After untrusted content it is the script's own writes that ask, each with its arguments.
"""


class ScriptRunner:
    """Runs scripts over an orchestrator's tools, each in a session of its own.

    Attributes:
        definition: The tool's name, description and schema.

    Raises:
        ValueError: A tool needs approval, and the orchestrator has no `approve`.
    """

    def __init__(self, orchestrator: Orchestrator, caller: Callable[[Any], Any] | None) -> None:
        from .. import scripts  # only now, as it needs an extra of its own

        tools = orchestrator.offered()
        if engine_of(orchestrator).approve is None:
            if asking := [one.name for one in tools if one.confirm]:
                raise ValueError(
                    f"a script cannot pause in a framework, and these tools need approval: "
                    f"{listing(asking)}. Give the orchestrator approve=, or them confirm=False"
                )
            orchestrator = derive(orchestrator, approve=nobody)
        self._orchestrator, self._caller, self._session = orchestrator, caller, scripts.Session
        self.definition = scripts.definition(tools, persistent=False)

    async def run(self, code: Any, deps: Any) -> tuple[str, bool]:
        """What the model is to read of a script, and whether the script succeeded."""
        if not isinstance(code, str):
            return "The argument 'code' must be the script, as a string.", False
        caller = self._caller and self._caller(deps)
        outcome = await self._session(self._orchestrator).run(code, caller=caller, deps=deps)
        return render(outcome.as_result(""), envelope=False), outcome.error is None
