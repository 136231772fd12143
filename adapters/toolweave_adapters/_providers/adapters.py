"""The five adapters. `Adapter` has their options and methods."""

from typing import cast

from .adapter import Adapter
from .formats.anthropic import MessagesFormat
from .formats.bedrock import ConverseFormat
from .formats.chat import ChatFormat
from .formats.gemini import GenerateContentFormat
from .formats.responses import ResponsesFormat


class OpenAIChat(Adapter):
    """Chat Completions, from OpenAI or a compatible server: vLLM, Ollama, Mistral, Groq.

    `tools()` goes in a request's `tools`, and `turn.messages` in its `messages`.
    """

    format_class = ChatFormat

    @property
    def require_finish_reason(self) -> bool:
        """Whether a stream that ends without a finish reason counts as cut off.

        Set it to False for a server that never sends one. A cut between two calls then goes unseen.
        """
        return cast(ChatFormat, self._settings.format).require_finish_reason

    @require_finish_reason.setter
    def require_finish_reason(self, value: bool) -> None:
        cast(ChatFormat, self._settings.format).require_finish_reason = value


class OpenAIResponses(Adapter):
    """OpenAI's Responses API.

    `tools()` goes in a request's `tools`, and `turn.messages` in its `input`.
    """

    format_class = ResponsesFormat


class AnthropicMessages(Adapter):
    """The Messages API, from Anthropic or through a cloud's Anthropic client.

    `tools()` goes in a request's `tools`, and `turn.messages` in its `messages`.
    """

    format_class = MessagesFormat


class GeminiContent(Adapter):
    """`generateContent`, on the Gemini API or Vertex AI. Gemini has no `strict` for a tool.

    `tools()` goes in a request's `config["tools"]`, and `turn.messages` in its `contents`.
    """

    format_class = GenerateContentFormat


class BedrockConverse(Adapter):
    """Amazon Bedrock's Converse API.

    `tools()` goes in a request's `toolConfig["tools"]`, and `turn.messages` in its `messages`.
    """

    format_class = ConverseFormat

    @property
    def error_status(self) -> bool:
        """Whether a failed result is marked with `status`.

        Amazon documents that field only for Nova and Claude. Set it to False for a model that
        refuses the field.
        """
        return cast(ConverseFormat, self._settings.format).error_status

    @error_status.setter
    def error_status(self, value: bool) -> None:
        cast(ConverseFormat, self._settings.format).error_status = value
