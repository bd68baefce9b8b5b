"""The dialects of the API. Each has its request, its reply and its stream's events together.

A request becomes a `TypedRequest`, and a `Writer` spells the `Generation`.
"""

from collections.abc import Mapping

from shunter.http.errors import Envelope
from shunter.http.uploads import MAX_BODY_BYTES
from shunter.protocols import systemone
from shunter.protocols.agents import AgentRequest
from shunter.protocols.anthropic import MessagesRequest, error_envelope
from shunter.protocols.dialect import Dialect
from shunter.protocols.monarch import MonarchDialect
from shunter.protocols.responses import ResponsesRequest
from shunter.tasks import ModelCard
from shunter.vision.reader import MAX_TOTAL_BYTES

MAX_CHAT_BYTES = MAX_BODY_BYTES + MAX_TOTAL_BYTES * 11 // 8
"""With all the images that a chat may hold. Base64 adds a third, and its line breaks a little."""

RERANK_PATHS = ("/v1/rerank", "/v2/rerank", "/rerank")

PROMPT_FIELDS = (
    *("system", "instructions", "tools", "messages", "input", "query"),
    *("input_extra", "input_prefix", "prompt"),
)
"""Those of any dialect, in the order in which their text reaches a prompt."""

AGENT_REQUESTS: Mapping[str, type[AgentRequest]] = {
    "/v1/responses": ResponsesRequest,
    "/v1/messages": MessagesRequest,
}
ENVELOPES: Mapping[str, Envelope] = {
    "/v1/messages": error_envelope,
    "/v1/messages/count_tokens": error_envelope,
    "/v1/systemone": systemone.error_envelope,
}
_DIALECTS = {"openai": Dialect, "monarch": MonarchDialect, "systemone": systemone.SystemOneDialect}


def dialect_of(card: ModelCard) -> Dialect:
    return _DIALECTS[card.dialect](card)
