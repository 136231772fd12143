"""A tool's value as the JSON text that the model reads.

pydantic writes most values in one pass. This file adds what it lacks: numpy, pandas and database
rows, which are recognised by their methods and never imported; text that is not valid Unicode; and
infinities inside models.
"""

import marshal
from collections.abc import Callable, Iterator, Mapping, Sequence, Set, ValuesView
from contextlib import suppress
from datetime import datetime
from typing import Any

from pydantic_core import (
    SchemaSerializer,
    core_schema,
    from_json,
    to_json,
    to_jsonable_python,
)

from .calls import Media
from .text import well_formed

_Fallback = Callable[[Any], Any]
_ANY = SchemaSerializer(core_schema.any_schema())
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")


def dump_value(value: Any) -> tuple[str, tuple[Media, ...]]:
    """A tool's value as JSON text, and the media in it. Raises if it has no JSON form."""
    if value is None or (type(value) is str and value.isascii()):
        return to_json(value).decode(), ()
    return value_json(value, _described)


def _described(media: Media) -> Any:
    return {"media_type": media.media_type, "name": media.name, "bytes": len(media.data)}


def value_json(value: Any, describe: Callable[[Media], Any]) -> tuple[str, tuple[Media, ...]]:
    """As `dump_value`, writing what `describe` gives in place of each `Media`."""
    media: list[Media] = []

    def fallback(unknown: Any) -> Any:
        if not isinstance(unknown, Media):
            return _plain_form(unknown)
        media.append(unknown)
        return describe(unknown)

    # JSON has no NaN. As "NaN" it is at least not mistaken for a missing value.
    try:
        text = to_json(value, inf_nan_mode="strings", fallback=fallback).decode()
    except ValueError as error:
        media.clear()
        try:
            text = to_json(_mended(value, fallback), inf_nan_mode="strings").decode()
        except (ValueError, TypeError, RecursionError):
            raise error from None
    # A model writes its infinities by its own settings: as null by default, or bare.
    if ("null" in text or "NaN" in text or "Infinity" in text) and not _is_basic(value):
        with suppress(Exception):  # some values have no Python form, such as a set of models
            python = _ANY.to_python(value, by_alias=True, warnings=False, fallback=_mapping_only)
            exact = to_json(python, inf_nan_mode="strings")
            if b'"NaN"' in exact or b'Infinity"' in exact:
                restored = _with_infinities(from_json(text), from_json(exact))
                text = to_json(restored, inf_nan_mode="strings").decode()
    return text, tuple(media)


def _is_basic(value: Any) -> bool:
    """Whether it holds only Python's basic types. `marshal` is the quickest way to know."""
    try:
        marshal.dumps(value, 2)
    except ValueError:
        return False
    return True


def _mapping_only(unknown: Any) -> Any:
    return dict(unknown) if isinstance(unknown, Mapping) else None


def _with_infinities(written: Any, exact: Any) -> Any:
    """`written`, with each null that `exact`, another form of the same value, has a number for."""
    if isinstance(written, dict) and isinstance(exact, dict):
        return {key: _with_infinities(inner, exact.get(key)) for key, inner in written.items()}
    if isinstance(written, list) and isinstance(exact, list) and len(written) == len(exact):
        return list(map(_with_infinities, written, exact))
    return exact if written is None and exact in _NOT_FINITE else written


def _mended(value: Any, fallback: _Fallback) -> Any:
    """`value` without what stops pydantic: lone surrogates, and pandas' missing times."""
    if isinstance(value, str):
        return well_formed(value)
    if value is None or type(value) in (int, float, bool):
        return value
    if isinstance(value, dict):
        keys = (key if isinstance(key, tuple) else _mended(key, fallback) for key in value)
        return dict(zip(keys, _mended(list(value.values()), fallback), strict=True))
    if isinstance(value, list | tuple | set | frozenset):
        return [_mended(inner, fallback) for inner in value]
    if isinstance(value, Iterator):
        raise TypeError("the first pass has used it up")
    if isinstance(value, datetime) and value != value:
        return None
    plain = to_jsonable_python(value, fallback=lambda unknown: _mended(fallback(unknown), fallback))
    return _mended(plain, fallback)


def _plain_form(value: Any) -> Any:
    """An object that pydantic does not know, as one that it does. `TypeError` if there is none."""
    kind = type(value)
    package = {base.__module__.partition(".")[0] for base in kind.__mro__}
    if isinstance(value, Mapping):
        return dict(value)
    if "pandas" in package:
        return _from_pandas(value)
    if "numpy" in package and hasattr(kind, "tolist"):
        return _from_numpy(value)
    if (names := _column_names(value)) is not None:
        # A join may give two columns one name, and an object would lose one of them.
        cells = [value[index] for index in range(len(names))]
        return dict(zip(names, cells, strict=True)) if len(set(names)) == len(names) else cells
    # polars, pyarrow, and arrays or tensors.
    for method in ("to_dicts", "to_pylist", "to_list", "tolist"):
        if hasattr(kind, method):
            return getattr(value, method)()
    if isinstance(value, Sequence | Set | ValuesView):
        return list(value)
    raise TypeError(f"{kind.__name__} has no JSON form")


def _column_names(row: Any) -> list[str] | None:
    """The names of a database row's columns: SQLAlchemy's, pyodbc's, sqlite3's or asyncpg's."""
    kind = type(row)
    if hasattr(kind, "_fields") and isinstance(row, Sequence):  # public, as a named tuple's is
        return list(row._fields)  # type: ignore[attr-defined]
    if hasattr(kind, "cursor_description"):
        return [column[0] for column in row.cursor_description]
    if kind.__name__ in ("Row", "Record") and hasattr(kind, "keys"):
        return list(row.keys())
    return None


def _from_numpy(value: Any) -> Any:
    # In nanoseconds, which Python's times lack, `tolist` would give bare integers.
    if value.dtype.kind in "Mm" and value.dtype.str.endswith(("ns]", "ps]", "fs]", "as]")):
        value = value.astype(f"{value.dtype.kind}8[us]")
    elif value.dtype.kind == "f" and value.dtype.itemsize != 8:
        value = value.astype(str).astype(float)  # 0.1 as a float32 is 0.1, not 0.10000000149
    return value.tolist()


def _from_pandas(value: Any) -> Any:
    """A table as a list of rows, a series as a list or by its labels. Missing cells are null."""
    if type(value).__name__ == "NAType":
        return None
    if type(value).__name__ in ("Period", "Interval"):
        return str(value)
    if hasattr(type(value), "itertuples"):
        # Row numbers say nothing, but labels do, as after `groupby`.
        numbered = value.index.names == [None] and value.index.dtype.kind in "iu"
        table = value if numbered else value.reset_index(allow_duplicates=True)
        names = [_label(name) for name in table.columns]
        columns = [_cells(table.iloc[:, index]) for index in range(len(names))]
        rows = list(zip(*columns, strict=True))
        if len(set(names)) < len(names):
            return {"columns": names, "rows": rows}
        return [dict(zip(names, row, strict=True)) for row in rows]
    if hasattr(type(value), "to_dict") and not _is_numbered(value.index):
        pairs = list(zip(map(_label, value.index), _cells(value), strict=True))
        return dict(pairs) if len(dict(pairs)) == len(pairs) else pairs
    if hasattr(type(value), "tolist"):
        return _cells(value) if getattr(value, "nlevels", 1) == 1 else value.tolist()
    raise TypeError(f"{type(value).__name__} has no JSON form")


def _is_numbered(index: Any) -> bool:
    return bool(index.names == [None] and index.tolist() == list(range(len(index))))


def _cells(column: Any) -> list[Any]:
    pairs = zip(column.tolist(), column.isna().tolist(), strict=True)
    return [None if missing else cell for cell, missing in pairs]


def _label(label: Any) -> str:
    parts = label if isinstance(label, tuple) else [label]
    return ", ".join(str(part) for part in parts if str(part))
