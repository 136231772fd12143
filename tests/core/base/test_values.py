import json
import sqlite3
import subprocess
import sys
from collections import UserDict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pytest
import sqlalchemy
from pydantic import BaseModel, ConfigDict, Field, SecretStr, field_serializer

from toolweave import Media
from toolweave._base.values import dump_value

INF = float("inf")


def seen(value):
    return json.loads(dump_value(value)[0], parse_constant=pytest.fail)


SALES = pd.DataFrame({"city": ["a", "b", "a"], "units": [1, 2, 3]})
DAY = "2027-01-02T00:00:00"


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({np.int64(1): np.array([2, 3]).sum()}, {"1": 5}),
        ([np.bool_(True), np.float32(0.1), np.longdouble(2)], [True, 0.1, 2.0]),
        (np.array([[1.5, np.inf]]), [[1.5, "Infinity"]]),
        (np.array(["2027-01-02", "NaT"], "datetime64[ns]"), [DAY, None]),
        (SALES[SALES.units == 2], [{"city": "b", "units": 2}]),
        (SALES.groupby("city").sum(), [{"city": "a", "units": 4}, {"city": "b", "units": 2}]),
        (SALES.groupby("city").units.sum(), {"a": 4, "b": 2}),
        (SALES.units, [1, 2, 3]),
        (SALES.iloc[0], {"city": "a", "units": 1}),
        (SALES.set_index("city").units, [["a", 1], ["b", 2], ["a", 3]]),
        (SALES.columns, ["city", "units"]),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), {"columns": ["a", "a"], "rows": [[1, 2]]}),
        (pd.DataFrame({"at": pd.to_datetime([DAY, None])}), [{"at": DAY}, {"at": None}]),
        ([pd.NA, pd.NaT, pd.Timestamp(DAY), pd.Period("2027-01")], [None, None, DAY, "2027-01"]),
        ([range(2), {"a": 1}.keys(), {"a": 1}.values()], [[0, 1], ["a"], [1]]),
    ],
)
def test_arrays_and_tables(value, expected):
    assert seen(value) == expected


@pytest.mark.parametrize(("columns", "row"), [("7 id", {"id": 7}), ("7 id, 8 id", [7, 8])])
def test_database_rows(columns, row):
    db = sqlite3.connect(":memory:")
    db.row_factory = sqlite3.Row
    assert seen(db.execute(f"select {columns}").fetchall()) == [row]
    db.close()
    with sqlalchemy.create_engine("sqlite://").connect() as connection:
        assert seen(connection.execute(sqlalchemy.text(f"select {columns}")).all()) == [row]


def test_no_library_is_imported_to_recognise_its_values():
    program = (
        "import sys; from toolweave._base.values import dump_value; dump_value(range(1));"
        "assert not {'numpy', 'pandas', 'sqlalchemy'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


class Stats(BaseModel):
    ratio: float = Field(INF, serialization_alias="Ratio")
    parts: Any = [-INF, None]
    hidden: float = INF
    key: SecretStr = SecretStr("hunter2")

    @field_serializer("hidden", when_used="json")
    def hide(self, _):
        return "hidden"


class Bare(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")
    ratio: float = INF


def test_infinity_is_the_same_in_a_model_as_in_a_dict():
    stats = {"Ratio": "Infinity", "parts": ["-Infinity", None], "hidden": "hidden", "key": "*" * 10}
    assert seen(UserDict(all=[Stats()])) == {"all": [stats]}
    assert seen(Bare()) == seen({"ratio": INF}) == {"ratio": "Infinity"}


def test_a_lone_surrogate_costs_one_character():
    assert seen("a\ud83d") == "a\ufffd"
    assert seen({"\ud83d": [Path("b\udc80"), "\ud83d\ude00"]}) == {"\ufffd": ["b\ufffd", "😀"]}
    assert seen(Stats(parts="\ud83d"))["parts"] == "\ufffd"


def test_media_is_collected_once_however_many_passes_it_takes():
    image = Media(b"1", "image/png")
    assert dump_value([image, Stats(), image, "\ud83d"])[1] == (image, image)


def test_what_cannot_be_written_whole_raises():
    circle = []
    circle.append(circle)
    for value in (object(), circle, [iter([1]), "\ud83d"]):
        with pytest.raises(ValueError, match="serializing"):
            dump_value(value)
