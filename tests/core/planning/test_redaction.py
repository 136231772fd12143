import json
from typing import Annotated

import pytest
from pydantic import BaseModel, BeforeValidator, SecretStr

from toolweave import Call, Orchestrator, Sensitive, tool
from toolweave._planning.redaction import Secrets


@pytest.mark.parametrize("others", [0, 2000])  # few are searched for, and many are looked up
@pytest.mark.parametrize(
    ("known", "text", "scrubbed"),
    [
        (["abcd"], "abcd, xabcdx", "#, x#x"),
        (["abcd", "xxabcdxx"], "(xxabcdxx)", "(#)"),
        (["abcd", "cdef"], "(abcdef)", "(#)"),
        (["7"], "7 of 177, or 7", "# of 177, or #"),
        (["*", "abcd"], "abcd", "#"),
        (["abcd"], "abc", "abc"),
    ],
)
def test_no_part_of_a_secret_is_left(known, text, scrubbed, others):
    secrets = Secrets()
    secrets.add([*known, *(f"{n:04}" for n in range(others))])
    assert secrets.scrub(text) == scrubbed.replace("#", "*" * 10)


@pytest.mark.anyio
async def test_a_secret_is_known_in_the_form_that_validation_gave_it():
    class Login(BaseModel):
        password: Annotated[SecretStr, BeforeValidator(str.strip)]

    @tool(writes="k", confirm=False)
    async def log_in(login: Login, pin: Annotated[int, Sensitive]):
        raise ValueError(f"{login.password.get_secret_value()},{pin}")

    given = {"login": {"password": " hunter22 "}, "pin": 4711.0}
    (result,) = await Orchestrator([log_in]).run([Call("", "log_in", given)])
    assert result.error.message == "ValueError: **********,**********"


@pytest.mark.parametrize("inner", [repr, json.dumps])
@pytest.mark.parametrize("outer", [repr, json.dumps])
def test_a_secret_is_known_when_it_is_escaped_twice(inner, outer):
    secrets = Secrets()
    secrets.learn_values([secret := 'hunter"\\é'])
    assert "hunter" not in secrets.scrub(outer(f"bad value: {inner(secret)}"))
