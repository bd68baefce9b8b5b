"""Why a query gets no answer. The wording is that of Vela's own runtime, which clients match."""

from shunter.errors import RequestError


class Rejection(RequestError):
    def __init__(self, message: str, *location: str | int, code: str = "value_error") -> None:
        """`location` leads from the top of the query to the value at fault."""
        super().__init__(message, code=code)
        self.location = location


class TooLong(Rejection):
    def __init__(self, message: str, location: str = "questions") -> None:
        super().__init__(message, location, code="too_long")

    @classmethod
    def for_window(cls, window: int) -> "TooLong":
        return cls(f"the questions alone do not fit the {window}-token window")
