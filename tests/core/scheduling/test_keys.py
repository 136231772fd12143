import os
from datetime import date, datetime
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.batches import calls, sleeper, starts, together
from support.virtual_time import virtual
from toolweave import Orchestrator, tool
from toolweave._scheduling.claim_table import conflict
from toolweave._scheduling.claims import Declaration
from toolweave._scheduling.keys import as_spelled, fold, fold_key

FORMS = ["k:{v}", "k:{v:path}", "k:row-{v}.json", "k:{deps}", "k:{v}/x", lambda v: f"k:{v}"]


def meet(form, a, b, root=None):
    declaration = Declaration({"reads": None, "writes": form}, False, ["v"], root)
    return conflict(*(declaration.claims({"v": value}, None, value) for value in (a, b)))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("Users", "users"),
        ("STRASSE", "stra\u00dfe"),
        ("CAF\u00c9", "cafe\u0301"),
        ("\uff21\uff11", "a1"),
        ("a", "\ta\u00a0\n"),
        (7, "07"),
        (-7, "-7.00"),
        ("+7", Decimal("7.0")),
        (0, "-0.0"),
        (1500, "1.5E3"),
        (0.5, ".50"),
        (1e-7, Decimal("0.0000001")),
        (10**40 + 1, f"0{10**40 + 1}.0"),
        (7, "\u0667"),
        ("2027-01-01T10:00:00Z", datetime.fromisoformat("2027-01-01T11:00:00+01:00")),
        ("2027-01-01 10:00", "2027-01-01t10:00:00.000z"),
        (date(2027, 1, 1), "2026-12-31T19:00:00-05:00"),
    ],
)
def test_spellings_of_one_value_meet(form, a, b):
    assert meet(form, a, b)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("cafe", "caf\u00e9"),
        ("a b", "ab"),
        (7, 70),
        (7, -7),
        ("0.7", "0.07"),
        (10**40, f"{10**40 + 1}.0"),
        ("1e999999999", "2e999999999"),
        ("0001-01-01T00:00:00+05:00", "2027-13-01T00:00"),
        ("2027-01-01T10:00:00Z", "2027-01-01T10:01:00+01:00"),
    ],
)
def test_different_values_do_not(form, a, b):
    assert not meet(form, a, b)


@given(st.text() | st.text("0123456789.eE+-T:Z "))
def test_any_text_folds_to_a_fixed_point_and_keeps_its_spelling(text):
    assert fold(str(fold(text))) == fold(text)
    assert as_spelled(fold_key(("K", text))) == ("K", text)


@pytest.mark.parametrize("form", ["k:{v}", "k:{v}/x", "file:{v}"])
def test_an_empty_list_widens_as_none_does(form):
    assert meet(form, [], [7]) and not meet(form, [8], [7])


@pytest.mark.parametrize("form", ["file:{v}", lambda v: f"file:{v}"])
def test_files_meet_through_home_hard_links_and_case(form, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in "ab":
        (tmp_path / name).touch()
        os.link(tmp_path / name, tmp_path / f"hard-{name}")
    for path in ["~/a", "~", "hard-a", "~/hard-a", "A", f" {tmp_path}/a "]:
        assert meet(form, "a", path, tmp_path), path
    assert meet(form, "~/new", "./~/new", tmp_path)  # for a tool that does not expand it
    for path in ["b", "~/hard-b", "~no-such-user/a"]:
        assert not meet(form, "a", path, tmp_path), path


@virtual
async def test_spellings_keep_their_order_in_a_batch_and_across_batches():
    tools = [sleeper("w", writes="Table:{key}", confirm=False), sleeper("r", reads="table:{key}")]
    orchestrator, batch = (
        Orchestrator(tools),
        calls(("r", {"key": "Users"}), ("w", {"key": "USERS"})),
    )
    assert starts(await orchestrator.run(batch)) == [0, 1]
    assert starts((await together(*(orchestrator.run([call]) for call in batch)))[1]) == [1]
    assert "1 reads table:Users, 2 writes Table:USERS" in orchestrator.plan(batch).explain()


@virtual
async def test_a_read_of_anything_keeps_its_place_among_calls_that_use_a_key():
    tools = [sleeper("goto", reads=[], uses="browser:"), sleeper("title", read_only=True)]
    assert starts(await Orchestrator(tools).run(calls("goto", "title", "goto"))) == [0, 1, 2]


@virtual
async def test_files_exclude_across_orchestrators_and_other_keys_do_not(tmp_path):
    async def second_start(*keys):
        tools = [sleeper("w", writes=key, root=tmp_path, confirm=False) for key in keys]
        results = await together(*(Orchestrator([one]).run(calls("w")) for one in tools))
        return starts(results[1])[0]

    assert await second_start("file:{key}", ["doc:{key}", "file:."]) == 1
    assert await second_start("doc:{key}", "doc:{key}") == 0


def test_the_words_of_templates_hold_no_argument():
    @tool(reads=["DB:shop/{table}/rows", "t-{table}", "file:docs/{table}"])
    def read(table: str): ...

    assert read.declaration.words == {"db", "shop", "rows"}
