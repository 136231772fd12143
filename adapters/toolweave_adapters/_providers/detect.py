"""Which format a saved response is in."""

from typing import Any

from .adapter import Adapter
from .adapters import (
    AnthropicMessages,
    BedrockConverse,
    GeminiContent,
    OpenAIChat,
    OpenAIResponses,
)

FORMATS: dict[str, type[Adapter]] = {
    "openai-chat": OpenAIChat,
    "openai-responses": OpenAIResponses,
    "anthropic": AnthropicMessages,
    "gemini": GeminiContent,
    "bedrock-converse": BedrockConverse,
}


def detect(saved: Any) -> type[Adapter] | None:
    """The adapter for a response, a message or a list of events parsed from JSON, if any."""
    if isinstance(saved, list):
        for adapter in FORMATS.values():
            if any(
                isinstance(item, dict) and adapter._format_class.is_event(item)
                for item in saved[:3]
            ):
                return adapter
        kinds = [item.get("type") for item in saved if isinstance(item, dict)]
        if "tool_use" in kinds:
            return AnthropicMessages
        responses = any(kind in ("function_call", "message", "reasoning") for kind in kinds)
        return OpenAIResponses if responses else None
    if not isinstance(saved, dict):
        return None
    if saved.keys() & {"choices", "tool_calls", "message"}:
        return OpenAIChat
    if saved.keys() & {"candidates", "parts", "finishReason", "promptFeedback"}:
        return GeminiContent
    if "output" in saved:
        return OpenAIResponses if isinstance(saved["output"], list) else BedrockConverse
    if isinstance(content := saved.get("content"), list):
        typed = all(isinstance(block, dict) and "type" in block for block in content)
        return AnthropicMessages if typed else BedrockConverse
    return OpenAIChat if saved.get("role") == "assistant" else None
