"""CPU per call beside an earlier commit of toolweave: `python -m peers.cpu_since COMMIT`.

Each version runs in a process of its own, and the two take turns of about 20 ms, so that a busy
spell of the machine falls on both. Where a process's objects land in memory is worth a few percent,
so the comparison is repeated with fresh processes.
"""

import argparse
import gc
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from statistics import median, quantiles

import toolweave

from .cpu_cases import CASES, SIZES, prepare
from .measure import Work, print_table, repeats_for, timed

ROOT = Path(__file__).parents[2]
PACKAGES = ("orchestrator", "adapters")


async def answer_requests() -> None:
    """Each line of input names a case and a size. The reply is one turn's CPU seconds per call."""
    print(toolweave.__file__, flush=True)
    prepared: dict[str, tuple[Work, int]] = {}
    for line in sys.stdin:
        case, size = json.loads(line)
        if line not in prepared:
            work = await prepare(case, size)
            prepared[line] = work, await repeats_for(work, 0.02)
            gc.collect()
            gc.freeze()
        print(await timed(*prepared[line]) / size, flush=True)


@contextmanager
def version_in(tree: Path) -> Iterator[Callable[[str, int], float]]:
    """Starts a process on the toolweave in `tree`, and gives a function that times one turn."""
    paths = [*(tree / package for package in PACKAGES), ROOT / "benchmarks"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    code = "import asyncio, peers.cpu_since as m; asyncio.run(m.answer_requests())"
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [sys.executable, "-c", code], env=environment, stdin=pipe, stdout=pipe, text=True
    ) as process:
        requests, replies = process.stdin, process.stdout
        assert requests and replies
        if not Path(replies.readline().strip()).is_relative_to(tree):
            sys.exit(f"the toolweave in {tree} could not be imported")

        def turn(case: str, size: int) -> float:
            print(json.dumps([case, size]), file=requests, flush=True)
            return float(replies.readline())

        yield turn


def compare(earlier: Path, cases: list[str], rounds: int) -> list[list[str]]:
    pairs: dict[tuple[str, int], list[tuple[float, float]]] = defaultdict(list)
    for _ in range(3):
        with version_in(earlier) as before, version_in(ROOT) as now:
            for cell in product(cases, SIZES):
                for _ in range(rounds):
                    # Each goes first once, since the second finds the processor's caches warmer.
                    first, second, third, fourth = (t(*cell) for t in (before, now, now, before))
                    pairs[cell] += [(first, second), (fourth, third)]

    def describe(samples: list[tuple[float, float]]) -> str:
        old, new = (median(times) * 1e6 for times in zip(*samples, strict=True))
        low, middle, high = quantiles(new / old for old, new in samples)
        return f"{old:.1f} to {new:.1f}: {middle:.2f} ({low:.2f}-{high:.2f})"

    return [[case, *(describe(pairs[case, size]) for size in SIZES)] for case in cases]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--case", action="append", choices=CASES, help="only this; repeatable")
    parser.add_argument("--rounds", type=int, default=4, help="for each pair of processes")
    options = parser.parse_args()
    archive = subprocess.check_output(["git", "archive", options.commit, *PACKAGES], cwd=ROOT)
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        rows = compare(Path(folder), options.case or list(CASES), options.rounds)
    title = (
        f"CPU µs per call, from {options.commit} to this tree, and this tree's as a multiple of"
        " the earlier: the median of paired turns (quartiles)"
    )
    print_table(title, ["Batch of", *SIZES], rows)


if __name__ == "__main__":
    main()
