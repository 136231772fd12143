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

    Tool messages are text in this format, so `Media` is described and never attached. To keep a
    description within 1,024 characters, the adapter shortens its own additions, or moves them to
    another tool or to a parameter; your text is never cut. Past 128 tools, it leaves out its own
    tools with a warning. `strict=True` works as for `OpenAIResponses`.

    A stream whose last call is unfinished JSON counts as cut off whatever its finish reason, since
    vLLM ends that way when tokens run out. LiteLLM's `thinking_blocks` are joined into whole signed
    blocks. `run_agent` asks for usage in a stream; pass `stream_options=None` if a server refuses
    that.
    """

    _format_class = ChatFormat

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

    `Media` may be PNG, JPEG, GIF, WebP, PDF, text, or WAV, MP3, M4A, WebM or Ogg audio. A request
    holds up to 50 MB, and 1,500 images of 30,000 patches of 32 by 32 pixels.

    With `strict=True`, optional parameters become required, with null for "left out". A tool is
    therefore not strict if an optional field also takes null, though a function's own parameter
    with the default `None` is no obstacle. A strict tool has at most 5,000 properties, 10 levels,
    1,000 enum values, 120,000 characters of names and values, and 15,000 characters in an enum of
    over 250 values.

    Given `conversation` or `previous_response_id`, `run_agent` sends only new items and follows the
    id from response to response; `previous_response_id=None` begins such a chain. With a copy of
    its `messages`, pass only the new items yourself. `background=True` needs `stream=True`, because
    the loop does not poll.
    """

    _format_class = ResponsesFormat


class AnthropicMessages(Adapter):
    """The Messages API, from Anthropic or through a cloud's Anthropic client.

    `tools()` goes in a request's `tools`, and `turn.messages` in its `messages`.

    `Media` may be PNG, JPEG, GIF, WebP, PDF or text, and is left out of a failed call. A request
    holds up to 32 MB, and 100 images of 5 MB and 8,000 pixels a side, or 2,000 pixels if there are
    over 20.

    With `strict=True`, a request has at most 20 strict tools, with 24 optional parameters, 16
    unions and no recursion. A parameter that takes references is a union unless it is free text, so
    the cap on unions is usually reached first. A parameter name that the API refuses, such as
    `ids[]`, is shown as `ids__` and mapped back.

    A message whose `stop_reason` is null, as `get_final_message()` gives for a stream that broke
    off, counts as cut off. Calls before a `fallback` block are removed, and if one had already
    streamed in, the turn counts as cut off. `run_agent` sends the container back, and lets the
    model go on after `pause_turn` or `compaction`.
    """

    _format_class = MessagesFormat


class GeminiContent(Adapter):
    """`generateContent`, on the Gemini API or Vertex AI. Gemini has no `strict` for a tool.

    `tools()` goes in a request's `config["tools"]`, and `turn.messages` in its `contents`.

    To have schemas enforced, use the calling mode `VALIDATED`. `Media` may be PNG, JPEG, WebP, PDF
    or plain text. A request holds up to 100 MB, and 900 images of 7 MB.

    Vertex AI refuses call ids where it gave none, so results are then paired with calls by order. A
    value that holds `$ref`, or a number too long for a double, is sent as JSON text.
    """

    _format_class = GenerateContentFormat


class BedrockConverse(Adapter):
    """Amazon Bedrock's Converse API.

    `tools()` goes in a request's `toolConfig["tools"]`, and `turn.messages` in its `messages`.

    `run` takes the response of boto3's `converse_stream` as it is. Strict schemas and parameter
    names follow the rules of `AnthropicMessages`.

    `Media` may be PNG, JPEG, GIF, WebP, PDF, Word, Excel, CSV, HTML, Markdown, plain text or video.
    A request holds up to 26 MB and 20 images and documents: images of 3.75 MB and 8,000 pixels,
    five documents of 4.5 MB, and one video.
    """

    _format_class = ConverseFormat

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
