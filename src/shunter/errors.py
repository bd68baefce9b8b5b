"""The errors that Shunter raises on purpose. Each message is one line, fit to show a user."""

from collections.abc import Iterator
from contextlib import contextmanager


class ShunterError(Exception):
    """Something that the user can put right. The command line prints it without a traceback."""


class LoadError(ShunterError):
    """A model cannot be found, read or served as asked."""


class NoRoomError(LoadError):
    """A model needs more memory than is free. Nothing is wrong with its files."""


class RequestError(ShunterError):
    """One request is at fault. Nothing has run, and no other request is affected."""

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class OverloadedError(ShunterError):
    """The same request may succeed later."""

    def __init__(self, message: str = "The queue is full. Try again shortly.") -> None:
        super().__init__(message)


class EngineError(ShunterError):
    """The engine could not finish a request, or has stopped."""


def unsupported(name: str, reason: str = "") -> RequestError:
    """For a field that would change the answer, and so must not be ignored."""
    message = f"{name} is not supported" + (reason and f": {reason}")
    return RequestError(message, param=name, code="unsupported_parameter")


@contextmanager
def blaming(item: str) -> Iterator[None]:
    """Names the item of a list, such as "Request 3", in any `RequestError` that it causes."""
    try:
        yield
    except RequestError as error:
        raise RequestError(f"{item}: {error}", param=error.param, code=error.code) from None
