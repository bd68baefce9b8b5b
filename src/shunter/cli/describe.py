"""What a server of several models is told about each, before any is loaded."""

from dataclasses import replace

from shunter import environment
from shunter.errors import LoadError
from shunter.http.settings import ServerSettings
from shunter.preparation import Prepared, prepare
from shunter.protocols import dialect_of
from shunter.server.service import names_of
from shunter.settings import Settings, no_effect
from shunter.supervisor.description import Description
from shunter.tasks import TextGeneration
from shunter.validation import Json


def describe(
    settings: Settings, server: ServerSettings, name: str | None, shared_window: int | None
) -> Description:
    prepared, arguments = prepare(settings), []
    if shared_window and (narrowed := _within(shared_window, settings, prepared)):
        prepared, arguments = narrowed, [f"--max-model-len={shared_window}"]
    model = prepared.model
    dialect = dialect_of(model.card)
    variable = dialect.key_variable
    if environment.raw(variable) is not None and not server.api_key:
        raise LoadError(f"{variable} would not guard the server in front: give it as --api-key")
    own, *aliases = names_of(model.card, settings, name)
    entries: list[Json] = [{"id": own, "aliases": aliases} if aliases else {"id": own}]
    entries += ({"id": adapter, "parent": own} for adapter in settings.lora_modules)
    cards = [entry | {"capabilities": model.capabilities} for entry in entries]
    system_one = dialect.listing(own).get("models", [])
    return Description(
        demand=prepared.demand(), cards=cards, system_one=system_one, arguments=arguments
    )


def _within(window: int, settings: Settings, prepared: Prepared) -> Prepared | None:
    """A window given for all models is meant for those that write, as far as they reach."""
    if not isinstance(prepared.model.task, TextGeneration):
        return None
    try:
        return prepare(replace(settings, max_model_len=window))
    except LoadError:
        no_effect("--max-model-len", f"this model has {prepared.model.context_length} positions")
        return None
