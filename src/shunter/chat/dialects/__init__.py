"""Other APIs' requests, restated as chat requests. The server and the router share this step."""

from collections.abc import Mapping

from shunter.chat.dialects.common import Dialect, RestatedChat
from shunter.chat.dialects.messages import MessagesInput
from shunter.chat.dialects.responses import ResponsesInput

DIALECTS: Mapping[str, type[Dialect]] = {
    "/v1/responses": ResponsesInput,
    "/v1/messages": MessagesInput,
}

__all__ = ["DIALECTS", "Dialect", "MessagesInput", "ResponsesInput", "RestatedChat"]
