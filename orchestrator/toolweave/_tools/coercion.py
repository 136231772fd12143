"""Fits a JSON value to a JSON Schema without changing what the value means.

pydantic or jsonschema-rs has the last word. This step makes the repairs that lose nothing, such as
"3" for 3, and refuses what pydantic would quietly convert or drop. Keywords that start with `x-`
are facts about Python types, which `hinted_schema.py` adds.
"""

import ast
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic_core import to_json

from .._base.json import LongNumber, loads_exactly
from .mismatch import Mismatch, not_among, unknown_key
from .patterns import matcher
from .schema import resolve

_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    LongNumber: "number",
    str: "string",
    list: "array",
    dict: "object",
}
TIME_FORMATS = frozenset({"date-time", "date", "time", "duration"})
_DIGITS = re.compile(r"\s*[+-]?[\d_.]+(?:[eE][+-]?\d+)?\s*")
_NUMBER = re.compile(r"-?[0-9]+(?:\.[0-9]+)?(?:[eE][+-]?[0-9]{1,2})?")
_INTEGER = re.compile("0|-?[1-9][0-9]*")
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_MAX_PYTHON_TEXT = 10_000  # Python's parser is not made for hostile input
EXACT_FLOATS = 2**53


def conform(value: Any, schema: Any, root: Mapping[str, Any], *, trust: bool = False) -> Any:
    """A copy of `value` as `schema` wants it.

    Args:
        value: Parsed JSON.
        schema: `root`, or a part of it.
        root: The document in which references are looked up.
        trust: Leave as they are the parts that a validator of the user's own will read.

    Raises:
        Mismatch: No repair makes it fit.
    """
    return _Fitter(root, trust).fit(value, schema, True)


def means_left_out(value: Any, miss: Mismatch) -> bool:
    """Whether a value that did not fit is the null that models write for "not given"."""
    if not miss.wrong_type or miss.path:
        return False
    return value is None or (not miss.choices and value in ("null", "None"))


class _Fitter:
    def __init__(self, root: Mapping[str, Any], trust: bool) -> None:
        self._root = root
        self._trust = trust
        # Without this, a recursive union would try its branches again at every level.
        self._unions: dict[tuple[int, int, bool], tuple[Any, Any]] = {}

    def fit(self, value: Any, schema: Any, repair: bool) -> Any:
        if type(schema) is not dict and not isinstance(schema, Mapping):
            schema = {}
        if self._trust and "x-own-validator" in schema:
            return self.fit(value, {}, False)
        if "$ref" in schema:
            value = self.fit(value, resolve(schema["$ref"], self._root), repair)
            if len(schema) == 1:
                return value
        if branches := schema.get("anyOf") or schema.get("oneOf"):
            value = self._union(value, branches, repair)
            if len(schema) == 1:
                return value
        for part in schema.get("allOf", ()):
            value = self.fit(value, part, repair)
        wanted = schema.get("type")
        if wanted and wanted != _TYPES[type(value)]:
            value = _retype(value, [wanted] if isinstance(wanted, str) else wanted, repair)
        if choices := [schema["const"]] if "const" in schema else schema.get("enum"):
            value = _choose(value, choices, repair and not wanted)
        if type(value) is dict or type(value) is list:
            # A walk that could find nothing new would be repeated at every level of nesting.
            if not _CONTENTS.isdisjoint(schema) or _DELEGATING.isdisjoint(schema):
                fit_contents = self._object if type(value) is dict else self._array
                return fit_contents(value, schema, repair)
            return value
        return check_scalar(value, schema) if _DELEGATING.isdisjoint(schema) else value

    def _union(self, value: Any, branches: list[Any], repair: bool) -> Any:
        memo = (id(value), id(branches), repair)
        if memo not in self._unions:
            # The value is kept so that its id is not reused.
            self._unions[memo] = (value, self._first_fit(value, branches, repair))
        fitted = self._unions[memo][1]
        if isinstance(fitted, Mismatch):
            raise fitted.with_traceback(None)
        return fitted

    def _first_fit(self, value: Any, branches: list[Any], repair: bool) -> Any:
        misses: list[Mismatch] = []
        # A branch that takes the value as it is wins: "3" stays text in `int | str`.
        for repairing in (False, True) if repair else (False,):
            misses.clear()
            for branch in branches:
                try:
                    return self.fit(value, branch, repairing)
                except Mismatch as miss:
                    misses.append(miss)
        best = max(
            misses, key=lambda miss: (not miss.wrong_type, len(miss.path), len(miss.choices))
        )
        if best.wrong_type and best.choices:
            alike = [miss for miss in misses if miss.path == best.path]
            return not_among([one for miss in alike for one in miss.choices], *best.path)
        return best

    def _object(self, value: Any, schema: Mapping[str, Any], repair: bool) -> Any:
        properties = schema.get("properties", {})
        required = schema.get("required", ())
        if "x-keys" in schema:
            _check_keys(value, schema["x-keys"])
        # A tag says which branch of a union was meant, so it is looked at before all else.
        for key, inner in properties.items():
            if type(inner) is dict and "const" in inner and key in value:
                try:
                    self.fit(value[key], inner, repair)
                except Mismatch:
                    if value[key] is not None or key in required:
                        raise not_among([inner["const"]], key) from None
        fitted = {}
        for key, inner in value.items():
            wanted = properties[key] if key in properties else _unlisted(key, schema)
            try:
                fitted[key] = self.fit(inner, wanted, repair)
            except Mismatch as miss:
                optional = key in properties and key not in required
                if not (repair and optional and means_left_out(inner, miss)):
                    raise miss.under(key) from None
        for key in required:
            if key not in fitted:
                raise Mismatch("is required", key)
        for names in schema.get("x-synonyms", ()):
            if len(given := [name for name in names if name in fitted]) > 1:
                raise Mismatch(f"is another name for {given[0]}; give only one", given[1])
        return fitted

    def _array(self, value: Any, schema: Mapping[str, Any], repair: bool) -> Any:
        first, rest = schema.get("prefixItems", ()), schema.get("items")
        fitted = []
        for index, inner in enumerate(value):
            try:
                fitted.append(self.fit(inner, first[index] if index < len(first) else rest, repair))
            except Mismatch as miss:
                raise miss.under(index) from None
        if schema.get("uniqueItems") and len({to_json(inner) for inner in fitted}) < len(fitted):
            raise Mismatch("must not repeat an item")
        return fitted


_DELEGATING = frozenset({"$ref", "anyOf", "oneOf", "allOf"})
_CONTENTS = frozenset(
    {"properties", "patternProperties", "additionalProperties", "required", "items", "prefixItems"}
)


def _unlisted(key: str, schema: Mapping[str, Any]) -> Any:
    """The schema of a key that `properties` does not list."""
    for pattern, inner in schema.get("patternProperties", {}).items():
        if matcher(pattern)(key):
            return inner
    others = schema.get("additionalProperties")
    if others is False and key not in schema.get("required", ()):
        raise unknown_key(key, schema.get("properties", ()))
    return others


def _check_keys(value: dict[str, Any], kind: str | None) -> None:
    """Keys that become numbers or dates must not merge, or be read as timestamps."""
    if kind not in ("int", "float", "decimal", "date", "time", "datetime", "timedelta"):
        return
    for key in value:
        if kind == "int" and not _INTEGER.fullmatch(key):
            raise Mismatch("expected an integer as the key", key)
        if kind in ("float", "decimal") and not _NUMBER.fullmatch(key):
            raise Mismatch("expected a number as the key", key)
        if kind not in ("int", "float", "decimal") and _DIGITS.fullmatch(key):
            raise Mismatch(f"expected an ISO 8601 {kind} as the key, got bare digits", key)
    if kind in ("float", "decimal") and len({float(key) for key in value}) < len(value):
        raise Mismatch("has two keys that are the same number")


def _retype(value: Any, wanted: list[str], repair: bool) -> Any:
    found = _TYPES[type(value)]
    if found in wanted or (found == "integer" and "number" in wanted):
        return value
    if repair and found == "number" and "integer" in wanted:
        if value.is_integer() and abs(value) < EXACT_FLOATS:
            return int(value)
    elif repair and found == "string":
        with suppress(ValueError, Mismatch):
            return _retype(_decoded(value), wanted, repair)
    raise Mismatch(f"expected {' or '.join(wanted)}, got {found}", wrong_type=True)


def _decoded(text: str) -> Any:
    """What a text spells in JSON or in Python. `ValueError` if that is nothing, or only text."""
    try:
        value = loads_exactly(text)
    except ValueError:
        text = text.strip()
        # A backslash is too often a Windows path, which Python's escapes would change.
        spelled = text in _PYTHON_WORDS or (text.startswith(("[", "{")) and "\\" not in text)
        if not spelled or len(text) > _MAX_PYTHON_TEXT:
            raise
        try:
            tree = ast.parse(text, mode="eval").body
            value = loads_exactly(_as_json(tree, text.encode().splitlines()))
        except (SyntaxError, RecursionError, MemoryError):
            raise ValueError from None
    if type(value) is str:
        raise ValueError
    return value


def _as_json(node: ast.expr | None, lines: list[bytes]) -> str:
    """A Python literal as JSON text, so that JSON's rules on numbers and repeated keys hold."""
    match node:
        case ast.List(items):
            return f"[{','.join(_as_json(item, lines) for item in items)}]"
        case ast.Dict(keys, values):
            pairs = zip(keys, values, strict=True)
            return (
                "{" + ",".join(f"{_as_json(k, lines)}:{_as_json(v, lines)}" for k, v in pairs) + "}"
            )
        case ast.Constant(str() | bool() | None as constant):
            return to_json(constant).decode()
        case ast.Constant(int() | float()) | ast.UnaryOp(ast.USub(), ast.Constant()):
            return lines[node.lineno - 1][node.col_offset : node.end_col_offset].decode()
    raise ValueError


def _choose(value: Any, choices: list[Any], repair: bool) -> Any:
    # Python holds that True == 1.
    if any(value == one and (type(value) is bool) == (type(one) is bool) for one in choices):
        return value
    if repair and type(value) is str:
        with suppress(ValueError):
            return _choose(_decoded(value), choices, False)
    raise not_among(choices)


def check_scalar(value: Any, schema: Mapping[str, Any]) -> Any:
    """A number or a text, unless it would change on its way to the tool."""
    if type(value) is str:
        form = schema.get("format")
        if value in ("null", "None") and (form in TIME_FORMATS or form == "uuid"):
            raise Mismatch(f"expected a {form}", wrong_type=True)
        if form in TIME_FORMATS and _DIGITS.fullmatch(value):
            raise Mismatch(f"expected an ISO 8601 {form} with its separators, got bare digits")
    elif type(value) is LongNumber and schema.get("x-python") == "decimal":
        return value.text
    elif isinstance(value, float):
        if not math.isfinite(value):
            raise Mismatch("must be a finite number")
        return float(value)
    elif (
        type(value) is int
        and schema.get("x-python") == "float"
        and (value.bit_length() > 1023 or float(value) != value)
    ):
        raise Mismatch("has more digits than a float can hold")
    return value
