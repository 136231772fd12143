"""The parameters of a tool that was given `schema=`.

Arguments that the schema admits reach the tool as they are. Only others are repaired. One rule is
ours: an object that lists its `properties` refuses a key that the schema names nowhere, since the
tool would ignore a misspelt option in silence.
"""

from collections.abc import Callable, Mapping
from functools import cached_property
from itertools import islice
from typing import Any

from .._base.errors import mask
from .coercion import EXACT_FLOATS, TIME_FORMATS, check_scalar, conform, means_left_out
from .hints import loose_hint_of, parameters_of
from .mismatch import Mismatch, unknown_key
from .patterns import matcher
from .schema import Schema, applicable, arguments_schema, normalize_schema, resolve
from .signature import MAX_PROBLEMS, Signature


class SchemaSignature(Signature):
    def __init__(self, fn: Callable[..., Any], schema: Mapping[str, Any]) -> None:
        import jsonschema_rs

        super().__init__()
        self._hidden = [
            name
            for name, one in parameters_of(fn).items()
            if one.kind is not one.VAR_KEYWORD
            and self._hide(name, loose_hint_of(fn, name), one.default)
        ]
        try:
            self._root = normalize_schema(schema)
            self._validator = jsonschema_rs.Draft202012Validator(self._root)
        except ValueError as error:
            raise ValueError(f"schema= cannot be used: {str(error).splitlines()[0]}") from None
        self.schema = arguments_schema(self._root)
        self.parameters = self.schema["properties"].keys()
        # At the root, `properties: {}` says that the tool takes nothing.
        takes_nothing = self._root.get("properties") == {} and not self.parameters
        self._top = _Place([self._root], self._root, {}, closed=takes_nothing)

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            for name in self._hidden:
                if name in arguments:
                    raise Mismatch("is reserved", name)
            valid = dict(self._top.copy(arguments))
            if self._validator.is_valid(valid):
                return valid
            valid = dict(self._top.copy(conform(arguments, self._root, self._root)))
        except Mismatch as problem:
            raise self._refuse([problem]) from None
        except RecursionError:
            raise self._refuse([Mismatch("the schema refers to itself without end")]) from None
        if errors := list(islice(self._errors(valid), MAX_PROBLEMS)):
            raise self._refuse([Mismatch(mask(one.message), *one.instance_path) for one in errors])
        return valid

    @cached_property
    def _errors(self) -> Callable[[Any], Any]:
        import jsonschema_rs

        # The mask stands for the value in each message, since the value may be a secret.
        return jsonschema_rs.Draft202012Validator(self._root, mask="it").iter_errors

    def validate_one(self, name: str, arguments: Mapping[str, Any]) -> Any:
        schema = self.schema["properties"].get(name)
        required = name in self.schema.get("required", ())
        if name in arguments:
            try:
                return conform(arguments[name], schema, self._root)
            except Mismatch as miss:
                if required or not means_left_out(arguments[name], miss):
                    raise
        elif required:
            raise Mismatch("is required", name)
        return schema.get("default") if isinstance(schema, dict) else None


class _Place:
    """All that a schema says of one place in the arguments, in any of its branches.

    Args:
        schemas: Each may apply to the value there.
        root: The whole schema.
        places: Those made so far, by their schemas' ids. A recursive schema thus has few.
        closed: Refuse unknown keys although the schemas list no properties.
    """

    def __init__(
        self,
        schemas: list[Any],
        root: Schema,
        places: dict[frozenset[int], "_Place"],
        closed: bool = False,
    ) -> None:
        self._root, self._places = root, places
        self._forms = forms = applicable({"anyOf": schemas}, root)
        # A condition names keys too, although it does not describe their values.
        tests = [form[key] for form in forms for key in ("if", "not") if key in form]
        naming = forms + applicable({"anyOf": tests}, root)
        self._names = {name: None for form in naming for name in _names_in(form)}
        self._patterns = [matcher(p) for one in naming for p in one.get("patternProperties", ())]
        self._closed = (closed or all(_lists_keys(one, root, ()) for one in schemas)) and not any(
            form.get(key, False) is not False for form in forms for key in _ADMITTING
        )
        kinds = {kind for form in forms for kind in _types(form)}
        self._integer = "integer" in kinds and "number" not in kinds
        texts = [form for form in forms if "string" in _types(form)]
        self._text = (
            texts[0] if texts and all(one.get("format") in TIME_FORMATS for one in texts) else {}
        )
        self._tuple_length = max(len(form.get("prefixItems", ())) for form in forms)
        self._inner: dict[str | int, _Place] = {}

    def copy(self, value: Any) -> Any:
        """A copy of `value` with 3 for an integer's 3.0. Raises `Mismatch` for an unknown key."""
        kind = type(value)
        if kind is dict or kind is list:
            copied = {}
            for step, inner in value.items() if kind is dict else enumerate(value):
                place = self._inner.get(step) or self._place_at(step)
                try:
                    copied[step] = place.copy(inner)
                except Mismatch as miss:
                    raise miss.under(step) from None
            return copied if kind is dict else list(copied.values())
        if kind is int or (kind is str and not self._text):
            return value
        if self._integer and isinstance(value, float) and value.is_integer():
            return int(value) if abs(value) < EXACT_FLOATS else value
        return check_scalar(value, self._text)

    def _place_at(self, step: str | int) -> "_Place":
        if isinstance(step, int):
            step = min(step, self._tuple_length)  # later items are all alike
            if step in self._inner:
                return self._inner[step]
            schemas = [one for form in self._forms for one in _of_item(form, step)]
        else:
            known = step in self._names or any(matches(step) for matches in self._patterns)
            if self._closed and not known:
                raise unknown_key(step, self._names)
            schemas = [one for form in self._forms for one in _of_key(form, step)]
        ids = frozenset(map(id, schemas))
        if ids not in self._places:
            self._places[ids] = _Place(schemas or [True], self._root, self._places)
        if isinstance(step, int) or step in self._names:  # other keys are without number
            self._inner[step] = self._places[ids]
        return self._places[ids]


_ADMITTING = ("additionalProperties", "unevaluatedProperties", "propertyNames", "enum", "const")


def _types(form: Schema) -> list[str]:
    kinds = form.get("type", [])
    return [kinds] if isinstance(kinds, str) else kinds


def _names_in(form: Schema) -> list[str]:
    needed = form.get("dependentRequired", {})
    names = [*form.get("properties", ()), *form.get("required", ()), *needed]
    return [*names, *form.get("dependentSchemas", ()), *(n for one in needed.values() for n in one)]


def _lists_keys(schema: Any, root: Schema, following: tuple[str, ...]) -> bool:
    """Whether each way in which `schema` admits an object comes with a list of properties."""
    if not isinstance(schema, dict):
        return not schema
    if schema.get("properties") or "object" not in (_types(schema) or ["object"]):
        return True
    parts = list(schema.get("allOf", ()))
    if (reference := schema.get("$ref")) and reference not in following:
        parts.append(resolve(reference, root))
        following += (reference,)
    unions = [[part] for part in parts] + [schema[k] for k in ("anyOf", "oneOf") if k in schema]
    return any(all(_lists_keys(one, root, following) for one in union) for union in unions)


def _of_key(form: Schema, key: str) -> list[Any]:
    found = [one for p, one in form.get("patternProperties", {}).items() if matcher(p)(key)]
    if key in form.get("properties", ()):
        found.append(form["properties"][key])
    others = [form[k] for k in ("additionalProperties", "unevaluatedProperties") if k in form]
    return [one for one in found or others if one is not False] + _whole_values(form)


def _of_item(form: Schema, index: int) -> list[Any]:
    first = form.get("prefixItems", ())
    rest = [form[key] for key in ("items", "unevaluatedItems") if key in form]
    found = [first[index]] if index < len(first) else rest
    if found and "contains" in form:
        found.append(form["contains"])
    return [one for one in found if one is not False] + _whole_values(form)


def _whole_values(form: Schema) -> list[Any]:
    """A schema that spells out whole values may have any key inside them."""
    return [True] if "enum" in form or "const" in form else []
