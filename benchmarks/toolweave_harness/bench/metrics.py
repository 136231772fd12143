"""The five execution metrics, from results or from a journal's audit records."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from toolweave import Result

from .capture import code_of

_DENIALS = ("permission_denied", "denied")


def percentiles(values: Sequence[float]) -> dict[str, float]:
    """By nearest rank, so each is a value that occurred."""
    ordered = sorted(values)
    return {f"p{p}": ordered[-(-len(ordered) * p // 100) - 1] for p in (50, 95, 99)}


@dataclass(slots=True)
class Execution:
    """Counts of calls. One that still awaits approval has no outcome yet, and is left out."""

    calls: int = 0
    started: int = 0
    retried: int = 0
    faulted: int = 0
    recovered: int = 0
    errors: Counter[str] = field(default_factory=Counter)
    latencies: list[float] = field(default_factory=list)

    def add(self, error: str | None, attempts: int, seconds: float | None) -> None:
        if error == "needs_approval":
            return
        self.calls += 1
        if error is not None:
            self.errors[error] += 1
        if attempts:
            self.started += 1
            self.retried += attempts > 1
            self.faulted += attempts > 1 or error is not None
            self.recovered += attempts > 1 and error is None
            if seconds is not None:
                self.latencies.append(seconds)

    def add_results(self, results: Iterable[Result]) -> None:
        for one in results:
            if one.items is None:  # else its items are counted
                self.add(code_of(one), one.attempts, one.ended - one.started)

    def add_records(self, records: Iterable[Mapping[str, Any]]) -> None:
        """Only a durable journal has the `intent` record that tells when a write began."""
        began: dict[tuple[Any, ...], float] = {}
        for record in records:
            call = record["batch"], record["position"], record["item"]
            if record["event"] == "intent":
                began[call] = record["time"]
            elif record["event"] in ("write", "refusal"):
                seconds = max(0.0, record["time"] - began.pop(call)) if call in began else None
                self.add(record["error"], record["attempts"], seconds)

    def to_json(self) -> dict[str, Any]:
        """A metric with no data is null."""

        def share(part: int, whole: int) -> float | None:
            return part / whole if whole else None

        return {
            "calls": self.calls,
            "success_rate": share(self.calls - self.errors.total(), self.calls),
            "retry_rate": share(self.retried, self.started),
            "recovery_rate": share(self.recovered, self.faulted),
            "permission_denial_rate": share(
                sum(self.errors[code] for code in _DENIALS), self.calls
            ),
            "latency": percentiles(self.latencies) if self.latencies else None,
            "errors": dict(self.errors.most_common()),
        }
