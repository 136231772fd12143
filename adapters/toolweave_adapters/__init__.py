"""Provider formats for toolweave. None of them needs its provider's SDK."""

from ._adapter import Adapter
from ._agent import Conversation
from ._anthropic import AnthropicMessages
from ._assembler import ProviderError
from ._bedrock import BedrockConverse
from ._chat import OpenAIChat
from ._gemini import GeminiContent
from ._responses import OpenAIResponses
from ._turn import ModelEvent, Turn

__all__ = [
    "Adapter",
    "AnthropicMessages",
    "BedrockConverse",
    "Conversation",
    "GeminiContent",
    "ModelEvent",
    "OpenAIChat",
    "OpenAIResponses",
    "ProviderError",
    "Turn",
]
