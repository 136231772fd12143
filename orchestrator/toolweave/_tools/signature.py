"""A tool's parameters, from type hints or from a JSON Schema, and their validation."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from pydantic import Field, PydanticUserError, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json

from .._base.errors import Refusal, listing, mask
from .._base.json import jsonable
from .annotations import Mark, Marks, marks_of
from .coercion import Mismatch, conform, unknown_key
from .hints import hint_of, is_context

_EMPTY = inspect.Parameter.empty
_MAX_PROBLEMS = 8


class Signature:
    """What the model may pass to a tool.

    Attributes:
        schema: As shown to the model.
        marks: By parameter.
        context: The parameter that takes a `Context`.
        keeps_digits: Some parameter is a `Decimal`, so long numbers must not pass through a float.
    """

    schema: dict[str, Any]
    marks: dict[str, Marks]
    context: str | None = None
    keeps_digits = False

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The tool's keyword arguments, or a `Refusal` that lists the problems."""
        raise NotImplementedError

    def validate_one(self, name: str, arguments: Mapping[str, Any]) -> Any:
        """One parameter's value, for a key that is wanted before the rest has arrived."""
        raise NotImplementedError

    def _refuse(self, problems: list[Mismatch]) -> Refusal:
        required = self.schema.get("required", ())
        names = self.schema.get("properties", {})
        shown = listing(name if name in required else f"{name} (optional)" for name in names)
        return Refusal(
            "invalid_arguments",
            "Invalid arguments. " + "; ".join(map(str, problems[:_MAX_PROBLEMS])),
            f"Correct them and call again. Parameters: {shown}.",
        )


class _Shown(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # titles repeat the names, and the model pays for them


class _Checked(GenerateJsonSchema):
    """Says which numbers become floats and decimals, so that no digit is lost on the way."""

    def float_schema(self, schema: Any) -> dict[str, Any]:
        return super().float_schema(schema) | {"x-python": "float"}

    def dict_schema(self, schema: Any) -> dict[str, Any]:
        return super().dict_schema(schema) | {"x-keys": schema.get("keys_schema", {}).get("type")}

    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        return {"type": ["number", "string"], "x-python": "decimal"}


@dataclass(slots=True)
class _Parameter:
    adapter: TypeAdapter[Any]
    plain: type | None  # a value of exactly this type is valid as it is
    default: Callable[[], Any] | None
    shown_default: Any
    schema: Any = None


class HintedSignature(Signature):
    def __init__(self, fn: Callable[..., Any], descriptions: Mapping[str, str]) -> None:
        self.marks = {}
        self._parameters: dict[str, _Parameter] = {}
        fixed = fn.keywords if isinstance(fn, partial) else {}
        for name, parameter in inspect.signature(fn).parameters.items():
            # What a partial fixes is the host's choice, not the model's.
            if name in fixed:
                continue
            if is_context(hint := hint_of(fn, name)):
                if self.context is not None:
                    raise TypeError("only one parameter can take the Context")
                self.context = name
                continue
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise TypeError(
                    f"parameter '{name}' cannot be passed by name; name each parameter, "
                    "or give schema= to a function that takes **arguments"
                )
            self.marks[name] = marks_of(hint)
            self._parameters[name] = _parameter(name, hint, parameter.default)

        properties, self.schema = self._schemas(_Shown)
        for name, shown in properties.items():
            if name in descriptions:
                shown.setdefault("description", descriptions[name])
            default = self._parameters[name].shown_default
            secret = any(Mark.SENSITIVE in marks for marks in self.marks[name].values())
            if default is not _EMPTY and not secret:
                shown.setdefault("default", jsonable(default))
        self.schema |= {"type": "object", "properties": properties, "additionalProperties": False}
        if required := [name for name, one in self._parameters.items() if not one.default]:
            self.schema["required"] = required

        properties, self._root = self._schemas(_Checked)
        for name, checked in properties.items():
            self._parameters[name].schema = checked
        self.keeps_digits = b'"x-python":"decimal"' in to_json([properties, self._root])

    def _schemas(self, kind: type[GenerateJsonSchema]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Each parameter's schema, and the definitions they share."""
        try:
            schemas, root = TypeAdapter.json_schemas(
                [(name, "validation", one.adapter) for name, one in self._parameters.items()],
                schema_generator=kind,
            )
        except PydanticUserError as error:
            raise TypeError(f"a parameter has no JSON Schema: {error.message}") from None
        return {name: schema for (name, _), schema in schemas.items()}, root

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        valid = {}
        problems = []
        for name, parameter in self._parameters.items():
            value = arguments.get(name)
            if type(value) is parameter.plain:
                valid[name] = value
                continue
            try:
                valid[name] = self.validate_one(name, arguments)
            except Mismatch as problem:
                problems.append(problem)
        if not arguments.keys() <= self._parameters.keys():
            unknown = [key for key in arguments if key not in self._parameters]
            problems[:0] = (unknown_key(key, self._parameters) for key in unknown[:_MAX_PROBLEMS])
        if problems:
            raise self._refuse(problems)
        return valid

    def validate_one(self, name: str, arguments: Mapping[str, Any]) -> Any:
        parameter = self._parameters[name]
        if name not in arguments:
            if parameter.default is None:
                raise Mismatch("is required", name)
            return parameter.default()
        value = arguments[name]
        try:
            fitted = conform(value, parameter.schema, self._root)
            # As JSON, because a strict model takes a date as text only from JSON.
            valid = parameter.adapter.validate_json(to_json(fitted))
            # pydantic would check an `Iterable` only as the tool went through it.
            return list(valid) if isinstance(valid, Iterator) else valid
        except Mismatch as miss:
            if value is None and parameter.default:
                return parameter.default()
            raise Mismatch(miss.problem, name, *miss.path) from None
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
            raise Mismatch(mask(first["msg"]), name, *first["loc"]) from None
        except Exception as error:  # a validator of the user's own raised something else
            raise Mismatch(mask(f"{type(error).__name__}: {error}"), name) from None


def _parameter(name: str, hint: Any, default: Any) -> _Parameter:
    if isinstance(default, FieldInfo):
        hint, default = Annotated[hint, default], _EMPTY
    field = FieldInfo.from_annotation(hint)
    make: Callable[[], Any] | None = None
    if default is not _EMPTY:
        make = partial(deepcopy if type(default) in (list, dict, set) else _same, default)
    elif not field.is_required():
        make = partial(field.get_default, call_default_factory=True)
        default = _EMPTY if field.default_factory else field.default
    try:
        adapter: TypeAdapter[Any] = TypeAdapter(_without_default(hint, field))
    except PydanticUserError as error:
        why = error.message.split(". ")[0].splitlines()[0]
        raise TypeError(f"parameter '{name}' cannot come from JSON: {why}") from None
    unconstrained = all(marks_of(one) for one in field.metadata)
    plain: Any = (
        field.annotation if field.annotation in (str, int, bool) and unconstrained else None
    )
    return _Parameter(adapter, plain, make, default)


def _same(value: Any) -> Any:
    return value


def _without_default(hint: Any, field: FieldInfo) -> Any:
    """pydantic warns of a default on a bare type, which is how each parameter is validated."""
    if field.is_required():
        return hint
    shown = Field(description=field.description, examples=field.examples)
    return Annotated[(field.annotation, *field.metadata, shown)]


class SchemaSignature(Signature):
    def __init__(self, fn: Callable[..., Any], schema: Mapping[str, Any]) -> None:
        import jsonschema_rs

        if schema.get("type", "object") != "object":
            raise TypeError("schema= must describe an object")
        for name, parameter in inspect.signature(fn).parameters.items():
            if parameter.kind is not parameter.VAR_KEYWORD and is_context(hint_of(fn, name)):
                self.context = name
        self.schema = {"type": "object", "properties": {}} | deepcopy(dict(schema))
        self.marks = {}
        # `properties: {}` says that the tool takes nothing; no `properties` says nothing.
        takes_nothing = schema.get("properties") == {}
        self._root = ({"additionalProperties": False} if takes_nothing else {}) | self.schema
        try:
            self._validator = jsonschema_rs.validator_for(self.schema, offline=True, mask="it")
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            problem = str(error).splitlines()[0]
            raise ValueError(f"schema= is not a self-contained JSON Schema: {problem}") from None

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            valid: dict[str, Any] = conform(arguments, self._root, self._root)
        except Mismatch as problem:
            raise self._refuse([problem]) from None
        except RecursionError:
            raise self._refuse([Mismatch("the schema refers to itself without end")]) from None
        if self.context in valid:
            raise self._refuse([Mismatch("is reserved", str(self.context))])
        if not self._validator.is_valid(valid):
            errors = zip(range(_MAX_PROBLEMS), self._validator.iter_errors(valid), strict=False)
            raise self._refuse([Mismatch(mask(e.message), *e.instance_path) for _, e in errors])
        return valid

    def validate_one(self, name: str, arguments: Mapping[str, Any]) -> Any:
        if arguments.get(name) is not None:
            return conform(arguments[name], self.schema["properties"].get(name), self._root)
        if name in self.schema.get("required", ()):
            raise Mismatch("is required", name)
        schema = self.schema["properties"].get(name)
        return schema.get("default") if isinstance(schema, dict) else None


def returns_of(fn: Any) -> dict[str, Any] | None:
    """The JSON Schema of a function's value, where its type hint gives one."""
    with suppress(PydanticUserError, TypeError):
        adapter: TypeAdapter[Any] = TypeAdapter(hint_of(fn, "return"))
        return adapter.json_schema(mode="serialization", schema_generator=_Shown) or None
    return None
