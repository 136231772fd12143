"""`declare=` refuses what `tool()` refuses, whether or not the tool is ever made."""

import pytest

from toolweave_adapters._common.declare import options_for


@pytest.mark.parametrize(
    ("declare", "cause"),
    [
        ({"a": {"read_only": "false"}}, "'a': read_only= takes"),
        ({"*": {"timeout": "5"}, "a": {"timeout": 5}}, r"'\*': timeout= takes"),
        ({"a": {"read": "x"}}, "did you mean reads"),
        ({"a": True}, "needs a mapping"),
        ({len: {}}, "a key is a tool's name"),
        (["a"], "takes a mapping by tool name"),
    ],
)
def test_a_wrong_type_is_named(declare, cause):
    with pytest.raises(TypeError, match=cause):
        options_for(["a"], declare)
