"""Keeps a batch's sensitive values out of error text and of everything that is recorded."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any
from urllib.parse import quote, quote_plus

from pydantic import BaseModel

from .._base.errors import MASK
from .._base.json import jsonable, leaves, read_back
from .job import Job
from .planner import holds_secret

_INSIDE_WORD = re.compile(r"\B")


class Guarded(dict[str, Any]):
    """A request's arguments. Code reads them all, but printing leaves out the `hidden` ones."""

    hidden: Collection[str] = ()

    def __repr__(self) -> str:
        return repr({name: MASK if name in self.hidden else self[name] for name in self})


def guarded(arguments: Mapping[str, Any], hidden: Collection[str]) -> Mapping[str, Any]:
    if hidden:
        arguments = Guarded(arguments)
        arguments.hidden = hidden
    return arguments


class Secrets:
    """The values seen so far. They are hidden where they were given, and wherever they recur."""

    def __init__(self) -> None:
        self._spellings: dict[str, None] = {}
        self._by_length: dict[int, set[str]] = {}
        self._prompt: Any = None

    def learn(self, job: Job) -> None:
        found = list(job.borrowed or ())
        if hasattr(job, "given") and job.tool.secrets:
            _hide(job.given, job.tool.secrets, found)
            # Validation may have trimmed or converted it, or supplied it as a default.
            for name, value in (job.arguments or {}).items():
                if name in job.given or name in job.tool.secrets:
                    _hide({name: _revealed(value)}, job.tool.secrets, found)
        for value in leaves(found):
            if value is not None and not isinstance(value, bool) and (text := str(value)):
                text = text.encode(errors="replace").decode()
                forms = (
                    text,
                    repr(text)[1:-1],
                    json.dumps(text)[1:-1],
                    quote(text),
                    quote_plus(text),
                )
                self.add(forms)

    def add(self, spellings: Collection[str]) -> None:
        for spelling in spellings:
            if spelling not in self._spellings:
                self._spellings[spelling] = self._prompt = None
                self._by_length.setdefault(len(spelling), set()).add(spelling)

    def prompt(self, prompt: Any) -> Any:
        """The batch's prompt, scrubbed once for all the records that repeat it."""
        if self._prompt is None:
            self._prompt = self.scrub(prompt)
        return self._prompt

    def scrub(self, value: Any) -> Any:
        """A JSON value without the secrets."""
        if not self._spellings or value is None or isinstance(value, bool):
            return value
        if isinstance(value, dict):
            return {self.scrub(key): self.scrub(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [self.scrub(inner) for inner in value]
        if not isinstance(value, str):
            return MASK if str(value) in self._spellings else value
        parts: list[str] = []
        end = 0
        # Secrets that overlap share one mask, or one of them would be left half shown.
        for start, stop in sorted(self._spans(value)):
            if start >= end:
                parts += value[end:start], MASK
            end = max(end, stop)
        return "".join(parts) + value[end:]

    def _spans(self, text: str) -> Iterator[tuple[int, int]]:
        for length, secrets in self._by_length.items():
            if length <= len(text):
                for start in _starts(text, length, secrets):
                    stop = start + length
                    # Hiding every "7" in a text would leave nothing to read.
                    if not (
                        length < 4
                        and text[start:stop].isalnum()
                        and (_INSIDE_WORD.match(text, start) or _INSIDE_WORD.match(text, stop))
                    ):
                        yield start, stop

    def hidden(self, job: Job) -> list[str]:
        """The parameters whose values hold a secret."""
        if not self._spellings and not job.tool.secrets:
            return []
        keys, hidden = job.tool.secrets, []
        for name, value in (job.arguments or {}).items():
            plain = jsonable(value)
            if name in keys or self.scrub(_hide(plain, keys, []) if keys else plain) != plain:
                hidden.append(name)
        return hidden

    def written(self, job: Job, any_secrets: bool) -> Any:
        """The arguments as the model wrote them, fit to record."""
        keys = job.tool.secrets if hasattr(job, "tool") else ()
        # In a call that was not understood, a secret may be under any key, or any tool's name.
        if job.arguments is None and (keys or (any_secrets and not hasattr(job, "tool"))):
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
        resolved = jsonable(job.arguments)
        return self.scrub(_hide(resolved, job.tool.secrets, []) if job.tool.secrets else resolved)

    def value(self, job: Job) -> Any:
        """The job's value, fit to record."""
        assert job.result is not None
        if holds_secret(job):
            return MASK
        try:
            return self.scrub(read_back(job.result.json))
        except ValueError:  # too deep to read back
            return self.scrub(job.result.json)


def _revealed(value: Any) -> Any:
    """The JSON form, but with what each `SecretStr` holds."""
    if hasattr(value, "get_secret_value"):
        value = value.get_secret_value()
    if isinstance(value, BaseModel):
        value = dict(value)
    if isinstance(value, dict):
        return {key: _revealed(inner) for key, inner in value.items()}
    return [_revealed(inner) for inner in value] if isinstance(value, list) else jsonable(value)


def _starts(text: str, length: int, secrets: set[str]) -> Iterator[int]:
    """Where these secrets of one length are. It searches for each, or looks up each position."""
    positions = range(len(text) - length + 1)
    # Costs are in characters searched. A step in Python is worth about a hundred.
    if len(secrets) * (100 + len(text)) > len(positions) * (100 + length):
        yield from (at for at in positions if text[at : at + length] in secrets)
        return
    for secret in secrets:
        at = text.find(secret)
        while at >= 0:
            yield at
            at = text.find(secret, at + length)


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
