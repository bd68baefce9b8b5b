"""What a child says of its model. The child imports this, so it needs nothing of the router."""

from pydantic import BaseModel

from shunter.backends.limits import Demand
from shunter.validation import Json


class Description(BaseModel):
    """What `shunter serve --describe` prints, having read no weights."""

    demand: Demand
    cards: list[Json]
    system_one: list[Json] = []
    """A decision model's entry of `/v1/models`, as that dialect's clients read it."""
    arguments: list[str]
    """To load it with, beside those that it was described with."""
