"""One pass of one strategy over a workload's batches, under a load."""

import asyncio
import gc
import random
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from toolweave import Result
from toolweave.lowlevel import FinishedBatch, engine_of

from .capture import in_order
from .peer_runs import PeerRunner
from .stage import Stage
from .strategies import STRATEGIES, arrange


@dataclass(frozen=True, slots=True)
class Load:
    """How batches arrive. One of these is set.

    Attributes:
        concurrency: This many at a time, each starting as another ends.
        rate: This many a second on average, at random, however many are still running.
        arrivals: At these seconds from the start.
    """

    concurrency: int | None = None
    rate: float | None = None
    arrivals: Sequence[float] | None = None

    def __str__(self) -> str:
        if self.concurrency:
            return f"{self.concurrency} at a time"
        return f"arriving at {self.rate:g} a second" if self.rate else "arriving as recorded"

    def times(self, count: int, seed: int) -> Sequence[float]:
        if self.rate is None:
            return (self.arrivals or ())[:count]
        rng = random.Random(f"arrivals {seed}")
        return [0.0, *accumulate(rng.expovariate(self.rate) for _ in range(count - 1))]


@dataclass(slots=True)
class Trial:
    """Attributes:
    seconds: Each batch's, from when it was due, so that a backlog shows.
    results: Each batch's, one for each of its steps.
    wall: From the first arrival to the last answer.
    runs: Each batch's run, if they were to be kept.
    """

    seconds: list[float]
    results: list[list[Result]]
    wall: float = 0.0
    state: str | None = None
    runs: dict[int, FinishedBatch] = field(default_factory=dict)


async def run_trial(
    stage: Stage,
    strategy: str,
    load: Load,
    seed: int,
    *,
    count: int | None = None,
    keep_runs: bool = False,
) -> Trial:
    count = min(count or len(stage), len(stage))
    trial = Trial([0.0] * count, [[] for _ in range(count)])
    if strategy in STRATEGIES:
        runner = _runner(stage, strategy, trial.runs if keep_runs else None)
    else:
        runner = PeerRunner(strategy, stage)
        await runner.warm_up()
    now = asyncio.get_running_loop().time

    async def play(index: int, due: float) -> None:
        results = trial.results[index] = await runner(index)
        trial.seconds[index] = now() - due
        stage.finished(index, results)

    async def one_after_another() -> None:
        for index in remaining:
            await play(index, now())

    await stage.prepare()
    remaining = iter(range(count))
    random.seed(seed)
    # Or each full collection would walk the whole workload and all earlier trials, on the clock.
    gc.freeze()
    try:
        began = now()
        async with asyncio.TaskGroup() as tasks:
            for _ in range(min(load.concurrency or 0, count)):
                tasks.create_task(one_after_another())
            for index, at in enumerate(load.times(count, seed)):
                await asyncio.sleep(began + at - now())
                tasks.create_task(play(index, began + at))
        trial.wall = now() - began
    finally:
        gc.unfreeze()
    trial.state = await stage.state()
    return trial


def _runner(
    stage: Stage, strategy: str, kept: dict[int, FinishedBatch] | None
) -> Callable[[int], Awaitable[list[Result]]]:
    host = arrange(strategy, stage.host)
    finished: dict[str, FinishedBatch] = {}
    engine_of(host).shared.listeners.append(lambda run: finished.update({run.info.id: run}))

    async def run_batch(index: int) -> list[Result]:
        results = await host.run(stage.stream(index) or stage.calls(index), **stage.options)
        run = finished.pop(results.id)
        if kept is not None:
            kept[index] = run
        return [call.result for call in in_order(run.calls) if call.result]

    return run_batch
