"""An asyncio loop on which waiting takes no time."""

import asyncio
import math
import selectors
from typing import Any


class _Jumping(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout: float | None = None) -> list[Any]:
        if timeout is None:
            raise RuntimeError("the replay is stuck: every task waits, and none for the clock")
        self.now += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    """Its clock jumps to the next timer. It does no I/O, so it suits stand-in tools only."""

    def __init__(self) -> None:
        self._clock = _Jumping()
        super().__init__(self._clock)

    @property
    def _clock_resolution(self) -> float:
        """asyncio runs timers before now plus this. Less than one float step would be lost."""
        return math.ulp(self._clock.now)

    @_clock_resolution.setter
    def _clock_resolution(self, _: float) -> None:
        pass

    def time(self) -> float:
        return self._clock.now
