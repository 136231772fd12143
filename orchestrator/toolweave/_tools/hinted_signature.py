"""The parameters of a tool that are read from its type hints, and validated by pydantic."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from math import isfinite
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import Field, PydanticUserError, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import to_json

from .._base.errors import mask
from .._base.json import LongNumber, leaves
from .annotations import Mark, marks_of, parts_by_field
from .coercion import conform, means_left_out
from .depends import is_marker
from .hinted_schema import alias_paths, fitting_schemas, shown_default, shown_schemas
from .hints import description_in, hint_of, loose_hint_of, parameters_of
from .mismatch import Mismatch, UnknownKey, unknown_key
from .schema import normalize_schema
from .signature import MAX_PROBLEMS, Signature

_EMPTY = inspect.Parameter.empty
_PLAIN = (str, int, bool, NoneType)


@dataclass(slots=True)
class _Parameter:
    """One parameter that the model fills.

    Attributes:
        adapter: Validates a value that has been fitted to `schema`.
        plain: A value of exactly one of these types is valid as it is.
        quick: Gives the valid value, or `_EMPTY` if the full validation must decide.
        make_default: None if the parameter is required.
        default: For showing to the model.
        schema: What a value is fitted to.
    """

    adapter: TypeAdapter[Any]
    plain: frozenset[type]
    quick: Callable[[Any], Any] | None
    make_default: Callable[[], Any] | None
    default: Any
    aliases: list[str]
    description: str | None
    schema: Any = None


class HintedSignature(Signature):
    """The signature of `fn`, with the `descriptions` that its docstring gives its parameters."""

    def __init__(self, fn: Callable[..., Any], descriptions: Mapping[str, str]) -> None:
        super().__init__()
        self._parameters: dict[str, _Parameter] = {}
        for name, parameter in parameters_of(fn).items():
            if self._hide(name, loose_hint_of(fn, name), parameter.default):
                continue
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise TypeError(
                    f"parameter '{name}' cannot be passed by name; name each parameter, "
                    "or give schema= to a function that takes **arguments"
                )
            hint = hint_of(fn, name)
            if any(is_marker(part) for _, part in parts_by_field(hint)):
                raise TypeError(f"a field of '{name}' has a Depends; only a parameter can")
            self.marks[name] = marks_of(hint)
            self._parameters[name] = _parameter(name, hint, parameter.default)
        self.parameters = self._parameters.keys()
        self.aliases = {name: one.aliases for name, one in self._parameters.items() if one.aliases}
        self._by_alias = {alias: name for name in self.aliases for alias in self.aliases[name]}
        every = [*self.parameters, *(alias for one in self.aliases.values() for alias in one)]
        if len(set(every)) < len(every):
            raise TypeError("an alias is also the name or the alias of another parameter")

        self._names = frozenset(self._parameters)

        adapters = {name: one.adapter for name, one in self._parameters.items()}
        self.schema = self._shown(adapters, descriptions)
        properties, self._root = fitting_schemas(adapters)
        for name, schema in properties.items():
            self._parameters[name].schema = schema
        facts = to_json([properties, self._root], serialize_unknown=True)
        self.keeps_digits = b'"x-python":"decimal"' in facts
        self._has_own_validators = b'"x-own-validator"' in facts

    def _shown(
        self, adapters: Mapping[str, TypeAdapter[Any]], descriptions: Mapping[str, str]
    ) -> dict[str, Any]:
        schemas, root = shown_schemas(adapters)
        properties, required = {}, []
        for name, parameter in self._parameters.items():
            shown_name = [*parameter.aliases, name][0]
            shown = properties[shown_name] = schemas[name]
            if description := parameter.description or descriptions.get(name):
                shown.setdefault("description", description)
            secret = any(Mark.SENSITIVE in marks for marks in self.marks[name].values())
            if parameter.make_default is None:
                required.append(shown_name)
            elif parameter.default is not _EMPTY and not secret:
                with suppress(ValueError):
                    shown.setdefault("default", shown_default(parameter.default))
        root |= {"type": "object", "properties": properties, "additionalProperties": False}
        return normalize_schema(root | {"required": required}, drop_invalid=True)

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if self._by_alias:
            arguments = self._renamed(arguments)
        valid = {}
        problems = []
        for name, parameter in self._parameters.items():
            value = arguments.get(name, _EMPTY)
            if type(value) in parameter.plain or (
                parameter.quick and (value := parameter.quick(value)) is not _EMPTY
            ):
                valid[name] = value
                continue
            try:
                valid[name] = self._value(name, parameter, arguments)
            except Mismatch as problem:
                problems.append(problem.under([*parameter.aliases, name][0]))
        if not self._names.issuperset(arguments):
            unknown = [key for key in arguments if key not in self._parameters]
            known = self.schema["properties"]
            problems[:0] = (unknown_key(key, known) for key in unknown[:MAX_PROBLEMS])
        if problems:
            raise self._refuse(problems)
        return valid

    def validate_one(self, name: str, arguments: Mapping[str, Any]) -> Any:
        parameter = self._parameters[name]
        # The planner looks for references by the parameter's name, so this one may still hold some.
        if any(alias in arguments for alias in parameter.aliases):
            raise Mismatch("is not known yet", name)
        return self._value(name, parameter, arguments)

    def _renamed(self, arguments: dict[str, Any]) -> dict[str, Any]:
        renamed = {}
        for key, value in arguments.items():
            if (name := self._by_alias.get(key, key)) in renamed:
                raise self._refuse([Mismatch("is given twice, under two names", key)])
            renamed[name] = value
        return renamed

    def _value(self, name: str, parameter: _Parameter, arguments: Mapping[str, Any]) -> Any:
        if name not in arguments:
            if parameter.make_default is None:
                raise Mismatch("is required")
            return parameter.make_default()
        value = arguments[name]
        try:
            if self._has_own_validators:
                return self._by_own_validators(parameter, value)
            return _validated(parameter, conform(value, parameter.schema, self._root))
        except Mismatch as miss:
            if parameter.make_default and means_left_out(value, miss):
                return parameter.make_default()
            raise

    def _by_own_validators(self, parameter: _Parameter, value: Any) -> Any:
        """Give the user's validators the value as written, and the repaired one if they refuse."""
        written = conform(value, parameter.schema, self._root, trust=True)
        try:
            repaired = conform(value, parameter.schema, self._root)
        except UnknownKey as unknown:
            # A validator may read the key. If the value is the same without it, none did.
            valid = _validated(parameter, written)
            try:
                ignored = bool(valid == _validated(parameter, _without(written, unknown.path)))
            except (Mismatch, LookupError, TypeError, ValueError):
                ignored = False
            if ignored:
                raise
            return valid
        except Mismatch as miss:
            try:
                return _validated(parameter, written)
            except Mismatch:
                if means_left_out(value, miss):
                    raise miss from None
                raise
        if self.keeps_digits and any(type(leaf) is LongNumber for leaf in leaves(value)):
            written, repaired = repaired, written  # only the repaired one has all the digits
        try:
            return _validated(parameter, written)
        except Mismatch:
            if to_json(repaired) == to_json(written):
                raise
            return _validated(parameter, repaired)


def _validated(parameter: _Parameter, value: Any) -> Any:
    try:
        # As JSON, because a strict model takes a date as text only from JSON.
        valid = parameter.adapter.validator.validate_json(to_json(value))
        # pydantic would check an `Iterable` only as the tool went through it.
        return list(valid) if isinstance(valid, Iterator) else valid
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        raise Mismatch(mask(first["msg"]), *first["loc"]) from None
    except Exception as error:  # a validator of the user's own raised something else
        raise Mismatch(mask(f"{type(error).__name__}: {error}")) from None


def _without(value: Any, path: tuple[str | int, ...]) -> Any:
    """A copy of `value` without the key that `path` leads to."""
    holder = value = deepcopy(value)
    for step in path[:-1]:
        holder = holder[step]
    del holder[path[-1]]
    return value


def _parameter(name: str, hint: Any, default: Any) -> _Parameter:
    description = description_in(hint)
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
        adapter: TypeAdapter[Any] = TypeAdapter(_bare(hint, field))
    except PydanticUserError as error:
        why = error.message.split(". ")[0].splitlines()[0]
        raise TypeError(f"parameter '{name}' cannot come from JSON: {why}") from None
    unconstrained = all(isinstance(one, str) or marks_of(one) for one in field.metadata)
    plain, quick = _shortcuts(field.annotation) if unconstrained else (frozenset(), None)
    return _Parameter(adapter, plain, quick, make, default, _aliases(name, field), description)


def _shortcuts(hint: Any) -> tuple[frozenset[type], Callable[[Any], Any] | None]:
    """A parameter's `plain` and `quick`. Most arguments are simple, and need no pydantic."""
    members = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    plain = frozenset(one for one in members if one in _PLAIN)
    others = [one for one in members if one not in _PLAIN]
    if not others:
        return plain, None
    other, inner = others[0], get_args(others[0])
    if len(others) == 1 and other is float:
        return plain, lambda value: value if type(value) is float and isfinite(value) else _EMPTY
    if len(others) == 1 and get_origin(other) is Literal and all(type(x) is str for x in inner):
        return plain, lambda value: value if type(value) is str and value in inner else _EMPTY
    if len(others) == 1 and get_origin(other) is list and inner and inner[0] in _PLAIN:
        kinds = frozenset(inner)
        return (
            plain,
            lambda value: (
                value.copy()
                if type(value) is list and kinds.issuperset(map(type, value))
                else _EMPTY
            ),
        )
    return frozenset(), None  # a validator in another member may want to see the value


def _same(value: Any) -> Any:
    return value


def _aliases(name: str, field: FieldInfo) -> list[str]:
    alias = field.validation_alias or field.alias
    paths = alias_paths(alias if isinstance(alias, str | None) else alias.convert_to_aliases())
    if any(len(path) > 1 for path in paths):
        raise TypeError(f"parameter '{name}' cannot have an AliasPath; take a model instead")
    return [path[0] for path in paths if path != [name]]


def _bare(hint: Any, field: FieldInfo) -> Any:
    """The hint without what pydantic warns of outside a model, such as a default or an alias."""
    if field.is_required() and not (field.alias or field.validation_alias or field.deprecated):
        return hint
    kept = Field(
        title=field.title,
        description=field.description,
        examples=field.examples,
        discriminator=field.discriminator,
        json_schema_extra=field.json_schema_extra,
    )
    return Annotated[(field.annotation, *field.metadata, kept)]
