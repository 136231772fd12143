"""The calls of one model response, run as one open batch.

Once a call ends the framework's run or is cancelled, no other call starts. The subclasses differ
in who opens and closes the batch, and in how the framework waits for each call.
"""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from toolweave import Call
from toolweave.lowlevel import AnyTool, DrivenBatch, open_batch

from .attempts import Attempts
from .calls import Status, TurnCall, link
from .declared import DeclaredTool
from .feeder import Feeder
from .permissions import Permissions
from .toolbox import Toolbox, unknown_tool


class Turn:
    """A turn's calls. `settle` each, as offered or as one that the framework will not run.

    Args:
        deps: The framework's per-run object.
        tools: This run's tools by name, if they may differ from those last seen by `toolbox`.
        references: False, to take the arguments as they are whatever `toolbox` says.

    Attributes:
        calls: In the order written.
        halted: No more calls will start.
        in_place: Tools run in the framework's own task or thread, where that is possible.
    """

    halted = False
    in_place = False
    _distrusted = False
    _has_news = False  # some call is settled
    _loop: asyncio.AbstractEventLoop  # the batch's, from when it is opened
    _attempts: Attempts | None = None
    _feeder: Feeder | None = None

    def __init__(
        self,
        toolbox: Toolbox,
        calls: Iterable[Call],
        deps: Any,
        *,
        tools: Mapping[str, DeclaredTool] | None = None,
        references: bool = True,
    ) -> None:
        self._toolbox, self._deps = toolbox, deps
        self._tools = toolbox.tools if tools is None else tools
        self._references = references and toolbox.references
        self.calls: list[TurnCall] = []
        refers = False
        for call in calls:
            if self.add(call).references:
                refers = True
        if refers:
            link(self.calls)

    def add(self, call: Call) -> TurnCall:
        """Add a call at the end, before the batch is opened."""
        tool = self._tools.get(call.name) or unknown_tool(call.name)
        self.calls.append(added := TurnCall(call, len(self.calls) + 1, tool, self._references))
        return added

    def distrust(self) -> None:
        """The model has read untrusted content. Say so before any call is settled."""
        self._distrusted = True
        if self._feeder is not None:
            self._feeder.batch.distrust()

    def settle(self, call: TurnCall, status: Status, value: Any = None) -> None:
        """Say what becomes of a call. The first word stands."""
        if call.status is None:
            call.value, call.status = value, status
            self._has_news = True
            if self._feeder is not None:
                self._feeder.advance()

    def abandon(self, call: TurnCall, *, alone: bool = False) -> None:
        """Stop a call that the framework no longer waits for. Unless `alone`, start no other."""
        if not alone:
            self.halt()
        if call.reply is None or not call.reply.ok:
            self._tell_feeder(lambda feeder: feeder.cancel(call))

    def halt(self) -> None:
        """Start no more calls."""
        self.halted = True
        if (attempts := self._attempts) is not None:
            attempts.halted = True
        self._tell_feeder(Feeder.halt)

    def _tell_feeder(self, news: Callable[[Feeder], None]) -> None:
        if self._feeder is not None:  # else `_open` looks at everything, or the batch has ended
            news(self._feeder)

    async def _open(self, stand_ins: tuple[AnyTool, ...]) -> DrivenBatch:
        """Open the batch, and submit the calls that are settled. The caller must close it."""
        self._loop = asyncio.get_running_loop()  # kept, as Python 3.11 makes a system call for it
        toolbox, calls = self._toolbox, self.calls
        permissions = Permissions(toolbox, calls)
        options: dict[str, Any] = {} if self._references else {"references": False}
        if permissions.needs_policy:
            options["policy"] = permissions.policy
        if toolbox.caller is not None:
            options["caller"] = toolbox.caller(self._deps)
        batch = open_batch(
            toolbox.orchestrator_of(stand_ins),
            approve=permissions.approve,
            undeclared_failures_skip=False,
            deps=self._deps,
            **options,
        )
        self._attempts = Attempts(self._loop, calls, self.in_place, not toolbox.shares_default)
        with self._attempts:
            await batch.__aenter__()
        if self._distrusted:
            batch.distrust()
        self._feeder = feeder = Feeder(batch, calls, self._answered)
        if self.halted:
            feeder.halt()
        elif self._has_news:
            feeder.advance()
        return batch

    def _answered(self, call: TurnCall) -> None:
        """The call has its answer. This runs on the batch's event loop."""
        if call.reply is not None and call.reply.fatal and self._feeder is not None:
            self.halt()
            self._feeder.halt()  # at once, even where `halt` goes by way of the loop

    def _let_go(self) -> None:
        """The framework may keep the turn for a call that it has yet to offer, but not its run."""
        self._attempts = self._feeder = self._deps = None
