import pytest

from toolweave._secrets import Secrets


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
