import asyncio

import pytest

from toolweave import Call
from toolweave_harness.peers import PEERS, driver, installed

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("peer", PEERS)]


async def double(n: int) -> int:
    return 2 * n


def shout(text: str) -> str:
    return text.upper()


@pytest.mark.parametrize("safe", [False, True])
async def test_batches_at_once_get_their_own_answers_in_order(peer, safe):
    run = driver(peer, [double, shout], safe=safe)
    batches = [
        [Call("a", "shout", {"text": f"x{n}"}), Call("b", "double", f'{{"n": {n}}}')]
        for n in range(3)
    ]
    assert await asyncio.gather(*map(run, batches)) == [["X0", "0"], ["X1", "2"], ["X2", "4"]]
    assert peer in installed()


@pytest.mark.parametrize("safe", [False, True])
async def test_edits_are_lost_by_default_and_kept_in_order_when_safe(peer, safe):
    state = [""]

    async def append(text: str) -> str:
        before = state[0]
        await asyncio.sleep(0.05)
        state[0] = before + text
        return "done"

    run = driver(peer, [append], safe=safe, writes=["append"])
    await run([Call(text, "append", {"text": text}) for text in "abcd"])
    assert (state[0] == "abcd") is safe
