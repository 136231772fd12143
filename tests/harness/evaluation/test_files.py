import io

import pytest
from pydantic import BaseModel

from toolweave_harness.files import InputError, read_json, read_json_lines


@pytest.fixture
def saved(tmp_path):
    def save(data):
        (tmp_path / "in.json").write_bytes(data)
        return tmp_path / "in.json"

    return save


def test_lines_survive_bom_crlf_blank_lines_and_unicode_separators(saved):
    file = saved('\ufeff{"a": 1}\r\n\r\n  \r\n{"a": "x\u2028y"}'.encode())
    found = [(record.line, record.value) for record in read_json_lines(file)]
    assert found == [(1, {"a": 1}), (4, {"a": "x\u2028y"})]


def test_a_dash_is_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"[1,\n2,]")))
    with pytest.raises(InputError, match="standard input, line 2: not valid JSON"):
        read_json("-")


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (b'{"a": }', r"not valid JSON: Expecting value \(column 7\)"),
        (b'{"a": 1, "a": 2}', "the key 'a' appears twice"),
        (b'"caf\xe9"', "not UTF-8"),
        (b"[" * 100_000, "JSON nested too deeply"),
        (b"[\n{}\n]", "expected JSON Lines"),
    ],
    ids=["syntax", "repeated key", "latin-1", "deep", "indented"],
)
def test_a_bad_line_is_named(saved, second, cause):
    with pytest.raises(InputError, match=rf"in\.json, line 2: {cause}"):
        list(read_json_lines(saved(b"{}\n" + second)))


def test_missing_and_empty_files(saved, tmp_path):
    with pytest.raises(InputError, match="nowhere: cannot be read: No such file"):
        read_json(tmp_path / "nowhere")
    with pytest.raises(InputError, match="is empty"):
        read_json(saved(b"\n"))


def test_a_wrong_shape_names_the_field(saved):
    class Call(BaseModel):
        name: str

    class Line(BaseModel):
        calls: list[Call]

    [record] = read_json_lines(saved(b'\n{"calls": [{"name": "a"}, {}]}'))
    with pytest.raises(InputError, match=r"line 2: `calls\[1\].name` is missing"):
        record.parse(Line)
