import pytest

from toolweave_adapters._common.declare import options_for

NAMES = ["read_file", "read_log", "write_file"]


def test_the_more_specific_entry_wins_option_by_option():
    declare = {
        "read_log": {"timeout": 1},
        "read_*": {"reads": "file:{path}", "timeout": 2},
        "*": {"timeout": 3, "retries": 0},
    }
    assert options_for(NAMES, declare) == {
        "read_file": {"reads": "file:{path}", "timeout": 2, "retries": 0},
        "read_log": {"reads": "file:{path}", "timeout": 1, "retries": 0},
        "write_file": {"timeout": 3, "retries": 0},
    }


def test_what_a_tool_touches_is_replaced_as_a_whole():
    declare = {"*": {"read_only": True}, "write_file": {"writes": "file:{path}"}}
    assert options_for(NAMES, declare)["write_file"] == {"writes": "file:{path}"}


def test_a_pattern_that_matches_nothing_is_an_error():
    with pytest.raises(ValueError, match=r"'raed_\*' matches no tool.*read_file, read_log"):
        options_for(NAMES, {"raed_*": {"reads": []}})


def test_equally_specific_patterns_must_agree_or_be_overruled():
    declare = {"read_*": {"reads": "file:{path}"}, "*_file": {"writes": "file:{path}"}}
    with pytest.raises(ValueError, match="disagree about 'read_file'"):
        options_for(NAMES, declare)
    assert options_for(NAMES, declare | {"read_file": {"reads": []}})["read_file"] == {"reads": []}
