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
        raise _not_found(able or models)
    if len(able) == 1:
        return able[0]
    raise RequestError(f"Name a model. {_choice(able)}", param="model", code="model_required")


def find(models: Sequence[ServedModel], name: str) -> ServedModel:
    """By its name, even if it is the only one."""
    if model := next((each for each in models if each.answers_to(name)), None):
        return model
    raise _not_found(models)


def _not_found(models: Sequence[ServedModel]) -> RequestError:
    message = f"There is no such model. {_choice(models)}"
    return RequestError(message, param="model", code="model_not_found")


def _choice(models: Sequence[ServedModel]) -> str:
    names = [card["id"] for model in models for card in model.listing()]
    return f"The choice is {', '.join(names)}." if names else "None of this server's can."
