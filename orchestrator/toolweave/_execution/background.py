"""A batch's tasks other than tools: reading its stream, asking for approval, saving its record."""

from collections.abc import Awaitable, Callable
from contextvars import Context

from .._loop.backend import Runtime


class BackgroundTask:
    """One such task. `cancel` works even before its first line has run."""

    def __init__(self, loop: Runtime) -> None:
        self.scope = loop.scope()
        self.cancelled = False
        self.task: object = None  # asyncio keeps only a weak reference

    def cancel(self) -> None:
        """End the task's work. What was to follow it still does."""
        self.cancelled = True
        self.scope.cancel()


class Background:
    """The batch does not end while it has any of these.

    Args:
        loop: Where they run.
        context: Each gets a copy of these context variables.
        failed: Told of what one raised, or None if the loop itself cancelled it.
        ended: Called as each ends.
    """

    def __init__(
        self,
        loop: Runtime,
        context: Context,
        failed: Callable[[BaseException | None], None],
        ended: Callable[[], None],
    ) -> None:
        self._loop, self._context = loop, context
        self._failed, self._ended = failed, ended
        self._tasks: dict[BackgroundTask, None] = {}

    def __len__(self) -> int:
        return len(self._tasks)

    def cancel(self) -> None:
        """Cancel all that have been started so far."""
        for one in list(self._tasks):
            one.cancel()

    def start(
        self, work: Callable[[], Awaitable[None]], then: Callable[[], None] | None = None
    ) -> BackgroundTask:
        """Run `work` in a task, and `then` however that ends."""
        own = BackgroundTask(self._loop)

        def end() -> None:
            if own in self._tasks:
                del self._tasks[own]
                try:
                    if then is not None:
                        then()
                except BaseException as error:  # such as a key function's `sys.exit`
                    self._failed(error)
                self._ended()

        async def body() -> None:
            try:
                with own.scope:
                    if not own.cancelled:
                        await work()
            except GeneratorExit:
                raise
            except self._loop.cancelled:
                self._failed(None)
            except BaseException as error:
                self._failed(error)
            end()

        self._tasks[own] = None
        own.task = self._loop.spawn(body, self._context.copy())
        self._loop.when_done(own.task, end)
        return own
