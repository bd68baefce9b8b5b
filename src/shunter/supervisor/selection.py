"""Finds the model that a request is for."""

from collections.abc import Sequence

from shunter.adapters import UNNAMED
from shunter.errors import RequestError
from shunter.supervisor.model import ServedModel


def select(models: Sequence[ServedModel], name: object, capability: str | None) -> ServedModel:
    """A request may leave its model out if only one has the capability that its route needs.

    It is refused here if the model would refuse it, since a load can unload others.
    """
    if len(models) == 1:
        return models[0]
    # One that could not even be described is no rival to one that works.
    able = [
        each for each in models if not each.lacks(capability) and (each.cards or not each.failure)
    ]
    if model := next((each for each in models if each.answers_to(name)), None):
        if not model.lacks(capability):
            return model
        raise RequestError(f"{model.name} cannot serve this route. {_choice(able)}", param="model")
    if name not in UNNAMED:
        message = f"There is no such model. {_choice(able or models)}"
        raise RequestError(message, param="model", code="model_not_found")
    if len(able) == 1:
        return able[0]
    raise RequestError(f"Name a model. {_choice(able)}", param="model", code="model_required")


def _choice(models: Sequence[ServedModel]) -> str:
    names = [card["id"] for model in models for card in model.listing()]
    return f"The choice is {', '.join(names)}." if names else "None of this server's can."
