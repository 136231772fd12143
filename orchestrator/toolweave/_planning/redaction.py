"""Keeps a batch's sensitive values out of error text and of everything that is recorded."""

import json
from collections.abc import Collection
from dataclasses import fields as fields_of
from dataclasses import is_dataclass
from typing import Any
from urllib.parse import quote, quote_plus

from pydantic import BaseModel, RootModel
from pydantic.fields import FieldInfo

from .._base.errors import MASK
from .._base.json import jsonable, leaves, read_back
from .finder import Finder
from .job import Job

_SEARCHED_FOR = 32
"""With more spellings, one pass over the parsed value is faster than a search for each."""


class Secrets:
    """The values seen so far. They are hidden where they were given, and wherever they recur."""

    def __init__(self) -> None:
        self._finder = Finder()
        self._spellings = self._finder.texts
        self._spelled: dict[str, str] = {}  # the secret that each spelling stands for

    @property
    def spellings(self) -> Collection[str]:
        """Every form in which a secret seen so far might be written."""
        return self._spellings

    def learn(self, job: Job) -> None:
        """Take note of the secrets in the job's arguments."""
        found = [] if job.links is None else list(job.links.borrowed)
        if job.tool is not None and job.tool.secrets:
            _hide(job.given, job.tool.secrets, found)
            # Validation may have trimmed or converted it, or supplied it as a default.
            for name, value in (job.arguments or {}).items():
                if job.given_as(name) or name in job.tool.secrets:
                    _hide({name: revealed(value)}, job.tool.secrets, found)
        self.learn_values(found)

    def learn_values(self, found: list[Any]) -> None:
        """Take note of every spelling of the texts and numbers in these JSON values."""
        for value in leaves(found):
            if value is not None and not isinstance(value, bool) and (text := str(value)):
                text = text.encode(errors="replace").decode()
                once = _escaped(text) - {text}
                # As when a server's JSON reply quotes the `repr` in its own exception.
                twice = (form for one in once for form in _escaped(one))
                forms = [text, *once, *twice, quote(text), quote(text, safe=""), quote_plus(text)]
                self._spelled |= dict.fromkeys(forms, text)
                self.add(forms)

    def add(self, spellings: Collection[str]) -> None:
        """Take note of secrets that were learnt elsewhere."""
        for spelling in spellings:
            self._finder.add(spelling)

    def scrub(self, value: Any) -> Any:
        """A JSON value without the secrets."""
        if not self._spellings or value is None or isinstance(value, bool):
            return value
        if isinstance(value, dict):
            return {self.scrub(key): self.scrub(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [self.scrub(inner) for inner in value]
        if str(value) in self._spellings:
            return MASK
        if not isinstance(value, str):
            return value
        parts: list[str] = []
        end = 0
        # Secrets that overlap share one mask, or one of them would be left half shown.
        for start, stop in sorted(self._finder.spans(value)):
            if start >= end:
                parts += value[end:start], MASK
            end = max(end, stop)
        return "".join(parts) + value[end:]

    def found_in(self, value: Any) -> list[str]:
        """The secrets that stand in a JSON value, however they are spelled there."""
        texts = map(str, leaves(value))
        found = {one[start:stop] for one in texts for start, stop in self._finder.spans(one)}
        return sorted({self._spelled.get(one, one) for one in found})

    def may_be_in(self, json_text: str) -> bool:
        """False if `scrub` would change nothing in this value, which saves parsing it."""
        if len(self._spellings) > _SEARCHED_FOR or "\\u" in json_text:
            return bool(self._spellings)
        escaped = (json.dumps(one, ensure_ascii=False)[1:-1] for one in [*self._spellings])
        return any(one in json_text for one in escaped)

    def written(self, job: Job, any_secrets: bool) -> Any:
        """The arguments as the model wrote them, fit to record."""
        keys = () if job.tool is None else job.tool.secrets
        # In a call that was not understood, a secret may be under any key, or any tool's name.
        if job.concealed or (job.arguments is None and (keys or (any_secrets and not job.tool))):
            return MASK
        try:
            written = read_back(job.text or "{}")
        except (ValueError, TypeError):
            return self.scrub(jsonable(job.text[:4096]))
        return self.scrub(_hide(written, keys, []) if keys else written)

    def resolved(self, job: Job) -> Any:
        """The arguments as the tool gets them, fit to record."""
        if job.arguments is None:
            return None
        return MASK if job.concealed else self.masked(job)

    def masked(self, job: Job) -> Any:
        """The validated arguments in JSON form, fit to show a person."""
        assert job.tool is not None
        plain = {name: jsonable(value) for name, value in (job.arguments or {}).items()}
        keys = job.tool.secrets
        return self.scrub(_hide(plain, keys, []) if keys else plain)

    def value(self, job: Job, json_text: str) -> Any:
        """The job's value, fit to record."""
        if job.holds_secret:
            return MASK
        try:
            return self.scrub(read_back(json_text))
        except ValueError:  # too deep to read back
            return self.scrub(json_text)


def _escaped(text: str) -> set[str]:
    """The ways in which Python and JSON write the text between quotes."""
    python = repr(text), ascii(text), repr(text.encode())[1:]
    return {one[1:-1] for one in (*python, json.dumps(text), json.dumps(text, ensure_ascii=False))}


def revealed(value: Any) -> Any:
    """The JSON form of validated arguments, but with what each `SecretStr` holds."""
    if hasattr(value, "get_secret_value"):
        value = value.get_secret_value()
    if isinstance(value, BaseModel) and not isinstance(value, RootModel):
        fields = type(value).model_fields
        value = {_alias(fields.get(name)) or name: inner for name, inner in value}
    elif is_dataclass(value) and not isinstance(value, type):
        value = {one.name: getattr(value, one.name) for one in fields_of(value)}
    if isinstance(value, dict):
        return {_key(key): revealed(inner) for key, inner in value.items()}
    if isinstance(value, set | frozenset):  # whose order differs from one process to the next
        return sorted(map(revealed, value), key=repr)
    return list(map(revealed, value)) if isinstance(value, list | tuple) else jsonable(value)


def _alias(field: FieldInfo | None) -> str | None:
    alias = field and field.validation_alias
    return alias if isinstance(alias, str) else None


def _key(key: Any) -> str:
    return key if type(key) is str else str(jsonable(key))


def _hide(value: Any, keys: Collection[str], found: list[Any]) -> Any:
    """A copy without what is under `keys`, which is added to `found`."""
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "[", '"'):
        try:  # validation takes JSON text for an object, so a secret may be inside it
            inner, before = read_back(value), len(found)
        except ValueError:
            return value
        hidden = _hide(inner, keys, found)
        return hidden if len(found) > before else value
    if isinstance(value, list):
        return [_hide(inner, keys, found) for inner in value]
    if not isinstance(value, dict):
        return value
    found += (inner for key, inner in value.items() if key in keys)
    return {key: MASK if key in keys else _hide(inner, keys, found) for key, inner in value.items()}
