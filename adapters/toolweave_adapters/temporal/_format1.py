"""Keeps a batch in format 1 on the rules under which its history was made.

A replay that starts a call at another point than the history did strands the workflow. So where
a rule of scheduling has changed since, such a batch keeps the old one to its end.
"""

from collections.abc import Collection, Iterable, Sequence

from toolweave import Decision
from toolweave.lowlevel import (
    ALL_WRITES,
    ANYTHING,
    READ,
    WRITE,
    CheckedCall,
    Claim,
    PlannedCall,
    as_spelled,
)

_CHANGES = "\0changes"


def unfold(calls: Iterable[PlannedCall | CheckedCall]) -> None:
    """Put keys back as they were spelled. Folded ones would not meet those in the history."""
    for call in calls:
        call.claims = [(as_spelled(key), mode) for key, mode in call.claims or ()]


def as_ordered(claims: Sequence[Claim], order: int) -> list[Claim]:
    """Claims under which a call that may read anything waits for writes, but not for `uses`.

    It reads a key in place of everything, under which each write has a key of its own.
    """
    ordered = [((_CHANGES,), READ) if one == (ANYTHING, READ) else one for one in claims]
    if any(mode == WRITE and key != ALL_WRITES for key, mode in claims):
        ordered.append(((_CHANGES, str(order)), WRITE))
    return ordered


def by_item(
    decisions: Iterable[tuple[str, Decision]], asked: Collection[str]
) -> list[tuple[str, Decision]]:
    """A decision on a whole `[each]` call stood for one on each of its items."""
    return [
        (place, decision)
        for given, decision in sorted(decisions, key=lambda pair: "." in pair[0])
        for place in asked
        if given in (place, place.partition(".")[0])
    ]
