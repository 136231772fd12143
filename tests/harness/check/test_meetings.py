"""The index must find what comparing every touch with every other finds."""

from itertools import combinations, product
from random import Random

from toolweave_harness.check.meetings import meetings
from toolweave_harness.check.touches import FileTouch, HttpTouch, TableTouch, conflict_of


def touch(random):
    def flag():
        return random.random() < 0.5

    path = "/" + "/".join(random.choices("ab", k=random.randint(1, 3)))
    rows = {column: random.choice(["1", "2", None]) for column in ("id", "x") if flag()}
    columns = random.choice([None, frozenset(["id"]), frozenset("x"), frozenset("y")])
    return random.choice(
        [
            FileTouch(path, flag(), flag(), flag()),
            TableTouch(random.choice("tu"), "", flag(), "", rows, flag(), columns),
            HttpTouch(random.choice(["GET", "PUT", "POST"]), "shop", path, ""),
        ]
    )


def test_it_agrees_with_comparing_all_pairs():
    random = Random(0)
    for _ in range(300):
        calls = [[touch(random) for _ in range(3)] for _ in range(5)]
        verdicts = {
            (a, b): max(conflict_of(*both) for both in product(calls[a], calls[b]))
            for a, b in combinations(range(5), 2)
        }
        found = {pair: one.verdict for pair, one in meetings(calls, lambda *_: False).items()}
        assert found == {pair: verdict for pair, verdict in verdicts.items() if verdict}
