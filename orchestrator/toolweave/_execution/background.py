"""A batch's tasks other than tools: reading its stream, asking for approval, saving its record."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from .._loop.backend import Scope

if TYPE_CHECKING:
    from .run import Run


class Chores:
    """The batch does not end while it has any."""

    def __init__(self, run: "Run") -> None:
        self._run = run
        self._tasks: dict[Scope, object] = {}

    def __len__(self) -> int:
        return len(self._tasks)

    def cancel(self) -> None:
        for scope in list(self._tasks):
            scope.cancel()

    def start(self, work: Callable[[], Awaitable[None]], then: Callable[[], None] | None) -> None:
        run, tasks = self._run, self._tasks
        scope, aborted = run.runtime.scope(), run.aborted

        def end() -> None:
            if tasks.pop(scope, scope) is not scope:
                if then is not None:
                    then()
                run.pump()

        async def body() -> None:
            try:
                with scope:
                    if run.aborted is aborted:  # else it was cancelled before it began
                        await work()
            except GeneratorExit:
                raise
            except run.runtime.cancelled:
                run.fail(None)
            except BaseException as error:
                run.fail(error)
            end()

        tasks[scope] = None
        # Under an eager task factory it may be over already.
        if (task := run.runtime.spawn(body, run.context.copy())) and scope in tasks:
            tasks[scope] = task
            task.add_done_callback(lambda _: end())  # if it is cancelled before its first line
