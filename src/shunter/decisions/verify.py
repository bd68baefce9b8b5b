"""A decision model's counterpart of checking a cached generation against an uncached one."""

import asyncio

from shunter.decisions.decider import Decider
from shunter.errors import EngineError
from shunter.runtime import Runtime

_STATE = "Ada Lovelace wrote from London on Friday: the parcel is late, and she wants a refund."
_QUESTIONS = {
    "refund": {"type": "noul", "instructions": "Is a refund requested?"},
    "topic": {"type": "choice", "criteria": {"delivery": None, "billing": None}},
    "urgency": {"type": "score", "criteria": ["low", "medium", "high"]},
    "mentions": {"type": "set", "criteria": {"a place": None, "a price": None}},
    "pii": {"type": "span", "criteria": {"PERSON": "a person's name"}},
}


def check(runtime: Runtime) -> str:
    """Raises unless a first answer and a batch of repeats agree to the bit. Says what it did."""
    decider = Decider(runtime, ["model"])
    query = {"model": "model", "state": _STATE, "questions": _QUESTIONS}

    async def agrees() -> bool:
        alone = await decider.decide(query)
        return await asyncio.gather(decider.decide(query), decider.decide(query)) == [alone] * 2

    if not asyncio.run(agrees()):
        raise EngineError("A question was answered differently alone and in a batch.")
    return f"{len(_QUESTIONS)} questions were answered identically alone and in a batch"
