"""The built-in workloads. Every latency in them is simulated."""

from collections.abc import Callable
from random import Random
from typing import Any

from .script import Batch, LimitSpec, Script, Step, ToolSpec

Latency = Callable[[], float]
_PURE = ToolSpec(declared="reads=[]")


def latency_of(rng: Random, typical: float) -> Latency:
    """Log-normal around the median `typical`: one call in twenty takes over 2.3 times as long."""
    return lambda: round(typical * rng.lognormvariate(0, 0.5), 6)


def _fan_out(number: int, rng: Random, latency: Latency, calls: int) -> Batch:
    steps = [Step("get_weather", latency(), arguments={"city": str(n)}) for n in range(calls)]
    return Batch(steps, {"get_weather": _PURE})


def _chain(number: int, rng: Random, latency: Latency, calls: int) -> Batch:
    steps = [Step("follow", latency(), sources=(n - 1,) if n else ()) for n in range(calls)]
    return Batch(steps, {"follow": _PURE})


def _diamond(number: int, rng: Random, latency: Latency, calls: int) -> Batch:
    middle = range(1, max(2, calls - 1))
    steps = [
        Step("search", latency()),
        *(Step("fetch", latency(), sources=(0,)) for _ in middle),
        Step("summarise", latency(), sources=tuple(middle)),
    ]
    return Batch(steps, dict.fromkeys(("search", "fetch", "summarise"), _PURE))


def _coding_edits(number: int, rng: Random, latency: Latency, calls: int) -> Batch:
    project, steps = f"repo{number}", []
    for _ in range(calls):
        path = f"{rng.randrange(10)}.py"
        tool, mode = ("edit_file", "writes") if rng.random() < 0.4 else ("read_file", "reads")
        keys: Any = ((("file", project, path), mode),)
        steps.append(Step(tool, latency(), keys, arguments={"path": f"{project}/{path}"}))
    tools = {
        "read_file": ToolSpec(False, "reads='file:{path}'"),
        "edit_file": ToolSpec(True, "writes='file:{path}'"),
    }
    return Batch(steps, tools)


def _rate_limited(number: int, rng: Random, latency: Latency, calls: int) -> Batch:
    steps = [
        Step("read_notes", latency())
        if n % 2
        else Step("search", latency(), needs=(("api", "", 1),))
        for n in range(calls)
    ]
    limits = {"api": LimitSpec(rate=20, per=0.1)}
    return Batch(steps, {"search": _PURE, "read_notes": _PURE}, limits)


def _flaky(number: int, rng: Random, latency: Latency, calls: int) -> Batch:
    steps = []
    for _ in range(calls):
        luck = rng.random()
        step = Step("fetch", latency(), attempts=2 if luck < 0.1 else 1)
        step.error = "tool_error" if luck < 0.02 else None
        steps.append(step)
    return Batch(steps, {"fetch": _PURE})


SHAPES = {
    "fan-out": (_fan_out, 8),
    "chain": (_chain, 4),
    "diamond": (_diamond, 6),
    "coding-edits": (_coding_edits, 12),
    "rate-limited": (_rate_limited, 8),
    "flaky": (_flaky, 6),
}
"""How to make a batch, and how many calls it has by default."""


def shaped(name: str, batches: int, calls: int | None, typical: float, seed: int) -> Script:
    make, usual = SHAPES[name]
    rng = Random(f"{name} {seed}")
    latency = latency_of(rng, typical)
    return Script.of(make(n, rng, latency, calls or usual) for n in range(1, batches + 1))
