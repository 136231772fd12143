"""Fit a JSON value to a JSON Schema without changing what it means.

This runs before pydantic or jsonschema-rs, which check everything else. It makes the repairs that
lose nothing, and refuses what those libraries would quietly convert or drop.
"""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic_core import to_json

from .._base.errors import listing, nearest, shorten
from .._base.json import LongNumber, loads_exactly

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
_TIMES = {"date-time", "date", "time", "duration"}
_DIGITS = re.compile(r"\s*[+-]?[\d_.]+(?:[eE][+-]?\d+)?\s*")
_NUMBER = re.compile(r"-?[0-9]+(?:\.[0-9]+)?(?:[eE][+-]?[0-9]{1,2})?")
_INTEGER = re.compile("0|-?[1-9][0-9]*")
# Keywords that can admit keys which `properties` does not list.
_OPENERS = frozenset(
    {"patternProperties", "unevaluatedProperties", "allOf", "anyOf", "oneOf", "if", "$ref"}
    | {"dependentSchemas", "dependencies", "propertyNames"}
)
_EXACT_FLOATS = 2**53


class Mismatch(Exception):
    """A value does not fit. The text never repeats the value, which may be a secret.

    Attributes:
        wrong_type: The value is of another kind altogether, so this branch was not the one meant.
        choices: What it had to be one of.
    """

    def __init__(self, problem: str, *path: str | int, wrong_type: bool = False) -> None:
        self.problem = problem
        self.path = path
        self.wrong_type = wrong_type
        self.choices: list[Any] = []

    def __str__(self) -> str:
        steps = (
            f"[{step}]" if isinstance(step, int) else f".{shorten(step)}" for step in self.path
        )
        return f"{''.join(steps).removeprefix('.') or 'arguments'}: {self.problem}"


def unknown_key(key: str, known: Mapping[str, Any]) -> Mismatch:
    close = nearest(key, known)
    hint = f"did you mean {close[0]}?" if close else f"known keys: {listing(known)}"
    return Mismatch(f"unknown key; {hint}", key)


def conform(value: Any, schema: Any, root: Mapping[str, Any]) -> Any:
    """A copy of `value` as `schema`, a part of the document `root`, wants it."""
    return _Walk(root).fit(value, schema, True)


class _Walk:
    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root = root
        # Without this, a recursive union would try its branches again at every level.
        self._unions: dict[tuple[int, int, bool], tuple[Any, Any]] = {}

    def fit(self, value: Any, schema: Any, repair: bool) -> Any:
        if not isinstance(schema, Mapping):
            schema = {}
        # Beside `properties`, each part knows only some of the keys. The validator sees the whole.
        if "$ref" in schema and not schema.get("properties"):
            return self.fit(value, self._follow(schema["$ref"]), repair)
        branches = schema.get("anyOf") or schema.get("oneOf")
        if branches and not schema.get("properties"):
            value = self._union(value, branches, repair)
        if len(schema.get("allOf", ())) == 1 and not schema.get("properties"):
            value = self.fit(value, schema["allOf"][0], repair)
        if wanted := schema.get("type"):
            value = _retype(value, [wanted] if isinstance(wanted, str) else wanted, repair)
        if choices := [schema["const"]] if "const" in schema else schema.get("enum"):
            _choose(value, choices)
        if type(value) is dict:
            return self._object(value, schema, repair)
        if type(value) is list:
            return self._array(value, schema, repair)
        return _scalar(value, schema)

    def _follow(self, pointer: str) -> Any:
        if pointer != "#" and not pointer.startswith("#/"):
            return {}  # an anchor: left to the validator
        target: Any = self._root
        for step in pointer.split("/")[1:]:
            step = step.replace("~1", "/").replace("~0", "~")
            target = target[int(step)] if isinstance(target, list) else target.get(step, {})
        return target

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
        best = max(misses, key=lambda miss: (not miss.wrong_type, len(miss.path)))
        if best.wrong_type and best.choices:
            alike = [miss for miss in misses if miss.path == best.path]
            return _not_among([one for miss in alike for one in miss.choices], *best.path)
        return best

    def _object(self, value: dict[str, Any], schema: Mapping[str, Any], repair: bool) -> Any:
        properties = schema.get("properties", {})
        others = schema.get("additionalProperties", not properties)
        closed = others is False and _OPENERS.isdisjoint(schema)
        required = schema.get("required", ())
        _check_keys(value, schema.get("x-keys"))
        # A tag says which branch of a union was meant, so it is looked at before all else.
        for key, inner in properties.items():
            if key in value and isinstance(inner, Mapping) and "const" in inner:
                try:
                    self.fit(value[key], inner, repair)
                except Mismatch:
                    if value[key] is not None or key in required:
                        raise _not_among([inner["const"]], key) from None
        fitted = {}
        for key, inner in value.items():
            if closed and key not in properties and key not in required:
                raise unknown_key(key, properties)
            try:
                fitted[key] = self.fit(inner, properties.get(key, others), repair)
            except Mismatch as miss:
                # Strict schemas make a model write null for what it means to leave out.
                if not (repair and inner is None and key in properties and key not in required):
                    raise Mismatch(miss.problem, key, *miss.path) from None
        for key in required:
            if key not in fitted:
                raise Mismatch("is required", key)
        return fitted

    def _array(self, value: list[Any], schema: Mapping[str, Any], repair: bool) -> Any:
        first, rest = schema.get("prefixItems", ()), schema.get("items")
        if isinstance(rest, list):  # tuples before draft 2020-12
            first, rest = rest, None
        fitted = []
        for index, inner in enumerate(value):
            try:
                fitted.append(self.fit(inner, first[index] if index < len(first) else rest, repair))
            except Mismatch as miss:
                raise Mismatch(miss.problem, index, *miss.path) from None
        if schema.get("uniqueItems") and len({to_json(inner) for inner in fitted}) < len(fitted):
            raise Mismatch("must not repeat an item")
        return fitted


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
        if value.is_integer() and abs(value) < _EXACT_FLOATS:
            return int(value)
    elif repair and found == "string":
        with suppress(ValueError, Mismatch):
            decoded = loads_exactly(value)
            if type(decoded) is not str:
                return _retype(decoded, wanted, repair)
    raise Mismatch(f"expected {' or '.join(wanted)}, got {found}", wrong_type=True)


def _choose(value: Any, choices: list[Any]) -> None:
    # Python holds that True == 1.
    if not any(value == one and (type(value) is bool) == (type(one) is bool) for one in choices):
        raise _not_among(choices)


def _not_among(choices: list[Any], *path: str | int) -> Mismatch:
    shown = listing(to_json(one).decode() for one in choices)
    mismatch = Mismatch(f"must be one of {shown}", *path, wrong_type=True)
    mismatch.choices = choices
    return mismatch


def _scalar(value: Any, schema: Mapping[str, Any]) -> Any:
    form = schema.get("format")
    if type(value) is str:
        if form in _TIMES and _DIGITS.fullmatch(value):
            raise Mismatch(f"expected an ISO 8601 {form} with its separators, got bare digits")
    elif type(value) is LongNumber and schema.get("x-python") == "decimal":
        return value.text
    elif isinstance(value, float):
        if not math.isfinite(value):
            raise Mismatch("must be a finite number")
        return float(value)
    elif schema.get("x-python") == "float" and (value.bit_length() > 1023 or float(value) != value):
        raise Mismatch("has more digits than a float can hold")
    return value
