import random

import pytest

from toolweave._scheduling import claim_table
from toolweave._scheduling.claim_table import ClaimTable, conflict

NESTED = [(), ("a",), ("a", "1"), ("a", "2"), ("b",), ("b", "1")]
MOSTLY_APART = [(), ("a",), ("c",), *((kind, str(n)) for kind in "ab" for n in range(6))]


@pytest.mark.parametrize(("keys", "each"), [(NESTED, 3), (MOSTLY_APART, 1), (MOSTLY_APART[2:], 2)])
def test_a_waiter_goes_exactly_when_nothing_earlier_conflicts(keys, each):
    for seed in range(300):
        rng, table, claims, waiting = random.Random(seed), ClaimTable(), {}, set()
        unused = rng.sample(range(12), 12)  # earlier holders may come late, as items of `[each]` do
        while unused or claims:
            if unused and (not claims or rng.random() < 0.6):
                to_ask = [order := unused.pop()]
                modes = ["reads", "reads", "writes", "uses"]
                claims[order] = [(key, rng.choice(modes)) for key in rng.sample(keys, each)]
                opposed = any(conflict(claims[o], claims[order]) for o in claims if o != order)
                assert table.add(order, order, claims[order], unless_opposed=True) != opposed
                if opposed:
                    table.add(order, order, claims[order])
            else:
                del claims[order := rng.choice(sorted(claims))]
                waiting.discard(order)
                to_ask = table.remove(order)
            waiting -= set(to_ask)
            waiting |= {order for order in to_ask if table.wait(order, claims[order])}
            for order in {*to_ask, *waiting}:
                blocked = any(conflict(claims[o], claims[order]) for o in claims if o < order)
                assert blocked == (order in waiting), seed


def test_a_read_of_many_keys_behind_their_writes_does_not_start_over_at_each_wake(monkeypatch):
    table, keys = ClaimTable(), [("row", str(number)) for number in range(200)]
    for order, key in enumerate(keys):
        table.add(order, order, [(key, "writes")])
    table.add(200, 200, read := [(key, "reads") for key in keys])
    scans, opposed = [], claim_table.lanes_opposed
    monkeypatch.setattr(claim_table, "lanes_opposed", lambda c: scans.append(c) or opposed(c))
    for order in range(200):
        assert table.wait(200, read) and table.remove(order) == [200]
    assert not table.wait(200, read) and len(scans) <= 2
