"""The provider's side of three wire formats.

This shares no code with the engine's codecs, so that a misreading in one is not repeated by the other.
"""

from reach_sidecar.testing.dialects.anthropic import Anthropic
from reach_sidecar.testing.dialects.chat import Chat
from reach_sidecar.testing.dialects.common import Answer, Dialect, Prompt, Rejected
from reach_sidecar.testing.dialects.responses import Responses

__all__ = ["Answer", "Anthropic", "Chat", "Dialect", "Prompt", "Rejected", "Responses"]
