"""For commands that take a running server's URL in place of a model."""

import inspect
from typing import Any, NamedTuple

from shunter import environment
from shunter.cli import options
from shunter.cli.flags import declare, variable_for
from shunter.client import Client
from shunter.errors import ShunterError
from shunter.settings import Settings


class ModelOrServer(NamedTuple):
    settings: Settings
    served_model: str | None


def model_or_server(**flags: Any) -> ModelOrServer:
    """A group of flags. Beside a server's URL, `--model` is one of its models."""
    if flags["model"] and options.is_server(flags["model"]):
        settings = options.model_or_server(**flags | {"model_option": None})
        return ModelOrServer(settings, flags["model_option"])
    return ModelOrServer(options.model_or_server(**flags), None)


declare(model_or_server, inspect.signature(options.model_or_server).parameters.values())


def default_model() -> str | None:
    """As the image sets it."""
    return environment.variable(variable_for("--model"))


def choose_model(client: Client, wanted: str | None) -> str:
    """One that writes text. Other servers' cards have no `capabilities`, so any of theirs may."""
    # What is not loaded has only a guess at its capabilities, so the server is left to refuse.
    if wanted is not None and client.has(wanted):
        return wanted
    writing = [card for card in client.cards if "text" in card.get("capabilities", ["text"])]
    names = ", ".join(card["id"] for card in writing)
    if wanted not in (None, default_model()):
        raise ShunterError(
            f"{client.url} has no model {wanted}. Its text models: {names or 'none'}"
        )
    if not writing:
        others = ", ".join(card["id"] for card in client.cards)
        raise ShunterError(f"{client.url} has no text model, only {others}")
    bases: list[str] = [card["id"] for card in writing if not card.get("parent")]
    if len(bases) != 1:
        raise ShunterError(f"{client.url} has several text models; give --model one of: {names}")
    return bases[0]
