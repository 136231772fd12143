"""Declarations for undeclared tools. Each must pass the check that suggested it."""

import os
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import pytest

from toolweave import tool


def execute(sql, *values):
    with closing(sqlite3.connect("shop.db")) as db, db:
        db.execute(sql, values)


def copy(source: str, target: str) -> None:
    Path(target).write_text(Path(source).read_text())


def note(name: str) -> None:
    Path(f"notes/{name}.txt").write_text("text")


def search() -> None:
    for name in os.listdir("notes"):
        Path("notes", name).read_text()


def charge(order_id: int, cents: int) -> None:
    execute("update orders set total = ? where id = ?", cents, order_id)


def totals() -> None:
    execute("select sum(total) from orders")


def build() -> None:
    subprocess.run(["true"])


def add(a: int) -> int:
    return a + 1


@pytest.fixture(autouse=True)
def data(folder):
    Path("notes").mkdir()
    note("old")
    execute("create table orders (id, total)")


@pytest.mark.parametrize(
    ("function", "arguments", "declaration"),
    [
        (
            copy,
            {"source": "./notes/old.txt", "target": "b"},
            "reads='file:{source}', writes='file:{target}'",
        ),
        (note, {"name": "notes"}, "writes='file:notes/{name}.txt'"),
        (search, {}, "reads='file:notes'"),
        (charge, {"order_id": 7, "cents": 7}, "writes='db:orders/{order_id}'"),
        (totals, {}, "reads='db:orders'"),
        (build, {}, "writes='file:'"),
        (add, {"a": 1}, "read_only=True"),
    ],
)
def test_a_declaration(checked, function, arguments, declaration):
    call = function.__name__, arguments
    (suggestion,) = checked([function], call).declarations
    assert str(suggestion) == f"@tool({declaration})"
    assert bool(suggestion.caveat) == (function in (build, add))
    again = checked([tool(function, **suggestion.options)], call, call)
    assert (again.findings, again.declarations) == ([], [])


def test_a_url(checked, host):
    def cancel(order_id: int) -> None:
        httpx.delete(f"http://{host}/v1/orders/{order_id}", trust_env=False)

    (suggestion,) = checked([cancel], ("cancel", {"order_id": 1})).declarations
    assert suggestion.options == {"writes": f"http:{host}/v1/orders/{{order_id}}"}


def test_it_meets_the_keys_that_other_tools_have_for_the_same_table(checked):
    declared = tool(charge, writes="order:{order_id}")
    calls = ("charge", {"order_id": 1, "cents": 5}), "totals"
    (suggestion,) = checked([declared, totals], *calls).declarations
    assert suggestion.options == {"reads": ["db:orders", "order:"]}
    assert checked([declared, tool(totals, **suggestion.options)], *calls).ok


def test_a_temporary_folder_is_no_key(checked):
    def convert() -> None:
        with TemporaryDirectory() as folder:
            Path(folder, "pages").mkdir()
            Path(folder, "pages", "1").write_text("text")
        note("out")

    assert checked([convert], "convert").declarations[0].options == {"writes": "file:notes/out.txt"}


def test_many_files_become_their_folder(checked):
    def export() -> None:
        for name in "abcdef":
            note(name)

    assert checked([export], "export").declarations[0].options == {"writes": "file:notes"}


def test_a_change_in_memory_is_never_declared_a_read(checked):
    cart = []
    fill = tool(lambda: cart.append(1), name="fill")
    (suggestion,) = checked([fill], "fill", state=lambda: {"cart": cart}).declarations
    assert suggestion.options == {"writes": "state:cart"}
