"""Gets a batch's calls to its run, from a list, from another iterable or from a stream."""

from collections.abc import AsyncIterable, Iterable

from .._base.calls import Call, Error, TurnCutOff
from .._base.errors import CHECK
from .lifetime import Lifetime
from .run import cut_off

Calls = Iterable[Call] | AsyncIterable[Call]
"""A batch's calls: all at once, or as a model writes them."""

_UNCHECKED = Error(
    "outcome_unknown",
    "Another run of this batch may have made this call.",
    True,
    CHECK,
)


def checked(call: object) -> Call:
    """`call`, if it is one."""
    if not isinstance(call, Call):
        raise TypeError(f"expected a Call, not {type(call).__name__}; an adapter takes a response")
    return call


def feed(run: Lifetime, calls: Calls) -> None:
    """Begin the run, and see that it gets these calls and is closed."""
    keyed = run.options.get("key") is not None
    if type(calls) is list and not keyed:
        for call in calls:
            if type(call) is not Call:
                checked(call)
        run.begin()
        run.close(calls)
        return
    if not isinstance(calls, Iterable | AsyncIterable):
        raise TypeError(f"expected an iterable of calls, not {type(calls).__name__}")
    run.begin()
    reader = _Reader(run, calls, keyed)
    run.in_background(reader.read, reader.close)


class _Reader:
    """Reads calls in a background task. `close` follows however that task ends."""

    def __init__(self, run: Lifetime, calls: Calls, keyed: bool) -> None:
        self._run = run
        self._calls = calls
        self._keyed = keyed
        self._held: list[Call] = []
        self._cut: Error | None = cut_off("it was cancelled")
        self._taken = False
        self._claimed = False

    async def read(self) -> None:
        run = self._run
        if isinstance(self._calls, AsyncIterable):
            # A keyed batch is compared with the stored one as a whole, before any of it runs.
            take = self._held.extend if self._keyed else run.add
            try:
                async for call in self._calls:
                    take([checked(call)])
                self._cut = None
            except Exception as error:
                self._broke(error)
        else:
            self._take_all(self._calls)
        if self._keyed and self._cut is None and run.aborted is None:
            await run.claim_key(self._held)
            self._claimed = True

    def _take_all(self, calls: Iterable[Call]) -> None:
        self._taken = True
        try:
            self._held.extend(map(checked, calls))
            self._cut = None
        except Exception as error:
            self._broke(error)

    def _broke(self, error: Exception) -> None:
        if isinstance(error, TurnCutOff):
            self._cut = cut_off(error)
        else:
            self._cut, self._run.failure = cut_off("its stream broke"), error

    def close(self) -> None:
        run = self._run
        if not self._taken and not isinstance(self._calls, AsyncIterable):
            self._take_all(self._calls)
        if self._keyed and run.aborted and not self._claimed and run.failure is None:
            run.aborted = _UNCHECKED
        run.close(self._held, self._cut)
