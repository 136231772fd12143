"""A script that paused and has finished leaves no secret that a repeat can do without."""

import json

import anyio
import pytest

from support.wires import CHAT
from toolweave import Call, Media, Orchestrator, Sensitive, SQLiteJournal, tool
from toolweave_adapters.scripts import ScriptLimits, Session

pytestmark = pytest.mark.anyio

SECRET = "hunter-2291"


class Bank:
    def __init__(self, folder):
        self.folder, self.done = folder, []

        @tool(writes="account")
        async def sign_in(password: Sensitive) -> str:
            self.done.append(password)
            return "welcome"

        @tool(writes="log", confirm=False)
        async def note(text: str) -> None:
            self.done.append(text)

        @tool(writes="account")
        async def pay(cents: int) -> int:
            self.done.append(cents)
            return cents

        vault = tool(lambda: SECRET, name="vault", reads=[], sensitive=True)
        chart = tool(lambda: Media(b"png", "image/png"), name="chart", reads=[])
        self.journal = SQLiteJournal(folder / "j.db")
        self.orchestrator = Orchestrator([sign_in, note, pay, vault, chart], journal=self.journal)

    def holds_secret(self):
        self.journal.close()
        return any(
            SECRET.encode() in one.read_bytes()
            for one in self.folder.glob("j.db*")
            if one.is_file()
        )

    def session(self):
        return Session(self.orchestrator)


@pytest.fixture
def bank(tmp_path):
    bank = Bank(tmp_path)
    yield bank
    bank.journal.close()


async def approve(session, paused):
    return await session.resume(paused.id, {one.key: True for one in paused.pending})


def told(outcome):
    results = [(one.position, one.json, [m.data for m in one.media]) for one in outcome.results]
    return outcome.output, outcome.value, outcome.error, outcome.line, results


@pytest.mark.parametrize("key", [None, "k"])
@pytest.mark.parametrize(
    ("earlier", "code"),
    [
        ("", f"print(chart() and 1)\nsign_in('{SECRET}')"),
        ("", f"if not pay(1): sign_in('{SECRET}')"),
        (f"password = '{SECRET}'\ndef enter(): return sign_in(password)", "pay(1)"),
        ("token = vault()", "pay(1)"),
    ],
)
async def test_the_secret_goes_and_a_second_resume_gives_the_same(bank, earlier, code, key):
    session = bank.session()
    await session.run(earlier)
    paused = await session.run(code, key=key)
    done = await approve(session, paused)
    assert done.ok
    for again in (session, bank.session()):
        assert told(await approve(again, paused)) == told(done)
    if key:
        assert told(await bank.session().run(code, key=key)) == told(done)
    assert len(bank.done) == 1
    assert not bank.holds_secret()


async def test_a_second_resume_lists_the_writes_without_their_secrets(bank):
    session = bank.session()
    paused = await session.run(f"p = '{SECRET}'\nsign_in(p)\nnote('as ' + p)\nnote('in')\n1 / 0")
    done = await approve(session, paused)
    again = await approve(bank.session(), paused)
    assert told(again) == told(done)
    assert again.writes == ("line 2: sign_in(...)", "line 3: note(...)", "line 4: note('in')")
    assert not bank.holds_secret()


async def test_the_repeat_of_a_key_still_has_the_variables_that_it_reads(bank):
    session = bank.session()
    await session.run("token = vault()")
    await approve(session, await session.run("n = pay(len(token))", key="k"))
    other = bank.session()
    assert (await other.run("n = pay(len(token))", key="k")).ok
    assert ((await other.run("n")).value, bank.done) == (11, [11])


async def test_a_session_that_missed_the_script_is_not_left_with_outdated_variables(bank):
    session = bank.session()
    await session.run("n = 1")
    paused = await session.run(f"n += 1\nsign_in('{SECRET}')")
    before = Session.load(bank.orchestrator, session.dump())
    for one in (session, session, before):
        assert (await approve(one, paused)).ok
    assert (await session.run("n")).value == 2
    assert "'n' is not defined" in (await before.run("n")).error.message


async def test_a_script_with_no_secret_gives_its_variables_to_each_resume(bank):
    paused = await bank.session().run("n = pay(3)")
    for session in (bank.session(), bank.session()):
        await approve(session, paused)
        assert (await session.run("n")).value == 3


async def test_a_resume_that_was_cut_short_can_be_made_again(bank):
    paused = await bank.session().run(f"import time\nsign_in('{SECRET}')\ntime.sleep(1)\nnote('a')")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(approve, bank.session(), paused)
        while not bank.done:
            await anyio.sleep(0.01)
        await anyio.sleep(0.1)
        tasks.cancel_scope.cancel()
    assert (await approve(bank.session(), paused)).error is None
    assert bank.done == [SECRET, "a"]
    assert not bank.holds_secret()


async def test_a_resume_that_is_stopped_before_the_approved_call_keeps_the_approval(bank):
    paused = await bank.session().run(f"len('a' * 10**7)\nsign_in('{SECRET}')")
    stopped = await approve(Session(bank.orchestrator, limits=ScriptLimits(memory=10**6)), paused)
    assert (stopped.error.code, bank.done) == ("too_large", [])
    assert (await bank.session().resume(paused.id, {})).error is None
    assert bank.done == [SECRET]
    assert not bank.holds_secret()


async def test_a_script_that_a_limit_stopped_is_left_to_be_erased_when_it_expires(bank):
    paused = await bank.session().run(f"sign_in('{SECRET}')\n'a' * 10**10")
    assert (await approve(bank.session(), paused)).error.code == "too_large"
    erasure = json.loads((await bank.journal.load(paused.id))["erasure"])
    assert erasure["after"] == paused.pending[0].expires


@pytest.mark.parametrize("later", ["'welcome'", "r"])
async def test_a_turn_is_erased_and_answers_a_second_resume(bank, later):
    adapter = CHAT.adapter(bank.orchestrator, scripts=True)
    written = [("s", "run_script", {"code": f"r = sign_in('{SECRET}')"})]
    written += [("t", "run_script", {"code": f"note({later})\n{later}"})]
    paused = await adapter.run(CHAT.whole(written))
    first, second = [await adapter.resume(paused.results.id, {1: True}) for _ in range(2)]
    assert [one.json for one in first.results] == [one.json for one in second.results]
    assert (second.results[1].value, bank.done) == ({"value": "welcome"}, [SECRET, "welcome"])
    # The later script has a key, so it keeps the variables if it reads them.
    assert bank.holds_secret() == (later == "r")


async def test_a_script_inside_a_tool_erases_the_secret_that_the_tool_was_given(bank):
    paused = []

    async def delegate(password: Sensitive) -> None:
        paused.append(await bank.session().run(f"note('log in with {password}')\npay(5)"))

    await Orchestrator([tool(delegate, reads=[])]).run([Call("", "delegate", {"password": SECRET})])
    assert (await approve(bank.session(), *paused)).value == 5
    assert bank.done == [f"log in with {SECRET}", 5]
    assert not bank.holds_secret()
