"""`Context`: what a tool can know about the call that it serves."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Deps = TypeVar("Deps", default=Any)  # so that a bare `Context` is a complete hint
else:
    from typing import TypeVar

    Deps = TypeVar("Deps")


# Not frozen: that would make it several times slower to build, and each attempt has its own.
@dataclass(slots=True, eq=False)
class Context(Generic[Deps]):
    """What a tool can know about the call that it serves.

    A parameter of this type is filled in, and the model does not see it. `Context[Shop]` gives
    `deps` the type `Shop`.

    Example:
        ```python
        @tool(reads="order:")
        def my_orders(context: Context[Shop]) -> list[Order]:
            return context.deps.orders_of(context.caller)
        ```

    Attributes:
        caller: As given to `run`.
        deps: As given to `run`.
        batch_id: The id of the batch.
        call_id: The id that the model gave the call.
        position: The call's place in its batch, from 1.
        item: The index of the element, in an `[each]` call.
        attempt: 1, then one more for each retry.
        idempotency_key: The same for every attempt at this call, across retries and resumes.
        fencing_token: With a coordinator, a number that grows with each lease it grants.
    """

    caller: Any
    deps: Deps
    batch_id: str
    call_id: str
    position: int
    item: int | None
    attempt: int
    idempotency_key: str
    fencing_token: int | None = None
    _progress: Callable[[str, float | None, float | None], None] | None = field(
        default=None, repr=False
    )
    # The executor's own record, by which a batch run with `parent=context` finds its ancestors.
    _attempt: object = field(default=None, repr=False)

    def progress(self, message: str, done: float | None = None, total: float | None = None) -> None:
        """Report how far the call has come, as an `Event` of kind "progress". Safe in any thread.

        Args:
            message: What it is doing.
            done: How much is done, in any unit.
            total: How much there is in all, if that is known.
        """
        if self._progress is not None:
            self._progress(message, done, total)
