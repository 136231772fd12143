"""Keeps a batch's sensitive values out of error text and of everything that is recorded."""

import json
import re
from collections.abc import Collection
from typing import Any
from urllib.parse import quote, quote_plus

from ._errors import MASK
from ._job import Job
from ._json import jsonable, leaves, read_back
from ._planner import holds_secret


class Secrets:
    """The values seen so far. They are hidden where they were given, and wherever they recur."""

    def __init__(self) -> None:
        self._spellings: dict[str, None] = {}
        self._lengths: set[int] = set()

    def learn(self, job: Job) -> None:
        found = list(job.borrowed or ())
        if hasattr(job, "given") and job.tool.secrets:
            _hide(job.given, job.tool.secrets, found)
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
        self._spellings |= dict.fromkeys(spellings)
        self._lengths.update(map(len, spellings))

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
        # Longest first, or a secret that holds another would be left half shown.
        for secret in sorted(self._inside(value), key=len, reverse=True):
            # Hiding every "7" in a text would leave nothing to read.
            edge = r"\b" if len(secret) < 4 and secret.isalnum() else ""
            value = re.sub(edge + re.escape(secret) + edge, MASK, value)
        return value

    def _inside(self, text: str) -> set[str]:
        if len(self._spellings) < len(text) * len(self._lengths):
            return {secret for secret in self._spellings if secret in text}
        parts = (text[at : at + n] for n in self._lengths for at in range(len(text) - n + 1))
        return {part for part in parts if part in self._spellings}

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
