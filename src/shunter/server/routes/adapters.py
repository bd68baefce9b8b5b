"""Loading and unloading LoRA adapters, as vllm-i64's SDK asks for it."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, TypeVar

from fastapi import APIRouter
from pydantic import Field
from typing_extensions import TypedDict

from shunter.errors import LoadError
from shunter.http.bodies import WORKERS, parse_json
from shunter.http.calls import KEYED, Call, CurrentCall, body
from shunter.http.errors import ApiError
from shunter.server.service import AnyModel
from shunter.validation import Input, validate

router = APIRouter(dependencies=[KEYED])

_CHANGES = ThreadPoolExecutor(1, "shunter-adapters")
"""Reading an adapter can take seconds, for which no other kind of request should wait."""
_MAX_BODY_BYTES = 64 << 10


class UnloadRequest(Input):
    adapter_id: int = Field(ge=0, lt=2**53)


class LoadRequest(UnloadRequest):
    path: str = Field(min_length=1, max_length=4096)
    """One that `--lora-modules` names, or one within `--lora-dir`."""
    name: str | None = None
    """What requests give as `model`. By default `adapter-` and the id."""
    scaling: float = Field(default=1.0, ge=-1000, le=1000)
    """It multiplies the adapter's own scale."""

    @property
    def served_name(self) -> str:
        return f"adapter-{self.adapter_id}" if self.name is None else self.name


class Listed(TypedDict):
    id: int
    name: str


class AdapterList(TypedDict):
    adapters: list[Listed]


class Unloaded(TypedDict):
    status: Literal["ok"]
    adapter_id: int


class Loaded(Unloaded):
    name: str


R = TypeVar("R", bound=Input)


@router.get("/v1/lora/list")
async def list_adapters(service: AnyModel) -> AdapterList:
    """Those of `--lora-modules` have the ids from 1 on."""
    entries = service.adapters.entries
    return AdapterList(adapters=[Listed(id=each.id, name=name) for name, each in entries.items()])


@router.post("/v1/lora/load", dependencies=body(LoadRequest, limit=_MAX_BODY_BYTES))
async def load_adapter(service: AnyModel, call: CurrentCall) -> Loaded:
    """Loads an adapter, in place of any that has the same id."""
    request = await _read(LoadRequest, call)
    id_, name = request.adapter_id, request.served_name
    try:
        loading = _CHANGES.submit(service.adapters.load, id_, name, request.path, request.scaling)
        await asyncio.wrap_future(loading)
    except LoadError as error:
        message = f"The adapter was not loaded: {error}"
        raise ApiError(400, message, code="invalid_adapter") from None
    return Loaded(status="ok", adapter_id=id_, name=name)


@router.post("/v1/lora/unload", dependencies=body(UnloadRequest, limit=_MAX_BODY_BYTES))
async def unload_adapter(service: AnyModel, call: CurrentCall) -> Unloaded:
    """Requests that have begun with the adapter finish with it."""
    id_ = (await _read(UnloadRequest, call)).adapter_id
    if not await asyncio.wrap_future(_CHANGES.submit(service.adapters.unload, id_)):
        message, code = f"No adapter has the id {id_}.", "adapter_not_found"
        raise ApiError(404, message, kind="not_found_error", param="adapter_id", code=code)
    return Unloaded(status="ok", adapter_id=id_)


async def _read(kind: type[R], call: Call) -> R:
    return await WORKERS.run(call.body, lambda: validate(kind, parse_json(call.body)))
