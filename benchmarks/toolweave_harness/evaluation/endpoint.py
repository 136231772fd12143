"""Asking an OpenAI-compatible Chat Completions endpoint."""

import json
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import httpx
from pydantic import BaseModel, Field, ValidationError

from toolweave import Call, Context, Limit, Orchestrator, ToolError, tool
from toolweave.lowlevel import MASK, as_tool_error, mask, shorten
from toolweave_harness.files import InputError

Ask = Callable[[dict[str, Any]], Awaitable["Reply"]]


class Unanswered(Exception):
    """The endpoint gave no usable reply. If `hopeless`, it will give none to any other request."""

    def __init__(self, message: str, hopeless: bool) -> None:
        super().__init__(message)
        self.hopeless = hopeless


class _Function(BaseModel):
    name: str
    arguments: dict[str, Any] | str | None = None


class _ToolCall(BaseModel):
    function: _Function


class _Message(BaseModel):
    tool_calls: list[_ToolCall] | None = None


class _Choice(BaseModel):
    message: _Message
    finish_reason: str | None = None


class _Completion(BaseModel):
    choices: list[_Choice] = Field(min_length=1)


@dataclass(frozen=True, slots=True)
class Reply:
    """The assistant's message as it was sent, and the name and arguments of each call in it."""

    message: dict[str, Any]
    calls: list[dict[str, Any]]


@dataclass(frozen=True, slots=True, kw_only=True)
class Endpoint:
    """Where and how to ask.

    Attributes:
        key_variable: The environment variable that holds the API key.
        body: More fields for every request, such as `temperature`.
        rate: Requests a minute.
    """

    url: str
    model: str
    key_variable: str | None = None
    body: dict[str, Any] = field(default_factory=dict)
    concurrency: int = 8
    rate: int | None = None
    retries: int = 4
    timeout: float = 300.0

    def request(self, messages: list[Any], tools: list[Any]) -> dict[str, Any]:
        # OpenAI refuses an empty list of tools.
        offered = {"tools": tools} if tools else {}
        return {**self.body, "model": self.model, "messages": messages, **offered}

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Ask]:
        """Yields a function that sends a request, with retries, or raises `Unanswered`."""
        url = self._completions()
        key = self._key(url)
        client = httpx.AsyncClient(
            headers={"Content-Type": "application/json"}
            | ({"Authorization": f"Bearer {key}"} if key else {}),
            timeout=None,
            limits=httpx.Limits(max_connections=None),
        )

        # A request is a call like any other, so the orchestrator times, paces and retries it.
        @tool(
            reads=[],
            retries=self.retries,
            timeout=self.timeout,
            limit=Limit(rate=self.rate, per=60.0) if self.rate else None,
        )
        async def completion(context: Context) -> Reply:
            try:
                response = await client.post(url, content=json.dumps(context.deps))
            except httpx.TransportError as error:
                unreachable = isinstance(error, httpx.ConnectError)
                message = f"{type(error).__name__} from {url.netloc.decode()}: {error}"
                code = "hopeless" if unreachable else "tool_error"
                raise ToolError(message, code=code, retryable=True) from None
            return _reply(response, key)

        orchestrator = Orchestrator([completion], concurrency=self.concurrency)

        async def ask(request: dict[str, Any]) -> Reply:
            [result] = await orchestrator.run([Call("", "completion")], deps=request)
            if result.error:
                raise Unanswered(result.error.message, result.error.code == "hopeless")
            reply: Reply = result.value
            return reply

        async with client:
            yield ask

    def _completions(self) -> httpx.URL:
        try:
            url = httpx.URL(self.url)
        except httpx.InvalidURL:
            url = httpx.URL()
        if url.scheme not in ("http", "https") or not url.host:
            raise InputError("--endpoint takes a base URL, such as http://localhost:8000/v1")
        path = url.path.rstrip("/").removesuffix("/chat/completions")
        return url.copy_with(path=f"{path}/chat/completions")

    def _key(self, url: httpx.URL) -> str | None:
        variable = self.key_variable
        if variable is None:
            # OpenAI's key goes to nobody else unless the user says so.
            if (url.scheme, url.host) != ("https", "api.openai.com"):
                return None
            variable = "OPENAI_API_KEY"
        key = os.environ.get(variable, "").strip()
        if not key or not (key.isascii() and key.isprintable()):
            raise InputError(f"the environment variable {mask(variable)} does not hold an API key")
        return key


def _reply(response: httpx.Response, key: str | None) -> Reply:
    def quoted() -> str:
        return shorten(response.text.replace(key, MASK) if key else response.text, 300)

    try:
        response.raise_for_status()
    except httpx.HTTPStatusError as error:
        status, failure = response.status_code, as_tool_error(error)
        hint = " Name the key's variable with --api-key-env." if status == 401 and not key else ""
        raise ToolError(
            f"HTTP {status}: {quoted()}{hint}",
            code="hopeless" if status in (401, 402, 404, 405) or status < 400 else "tool_error",
            retryable=failure.retryable,
            retry_after=failure.retry_after,
        ) from None
    try:
        choice = _Completion.model_validate_json(response.content).choices[0]
    except ValidationError:
        raise ToolError(f"The reply is not a chat completion: {quoted()}") from None
    if choice.finish_reason in ("length", "content_filter"):
        # Scored, a reply cut off before its first call would pass for a choice to call nothing.
        raise ToolError(f"The reply was cut off (finish_reason {choice.finish_reason}).")
    calls = [call.function.model_dump() for call in choice.message.tool_calls or ()]
    return Reply(response.json()["choices"][0]["message"], calls)
