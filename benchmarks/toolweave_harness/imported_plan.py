"""A plan from a public data set, as `importers` reads it and `stand_ins` runs it."""

from dataclasses import dataclass, field

from toolweave import Call
from toolweave_harness.bfcl import Function


@dataclass(slots=True)
class ImportedPlan:
    """One task and the batch that does it. `functions` describes the tools on offer, if known."""

    id: str
    question: str
    calls: list[Call]
    functions: list[Function] = field(default_factory=list)
