"""OpenAI's error envelope, and the status that each kind of failure gets."""

import logging
from collections.abc import Callable, Mapping

from typing_extensions import TypedDict

from shunter.errors import OverloadedError, RequestError, ShunterError

log = logging.getLogger(__name__)


class ErrorDetail(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(TypedDict):
    error: ErrorDetail


class ApiError(ShunterError):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        kind: str = "invalid_request_error",
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers
        self.body = ErrorReply(
            error=ErrorDetail(message=message, type=kind, param=param, code=code)
        )


Envelope = Callable[[ApiError], tuple[int, object]]
"""The status and the body that another dialect gives an error."""


def explain(error: Exception) -> ApiError:
    """What the caller is told. An error that was not raised on purpose is only logged."""
    match error:
        case ApiError():
            return error
        case RequestError(code="model_not_found"):
            kind = "not_found_error"
            return ApiError(404, str(error), kind=kind, param=error.param, code=error.code)
        case RequestError():
            return ApiError(400, str(error), param=error.param, code=error.code)
        case OverloadedError():
            retry = {"Retry-After": "5"}
            return ApiError(
                503, str(error), kind="overloaded_error", code="overloaded", headers=retry
            )
        case ShunterError():
            return ApiError(500, str(error), kind="server_error")
    log.error("A request failed", exc_info=error)
    return ApiError(500, "The server failed. Its log says why.", kind="server_error")
