"""What is being served."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from shunter.server.errors import ApiError
from shunter.server.routing import Call, Reply, Router
from shunter.server.service import Service

router = Router[Service]()

Capability = Literal["text", "images", "decisions", "experts"]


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


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelEntry]
    models: NotRequired[list[dict[str, Any]]]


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


@router.get("/", reply=dict[str, object])
async def home(service: Service, call: Call) -> Reply:
    """Names the server and its model. A browser gets the web page instead."""
    return {
        "name": "Shunter",
        "version": service.version,
        "model": service.name,
        "openapi": "/openapi.json",
        **service.profile.home,
    }


@router.get("/v1/models", reply=ModelList)
async def list_models(service: Service, call: Call) -> ModelList:
    """The one model that this server has."""
    reply = ModelList(object="list", data=[_entry(service)])
    if service.profile.listing:
        reply["models"] = [{"name": service.name, **service.profile.listing}]
    return reply


@router.get("/v1/models/{id:path}", reply=ModelDetails)
async def describe_model(service: Service, call: Call) -> ModelDetails:
    """The model's dimensions and what the engine does with it."""
    check_model(service, call.connection.path_params["id"])
    return {
        **_entry(service),
        "parameters": service.runtime.model.parameter_count,
        "dtype": service.precisions.dtype,
        "config": dict(service.profile.details),
        "engine": EngineSettings(
            max_batch_size=service.runtime.settings.max_batch_size,
            max_seq_len=service.engine.context,
            kv_cache=not service.runtime.model.plan.bidirectional,
            speculative=service.engine.speculates,
            lora=False,
        ),
    }


def check_model(service: Service, name: str | None) -> None:
    if name is not None and name != service.name:
        message = f"There is no such model. This server has {service.name}."
        raise ApiError(404, message, kind="not_found_error", param="model", code="model_not_found")


def _entry(service: Service) -> ModelEntry:
    return ModelEntry(
        id=service.name,
        object="model",
        created=service.created,
        owned_by=service.profile.owned_by,
        parameter_count=service.runtime.model.parameter_count,
        quantization=service.precisions.quantization,
        architecture=service.profile.architecture,
        max_model_len=service.engine.context,
        context_length=service.engine.context,
        capabilities=_capabilities(service),
    )


def _capabilities(service: Service) -> list[Capability]:
    model = service.runtime.model
    parts: dict[Capability, object] = {
        "text": model.plan.head,
        "images": model.vision,
        "decisions": service.decider,
        "experts": model.plan.expert_layers,
    }
    return [name for name, part in parts.items() if part]
