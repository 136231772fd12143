"""Runs every trial of a benchmark, and puts the report together."""

import asyncio
import os
from collections.abc import Callable, Sequence
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from toolweave import Result

from . import what_if
from .capture import Capture
from .clock import VirtualLoop
from .figures import Figures, Reference, longest_chain
from .script import Batch, Link, Script, links
from .stage import Scripted, Stage
from .strategies import GRAPH, REFERENCE, STRATEGIES
from .trial import Load, Trial, run_trial
from .workloads import Workload

FORMAT, VERSION = "toolweave-bench", 1
_TRACED = 20

Advance = Callable[[], object]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Repeat number n is seeded with `seed + n`."""

    load: Load
    strategies: Sequence[str] = tuple(STRATEGIES)
    virtual: bool = False
    seed: int = 0
    repeat: int = 3
    latency: float | None = None
    what_ifs: Sequence[str] = ()

    def to_json(self) -> dict[str, Any]:
        """Those that two runs must share to be compared."""
        return {
            "clock": "virtual" if self.virtual else "real",
            "load": str(self.load),
            "seed": self.seed,
            "repeat": self.repeat,
            "latency": self.latency,
        }


@dataclass(frozen=True)
class Example:
    """One batch as the graph ran it."""

    number: int
    batch: Batch
    links: Sequence[Link]
    results: Sequence[Result]


@dataclass
class Report:
    """`data` is what is saved. The rest is for pictures."""

    data: dict[str, Any]
    samples: dict[str, list[float]] = field(default_factory=dict)
    example: Example | None = None


class Bench:
    """One loop serves all real trials, so the user's clients, which bind to it, stay usable."""

    def __init__(self, workload: Workload, settings: Settings) -> None:
        self._workload, self._settings = workload, settings
        self._real, self._virtual = asyncio.Runner(), asyncio.Runner(loop_factory=VirtualLoop)
        names = dict.fromkeys([REFERENCE, *settings.strategies, GRAPH])
        ours = [name for name in STRATEGIES if name in names]
        self._figures = {
            name: Figures(name, STRATEGIES.get(name, name), name in STRATEGIES)
            for name in dict.fromkeys([*ours, *names])
        }
        self._unsteady: set[str] = set()
        self._first: tuple[Script, Reference, Trial] | None = None
        self._script = workload.draw(settings.seed) if workload.draw else None
        if self._script is not None:
            self._check_what_ifs(self._script)

    def _check_what_ifs(self, script: Script) -> None:
        """A mistake is to be named before the wait, not after it."""
        for text in self._settings.what_ifs:
            what_if.apply(text, script, self._settings.load)

    def close(self) -> None:
        self._real.close()
        self._virtual.close()

    @property
    def trials(self) -> int:
        """How often `run` reports progress."""
        own = self._workload.own is not None
        return len(self._figures) * self._settings.repeat + own + len(self._settings.what_ifs) + 1

    def run(self, advance: Advance = lambda: None) -> Report:
        settings = self._settings
        warm = None
        if self._workload.own is not None:
            # It opens connections and fills caches, and shows which results vary by themselves.
            warm = self._trial(None, REFERENCE, settings.seed, advance)
            self._check_what_ifs(_captured(warm))
        for seed in range(settings.seed, settings.seed + settings.repeat):
            self._repeat(seed, warm, advance)
        assert self._first is not None
        script, reference, graph = self._first
        comparable = not self._workload.stood_in
        data = {
            "format": FORMAT,
            "version": VERSION,
            "workload": self._describe(script),
            "settings": settings.to_json(),
            "lower_bound": self._figures[GRAPH].bound / len(self._figures[GRAPH].seconds),
            "strategies": [one.to_json(comparable=comparable) for one in self._figures.values()],
            "recorded": self._recorded(script),
            **self._predictions(script, reference, graph, advance),
        }
        samples = {one.label: one.seconds for one in self._figures.values()}
        ranked = sorted(
            (index for index, batch in enumerate(script.batches) if batch.steps),
            key=graph.seconds.__getitem__,
        )
        if not ranked:
            return Report(data, samples)
        slow = ranked[(len(ranked) - 1) * 95 // 100]
        example = Example(
            slow + 1, script.batches[slow], reference.links[slow], graph.results[slow]
        )
        return Report(data, samples, example)

    def run_again(self) -> None:
        """The first few batches as a graph in real time, for a trace that weighs on no figure."""
        script, load = self._script, self._settings.load
        script = script and replace(script, batches=script.batches[:_TRACED])
        stage = self._workload.stage(script, self._settings.seed)
        load = load if load.concurrency else Load(concurrency=4)
        trial = run_trial(stage, GRAPH, load, self._settings.seed, count=_TRACED)
        self._real.run(trial, context=copy_context())

    def _trial(self, script: Script | None, strategy: str, seed: int, advance: Advance) -> Trial:
        stage: Stage = self._workload.stage(script, seed)
        keep = script is None and strategy in (REFERENCE, GRAPH)
        runner = self._virtual if self._settings.virtual else self._real
        trial = runner.run(run_trial(stage, strategy, self._settings.load, seed, keep_runs=keep))
        advance()
        return trial

    def _repeat(self, seed: int, warm: Trial | None, advance: Advance) -> None:
        draw = self._workload.draw
        given = draw(seed) if draw else None
        trials = {name: self._trial(given, name, seed, advance) for name in (REFERENCE, GRAPH)}
        serial, graph = trials.values()
        script = given or _captured(graph)
        edges = [links(batch, script.tools) for batch in script.batches]
        bound = sum(map(longest_chain, edges, graph.results))
        reference = Reference(serial, warm or serial, edges, bound)
        if warm is not None:
            self._unsteady |= reference.unsteady()
            self._unsteady |= {"--state"} if warm.state != serial.state else set()
        self._first = self._first or (script, reference, graph)
        for name, figures in self._figures.items():
            figures.add(
                trials.get(name) or self._trial(given, name, seed, advance), seed, reference
            )

    def _describe(self, script: Script) -> dict[str, Any]:
        workload = self._workload
        return {
            "name": workload.name,
            "kind": workload.kind,
            "batches": len(script.batches),
            "calls": sum(not step.gathers for step in script.steps()),
            "stood_in": list(workload.stood_in),
            "unsteady": sorted(self._unsteady),
        }

    def _recorded(self, script: Script) -> dict[str, float] | None:
        """What really happened, to hold the replay against."""
        arrivals = self._settings.load.arrivals
        seconds = [batch.seconds for batch in script.batches if batch.seconds is not None]
        if arrivals is None or len(seconds) < len(script.batches):
            return None
        return {"mean": fmean(seconds), "wall": max(map(sum, zip(arrivals, seconds, strict=True)))}

    def _predictions(
        self, script: Script, reference: Reference, graph: Trial, advance: Advance
    ) -> dict[str, Any]:
        """Always in virtual time and against a replay, so that noise is not taken for a change."""
        seed, load = self._settings.seed, self._settings.load

        def replay(script: Script, load: Load = load) -> Trial:
            return self._virtual.run(run_trial(Scripted(script, seed), GRAPH, load, seed))

        base = graph if self._settings.virtual else replay(script)
        mean = fmean(base.seconds)
        answers: list[dict[str, Any]] = []
        for text in ["as it is"] * bool(self._settings.what_ifs) + list(self._settings.what_ifs):
            figures = Figures(text, text)
            figures.add(replay(*what_if.apply(text, script, load)) if answers else base, seed)
            answer = figures.to_json(comparable=False)
            answers.append(answer | {"change": answer["mean"] / mean - 1 if mean else None})
            if len(answers) > 1:
                advance()
        costs: list[dict[str, Any]] = []
        for kind, name, detail, lifted in what_if.suspects(script, reference.links, base):
            saved = mean - fmean(replay(lifted).seconds)
            if saved > 0.01 * mean:
                cost = {"kind": kind, "name": name, "detail": detail}
                costs.append(cost | {"seconds": saved, "share": saved / mean})
        advance()
        # On a tie the tool that declares no key comes first: it is the one to mend.
        costs.sort(key=lambda cost: (-round(cost["share"], 2), "s=" in cost["detail"]))
        return {"what_ifs": answers, "costs": costs}


def _captured(trial: Trial) -> Script:
    capture = Capture(os.urandom(32), values=True)
    runs, trial.runs = trial.runs, {}
    return Script.of(capture.batch(runs[index], s) for index, s in enumerate(trial.seconds))
