"""Holds a run against a saved one. Only the graph is judged: the others are there for scale."""

from pathlib import Path
from statistics import median
from typing import Any

from pydantic import BaseModel, Field

from toolweave_harness.files import InputError, Record, read_json

from .measure import FORMAT, VERSION
from .strategies import GRAPH

_TIMES = ("p50", "p95", "wall")
_FLOOR = 0.001
"""Timers are no finer than this, so a smaller difference means nothing."""


class _Run(BaseModel, allow_inf_nan=False):
    p50: float
    p95: float
    wall: float


class _Execution(BaseModel, allow_inf_nan=False):
    success_rate: float | None


class _Strategy(BaseModel):
    name: str
    runs: list[_Run] = Field(min_length=1)
    equals_serial: bool | None
    execution: _Execution


class Saved(BaseModel):
    workload: dict[str, Any]
    settings: dict[str, Any]
    strategies: list[_Strategy]

    @property
    def graph(self) -> _Strategy:
        return next(one for one in self.strategies if one.name == GRAPH)


def read_saved(file: Path) -> Saved:
    record = Record(read_json(file), file)
    if not isinstance(record.value, dict) or record.value.get("format") != FORMAT:
        raise record.error("not a saved run; make one with --save FILE")
    if (version := record.value.get("version")) != VERSION:
        raise record.error(f"saved in format {version!r}; this toolweave reads format {VERSION}")
    saved = record.parse(Saved)
    if not any(one.name == GRAPH for one in saved.strategies):
        raise record.error("it has no figures for the graph")
    return saved


def require_same(saved: Saved, facts: dict[str, Any], file: Path) -> None:
    theirs = saved.workload | saved.settings
    for name, ours in facts.items():
        if theirs.get(name) != ours:
            cause = f"it has {name} {theirs.get(name)!r}, and this run {ours!r}"
            raise InputError(f"is of another benchmark: {cause}", file=file)


def compare(saved: Saved, data: dict[str, Any], tolerance: float, file: Path) -> dict[str, Any]:
    """Runs of one seed have the same work, so they are taken in pairs. The median pair decides."""
    fresh = Saved.model_validate(data)
    require_same(saved, {name: fresh.workload[name] for name in ("batches", "calls")}, file)
    before, after = saved.graph, fresh.graph
    checks: list[dict[str, Any]] = []
    for name in _TIMES:
        runs = zip(before.runs, after.runs, strict=False)
        pairs = [(getattr(old, name), getattr(new, name)) for old, new in runs]
        excess = median(new - old - max(old * tolerance, _FLOOR) for old, new in pairs)
        old, new = map(median, zip(*pairs, strict=True))
        checks.append({"figure": name, "saved": old, "now": new, "worse": excess > 0})
    was, now = before.execution.success_rate, after.execution.success_rate
    worse = (now or 0) < (was or 0) - 0.01
    checks.append({"figure": "success_rate", "saved": was, "now": now, "worse": worse})
    was, now = before.equals_serial, after.equals_serial
    worse = now is False and was is not False
    checks.append({"figure": "equals_serial", "saved": was, "now": now, "worse": worse})
    return {"tolerance": tolerance, "worse": any(c["worse"] for c in checks), "checks": checks}
