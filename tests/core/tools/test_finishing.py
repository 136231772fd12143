"""What a tool leaves undone in its value is done inside its call."""

import contextlib
import functools
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from support.batches import calls
from toolweave import Orchestrator, tool


def result_of(fn, **options):
    made = tool(fn, name="it", writes="k", confirm=False, **options)
    return Orchestrator([made]).run_sync(calls("it"))[0]


def test_an_iterator_is_read_in_the_tools_thread():
    def lazy():
        return (threading.get_ident() for _ in "a")

    ([found], own) = result_of(lambda: (lazy(), threading.get_ident())).value
    assert found == own
    assert result_of(lazy).value != [threading.get_ident()]
    nested = result_of(lambda: {"pages": [{"rows": lazy()}], "own": threading.get_ident()}).value
    assert nested["pages"] == [{"rows": [nested["own"]]}]


async def pages():
    yield 1


async def page():
    return [1]


def passed_on(fn):
    return functools.wraps(fn)(lambda: fn())


async def forgets_to_await():
    return page()


async def returns_pages():
    return pages()


async def returns_iterator():
    return iter([1])


@pytest.mark.parametrize(
    "fn",
    [
        passed_on(pages),
        passed_on(page),
        passed_on(returns_pages),
        forgets_to_await,
        returns_iterator,
        lambda: ThreadPoolExecutor(1).submit(list, [1]),
    ],
)
def test_whatever_is_lazy_is_finished(fn):
    assert result_of(fn).value == [1]


def test_middleware_sees_the_finished_value():
    async def count(request, call_next):
        return len(await call_next())

    orchestrator = Orchestrator([tool(returns_pages, reads=[])], middleware=[count])
    assert orchestrator.run_sync(calls("returns_pages"))[0].value == 1


def test_the_timeout_covers_it():
    async def slow_iterator():
        return map(time.sleep, itertools.repeat(0.01))

    assert result_of(slow_iterator, timeout=0.05).error.code == "outcome_unknown"
    assert result_of(lambda: anyio.sleep(60), timeout=0.05).error.code == "outcome_unknown"


def test_an_endless_iterator_is_stopped():
    assert "1,000,000 items" in result_of(lambda: itertools.repeat(0)).error.message


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    "around",
    [
        lambda inner: {"count": 3, "rows": inner},
        lambda inner: ("ok", {"data": {"rows": inner}}),
        lambda inner: [{"id": 0, "rows": inner}, *({"id": n} for n in range(1, 500))],
    ],
)
def test_an_iterator_inside_a_value_is_read_and_bounded(around, is_async):
    def returning(inner):
        async def fn():
            return around(inner)

        return fn if is_async else lambda: around(inner)

    assert result_of(returning(iter([1, 2]))).value == around([1, 2])
    assert "1,000,000 items" in result_of(returning(iter(range(2_000_000)))).error.message


def test_a_body_that_did_not_run_did_not_take_effect():
    @contextlib.contextmanager
    def deploy():
        yield

    error = result_of(deploy).error
    assert "has not run" in error.message
    assert "took effect" not in str(error)
