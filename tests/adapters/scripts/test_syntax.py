import ast

import pytest

from toolweave_adapters.scripts._syntax import parse

BLOCKS = [
    "x = 1\n",
    'text = """\nx = 1\ny = 2\n"""\n',
    "@cache\ndef f():\n    pass\n",
    "if x:\n    pass\nelse:\n    pass\n",
    "y = [\nx,\nx,\n]\n",
    "y = 1 + \\\nx + 1\r\n",
    "z = '\u2028\x0c\x85'  # not line ends\n",
]


@pytest.mark.parametrize("block", BLOCKS)
def test_a_long_script_is_parsed_in_pieces_to_the_same_tree(block):
    code = block * (13_000 // len(block))
    ours, whole = (ast.dump(one(code), include_attributes=True) for one in (parse, ast.parse))
    assert ours == whole


def test_an_error_in_a_later_piece_has_its_own_line():
    with pytest.raises(SyntaxError) as raised:
        parse("x = 1\n" * 2000 + "y = = 2\n" + "x = 1\n" * 2000)
    assert raised.value.lineno == 2001
