"""Provider formats for toolweave. None of them needs its provider's SDK."""

from ._providers.adapter import Adapter
from ._providers.agent_loop import Conversation
from ._providers.assembler import ProviderError
from ._providers.formats.anthropic import AnthropicMessages
from ._providers.formats.bedrock import BedrockConverse
from ._providers.formats.chat import OpenAIChat
from ._providers.formats.gemini import GeminiContent
from ._providers.formats.responses import OpenAIResponses
from ._providers.turn import ModelEvent, Turn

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
