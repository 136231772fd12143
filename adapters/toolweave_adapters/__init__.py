"""Provider formats for toolweave. None of them needs its provider's SDK."""

from ._providers.adapter import Adapter
from ._providers.adapters import (
    AnthropicMessages,
    BedrockConverse,
    GeminiContent,
    OpenAIChat,
    OpenAIResponses,
)
from ._providers.assembler import ProviderError
from ._providers.conversation import Conversation
from ._providers.turn import ModelEvent, Turn, Usage
from ._providers.turn_batch import TurnBatch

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
    "TurnBatch",
    "Usage",
]
