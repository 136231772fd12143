"""A sync tool's attempt: the thread that it runs in, and what follows if that runs on."""

import inspect
import threading
from functools import partial
from typing import Any

from .._base.errors import Refusal
from .._loop.threads import ThreadCall
from .._tools.finishing import PLAIN
from .call_state import CallState
from .grant import Grant
from .lifetime import LINEAGE
from .state import RunState


async def in_thread(
    run: RunState, call: CallState, grant: Grant | None, arguments: dict[str, Any]
) -> Any:
    """Call the tool in a thread, and return its value."""
    tool = call.job.tool
    assert tool is not None and grant is not None

    def work() -> Any:
        grant.begin(run.now())  # a thread may begin well after it was asked for
        return tool.run(**arguments)

    lender = _lender(grant, tool.thread) if tool.thread else None
    if lender is None:
        grant.thread = ThreadCall(work, tool.thread, call.job.writes)
        value = await grant.thread.run(run.loop)
    elif lender.thread == threading.get_ident():
        value = work()  # the pinned thread is waiting for this batch, and runs its loop
    else:
        raise Refusal("resource_busy", "Not run: its thread is waiting for this call.")
    return await value if type(value) not in PLAIN and inspect.isawaitable(value) else value


def _lender(grant: Grant, pinned: object) -> ThreadCall | None:
    """The call that occupies the pinned thread, if the batch was started inside that call."""
    for above in grant.above:
        if above.thread and above.thread.executor is pinned and not above.released:
            return above.thread
    return None


def leave_thread(run: RunState, call: CallState, grant: Grant) -> None:
    """Stop waiting for the thread. If it still runs, the call keeps its place until it ends."""
    if (thread := grant.thread) is not None:
        call.threads += thread.leave(partial(_ended, run, call, grant, LINEAGE.get()[0]()))


def _ended(run: RunState, call: CallState, grant: Grant, _attempt: object) -> None:
    """Runs in the abandoned thread, because the batch and even its loop may be gone.

    `_attempt` is only kept alive. A batch that the thread starts refers to it weakly, and without
    it would wait for its own tool's keys and slots, and not know that it is untrusted.
    """

    def tell_batch() -> None:
        call.threads -= 1
        if call.step.answered and not call.threads and run.results is None:
            run.scheduler.release(call.step)
            run.pump()

    run.engine.shared.cache.invalidate(call.job)
    grant.release()
    run.loop.call(tell_batch)
