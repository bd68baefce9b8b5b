"""What is being served."""

from typing import Any, Literal, NotRequired

from fastapi import APIRouter
from typing_extensions import TypedDict

from shunter.http.calls import KEYED
from shunter.server.service import (
    AnyModel,
    Service,
)
from shunter.tasks import Capability
from shunter.validation import Json

router = APIRouter(dependencies=[KEYED])


class Home(TypedDict):
    name: str
    version: str
    model: str | Json
    """Its name. MonarchSLM has its sizes here, and the optional fields."""
    openapi: str
    description: NotRequired[str]
    architecture: NotRequired[str]
    endpoints: NotRequired[list[str]]
    features: NotRequired[list[str]]
    compatible_with: NotRequired[list[str]]


class ModelEntry(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    parameter_count: int
    quantization: str
    architecture: str
    max_model_len: int
    context_length: int
    capabilities: list[Capability]
    last_message_only: NotRequired[bool]
    """Present if a chat's prompt is its last user message alone."""
    window_slides: NotRequired[bool]
    """Present if the model reads the newest tokens of a text that is too long for its window."""
    parent: NotRequired[str]
    """Of an adapter: the model that it adapts."""
    aliases: NotRequired[list[str]]


class SystemOneEntry(TypedDict):
    name: str
    release_date: str
    description: str


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelEntry]
    models: NotRequired[list[SystemOneEntry]]
    """Of a decision model."""


class EngineSettings(TypedDict):
    max_batch_size: int
    max_seq_len: int
    kv_cache: bool
    speculative: bool
    lora: bool


class ModelDetails(ModelEntry):
    parameters: int
    dtype: str
    config: dict[str, Any]
    engine: EngineSettings


@router.get("/", response_model=Home)
async def home(service: AnyModel) -> Json:
    """Names the server and its model. A browser gets the web page instead."""
    return {
        "name": "Shunter",
        "version": service.version,
        "model": service.name,
        "openapi": "/openapi.json",
        **service.dialect.home(),
    }


@router.get("/v1/models", response_model=ModelList)
async def list_models(service: AnyModel) -> Json:
    """The model that this server has, and then its adapters."""
    entries = [_entry(service, name) for name in (service.name, *service.adapters.entries)]
    return {"object": "list", "data": entries, **service.dialect.listing(service.name)}


@router.get("/v1/models/{id:path}")
async def describe_model(service: AnyModel, id: str) -> ModelDetails:
    """The model's dimensions and what the engine does with it."""
    check_model(service, id)
    return {
        **_entry(service, id),
        "parameters": service.runtime.model.parameter_count,
        "dtype": service.runtime.settings.dtype,
        "config": dict(service.card.details),
        "engine": EngineSettings(
            max_batch_size=service.engine.limits.sequences,
            max_seq_len=service.engine.context,
            kv_cache=not service.runtime.model.plan.bidirectional,
            speculative=service.engine.speculates,
            lora=service.adapters.enabled,
        ),
    }


def check_model(service: Service, name: str | None) -> None:
    if name not in (None, service.name, *service.aliases, *service.adapters.entries):
        raise service.adapters.unknown_model()


def _entry(service: Service, name: str) -> ModelEntry:
    entry = ModelEntry(
        id=name,
        object="model",
        created=service.created,
        owned_by=service.card.owned_by,
        parameter_count=service.runtime.model.parameter_count,
        quantization=_quantization(service),
        architecture=service.card.architecture,
        max_model_len=service.engine.context,
        context_length=service.engine.context,
        capabilities=service.runtime.model.capabilities,
    )
    if service.prompter.task.last_message_only:
        entry["last_message_only"] = True
    if service.prompter.slides:
        entry["window_slides"] = True
    if name not in (service.name, *service.aliases):
        entry["parent"] = service.name
    elif service.aliases:
        entry["aliases"] = service.aliases
    return entry


def _quantization(service: Service) -> str:
    """As `--quantization` names it or, for weights that were stored quantised, as GGUF does."""
    stored, asked = service.runtime.model.plan.quantised, service.runtime.settings.quantization
    return stored.name.lower() if stored and (stored.integer or asked == "none") else asked
