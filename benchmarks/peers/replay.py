"""How well a replay predicts real runs, how fast it goes, and what recording costs.

The tools do real work, in threads and on a disk, and then sleep for a simulated latency. Each
what-if is predicted from the first recording alone, and held against a real run with that change.
"""

import asyncio
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any

from toolweave import Call, Limit, Orchestrator, tool
from toolweave_harness.bench import workloads
from toolweave_harness.bench.measure import Bench, Settings
from toolweave_harness.bench.script import Script, read_line, write_line
from toolweave_harness.bench.trial import Load
from toolweave_harness.files import read_json_lines
from toolweave_harness.recorder import record

BATCHES = 60
CHANGES: dict[str, dict[str, Any]] = {
    "as recorded": {},
    "search.rate=2x": {"rate": 20},
    "search.rate=2x; show.reads=file:{path}": {"rate": 20, "declared": True},
}


def agent(folder: Path, *, rate: int = 10, declared: bool = False) -> Orchestrator:
    @tool(reads=[], limit=Limit(rate=rate, per=0.5))
    async def search(seconds: float) -> str:
        await asyncio.sleep(seconds)
        return "found"

    @tool(writes="file:{path}", root=folder, confirm=False)
    def edit(path: str, text: str, seconds: float) -> None:
        (folder / path).write_text(text)
        time.sleep(seconds)

    @tool(reads="file:{path}" if declared else None, root=folder, confirm=False)
    def show(path: str, seconds: float) -> bool:
        time.sleep(seconds)
        return (folder / path).exists()

    return Orchestrator([search, edit, show])


def traffic() -> list[list[Call]]:
    rng = Random(0)

    def call(name: str, **arguments: str) -> Call:
        return Call("", name, {"seconds": 0.04 * rng.lognormvariate(0, 0.5), **arguments})

    def path() -> str:
        return f"{rng.randrange(40)}.txt"

    return [
        [
            *(call("search") for _ in range(2)),
            call("edit", path=path(), text="{{call:1}}"),
            *(call("show", path=path()) for _ in range(2)),
        ]
        for _ in range(BATCHES)
    ]


async def really(host: Orchestrator) -> tuple[float, float]:
    """The wall time, and the mean time of a batch."""

    async def one(index: int, calls: list[Call]) -> float:
        await asyncio.sleep(index * 0.06)
        began = time.monotonic()
        await host.run(calls)
        return time.monotonic() - began

    began = time.monotonic()
    seconds = await asyncio.gather(*(one(*each) for each in enumerate(traffic())))
    return time.monotonic() - began, sum(seconds) / BATCHES


def replay(file: Path, what_ifs: list[str]) -> dict[str, Any]:
    work = workloads.load(str(file), latency=0)
    settings = Settings(
        load=Load(arrivals=work.arrivals), virtual=True, repeat=1, what_ifs=what_ifs
    )
    with closing(Bench(work, settings)) as bench:
        return bench.run().data


def accuracy(folder: Path, file: Path) -> None:
    real = []
    for options in CHANGES.values():
        with record(host := agent(folder, **options), folder / "other" if options else file):
            real.append(asyncio.run(really(host)))
    print("| Run | Real wall time | Predicted | Error | Real mean batch | Predicted | Error |")
    print("|---|---|---|---|---|---|---|")
    answers = replay(file, list(CHANGES)[1:])["what_ifs"]
    for name, figures, answer in zip(CHANGES, real, answers, strict=True):
        pairs = zip(figures, (answer["wall"], answer["mean"]), strict=True)
        cells = (f"{was:.3f} s | {said:.3f} s | {said / was - 1:+.1%}" for was, said in pairs)
        print(f"| {name} | {' | '.join(cells)} |")


def speed(folder: Path, file: Path) -> None:
    batches = Script.of(map(read_line, read_json_lines(file))).batches
    print("\n| Traffic | Calls | CPU for all five strategies and the costs | Faster than real by |")
    print("|---|---|---|---|")
    for seconds in (360, 3600):
        lines = (write_line(replace(batches[n % BATCHES], time=n)) for n in range(seconds))
        (long := folder / "long.jsonl").write_bytes(b"".join(lines))
        began = time.process_time()
        calls = replay(long, [])["workload"]["calls"]
        spent = time.process_time() - began
        print(f"| {seconds} s | {calls:,} | {spent:.1f} s | {seconds / spent:.0f}x |")


async def overhead(folder: Path) -> None:
    @tool(reads="user:{user}")
    async def look_up(user: str) -> str:
        return user

    host = Orchestrator([look_up])
    calls = [Call("", "look_up", f'{{"user": "{n}"}}') for n in range(8)]

    async def cpu() -> tuple[float, float]:
        """Microseconds per call, on the loop's thread and on all."""
        loop, every = time.thread_time(), time.process_time()
        for _ in range(500):
            await host.run(calls)
            await asyncio.sleep(0.001)
        return (time.thread_time() - loop) * 250, (time.process_time() - every) * 250

    print("\n| CPU per call, batches of 8 | On the event loop | In all threads |\n|---|---|---|")
    print("| Not recorded | {:.0f} µs | {:.0f} µs |".format(*await cpu()))
    with record(host, folder / "overhead.jsonl"):
        print("| Recorded | {:.0f} µs | {:.0f} µs |".format(*await cpu()))


def main() -> None:
    with TemporaryDirectory() as name:
        folder = Path(name)
        accuracy(folder, folder / "traffic.jsonl")
        speed(folder, folder / "traffic.jsonl")
        asyncio.run(overhead(folder))


if __name__ == "__main__":
    main()
