"""The smallest useful loop: ask the model, run its calls, and ask again until it answers."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import anyio
import anyio.to_thread

from toolweave import Event, Request, RunOptions

from .._common.render import UNTRUSTED
from .turn import ModelEvent, Turn

if TYPE_CHECKING:
    from .adapter import Adapter


@dataclass(slots=True)
class Conversation:
    """Where `run_agent` stopped.

    Attributes:
        messages: The whole history, valid to send back.
        text: The model's answer, if it gave one.
        turns: The turns that this run added. The last has the `results.id` to resume.
    """

    stop: Literal["answered", "needs_approval", "max_turns", "cut_off"]
    messages: list[Any]
    text: str
    turns: list[Turn]

    @property
    def pending(self) -> tuple[Request, ...]:
        """The calls that wait for approval."""
        return self.turns[-1].pending


async def run_agent(
    adapter: "Adapter",
    client: Any,
    messages: str | Sequence[Any],
    *,
    max_turns: int = 10,
    stream: bool = False,
    on_event: Callable[[ModelEvent | Event], object] | None = None,
    options: RunOptions | None = None,
    withhold: bool = True,
    **request: Any,
) -> Conversation:
    """Talk to the model through `client`, the provider's own SDK client, sync or async.

    An exception that ends the run gets a `messages` attribute, the history so far, since tools
    may have done things that the next attempt must know about.

    Args:
        messages: The history, which is not changed, or the user's first message.
        stream: Start tools while the model is still writing.
        on_event: Called, and awaited if need be, with each event of `start`.
        options: For each turn's batch: `caller`, `deps`, `only` and so on.
        withhold: Once the history holds untrusted content, withhold `sensitive` tools.
        request: For the SDK: `model` and so on. Tools given here go beside the adapter's.
    """
    if max_turns < 1:
        raise ValueError("max_turns must be at least 1.")
    history = [adapter._user(messages)] if isinstance(messages, str) else list(messages)
    shared: RunOptions = {**(options or {})}
    turns: list[Turn] = []
    seen = 0
    try:
        for _ in range(max_turns):
            if withhold and _holds_untrusted(history[seen:]):
                shared["untrusted"] = True
            seen = len(history)
            tools = adapter.tools(only=shared.get("only"), untrusted=shared.get("untrusted", False))
            response = await _ask(adapter._request(client, history[:], tools, stream, request))
            own = shared.copy()
            if key := own.get("key"):
                own["key"] = f"{key}:{len(history)}"
            turns.append(turn := await _answer(adapter, response, own, on_event, history))
            if turn.pending:
                return Conversation("needs_approval", history, "", turns)
            if not turn.results and turn.cut_off not in adapter._GOES_ON:
                text = adapter._text(turn.messages)
                return Conversation("cut_off" if turn.cut_off else "answered", history, text, turns)
    except BaseException as error:
        vars(error)["messages"] = history
        raise
    return Conversation("max_turns", history, "", turns)


async def _ask(request: Callable[[], Any]) -> Any:
    if inspect.iscoroutinefunction(inspect.unwrap(getattr(request, "func", request))):
        return await request()
    # Not anyio's shared limiter: forty slow requests would use it up.
    response = await anyio.to_thread.run_sync(
        request, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1)
    )
    return await response if inspect.isawaitable(response) else response


async def _answer(
    adapter: "Adapter",
    response: Any,
    options: RunOptions,
    on_event: Callable[[ModelEvent | Event], object] | None,
    history: list[Any],
) -> Turn:
    batch = adapter.start(response, **options)
    try:
        async with batch:
            async for event in batch:
                if on_event is not None and inspect.isawaitable(handled := on_event(event)):
                    await handled
    except BaseException:
        # Half an answer with no calls is better asked for again than continued.
        with suppress(RuntimeError):  # the batch never began, and has no results
            if batch.results:
                history += batch.turn.messages
        raise
    history += batch.turn.messages
    return batch.turn


def _holds_untrusted(messages: list[Any]) -> bool:
    """Reading the history, rather than keeping a flag, also covers one that was stored."""
    stack: list[Any] = [messages]
    while stack:
        value = stack.pop()
        if isinstance(value, str):
            if UNTRUSTED in value:
                return True
        elif isinstance(value, Mapping):
            stack += value.values()
        elif isinstance(value, list | tuple):
            stack += value
        elif hasattr(value, "model_dump"):
            stack.append(value.model_dump(warnings=False))
    return False
