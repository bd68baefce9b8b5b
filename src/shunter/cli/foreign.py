"""Flags of the servers that Shunter replaces, which have no setting here. None passes silently."""

import inspect
from collections.abc import Collection
from dataclasses import dataclass

import typer

from shunter.cli.flags import declare, identifier, parameter
from shunter.errors import ShunterError
from shunter.settings import KvPrecision, no_effect


@dataclass(frozen=True, slots=True)
class _Foreign:
    reason: str
    takes_value: bool = False
    refused: bool = False
    """Carrying on without it would not do what was asked."""
    harmless_values: Collection[str] = ()


_LOSSY = _Foreign("it changes the model's answers", takes_value=True, refused=True)
_PARALLEL = _Foreign(
    "one process uses one device; `shunter route` joins several", True, True, ["1"]
)
_NO_SANDBOX = "Shunter runs no code for its callers"

_FLAGS = {
    # vllm-i64
    "--compile": _Foreign("the back end chooses its own kernels"),
    "--no-cuda-graphs": _Foreign("the back end chooses its own kernels"),
    "--enable-swap": _Foreign("pre-empted requests resume from the prefix cache"),
    "--speculative-model": _Foreign("name the draft with --draft-model", takes_value=True),
    "--tp": _PARALLEL,
    "--pp": _PARALLEL,
    "--disaggregated": _Foreign(_PARALLEL.reason, refused=True),
    "--rag-index": _Foreign("Shunter has no retrieval", takes_value=True, refused=True),
    "--sandbox": _Foreign(_NO_SANDBOX, refused=True),
    "--no-model": _Foreign(_NO_SANDBOX, refused=True),
    # vLLM and llama-server
    "--enable-lora": _Foreign("--lora-modules is enough"),
    "--max-loras": _Foreign("any number of adapters share a batch", takes_value=True),
    "--max-cpu-loras": _Foreign("every adapter stays in memory", takes_value=True),
    "--max-lora-rank": _Foreign("an adapter can have any rank", takes_value=True),
    "--lora": _Foreign("name the adapter, as --lora-modules NAME=PATH", True, refused=True),
    # bmoe-server
    "--chatml": _Foreign("chats always use the model's template"),
    "--dense-weights": _Foreign("they are always a private, packed copy", takes_value=True),
    "--force-cache": _Foreign("an expert cache of any size works"),
    "--mtp": _Foreign("a drafting layer is used if there is one; see --speculative"),
    "--overlap": _Foreign("reads always overlap with compute"),
    "--prefetch": _Foreign("experts are read ahead whenever they are known", takes_value=True),
    "--drop-cold-experts": _LOSSY,
    "--n-expert-used": _LOSSY,
}


def foreign_flags(**given: str | bool | None) -> None:
    for name, foreign in _FLAGS.items():
        value = given[identifier(name)]
        if value is None or value is False:
            continue
        if foreign.refused and value not in foreign.harmless_values:
            raise ShunterError(f"{name} is not supported: {foreign.reason}")
        no_effect(name, foreign.reason)


def kv_precision(name: str) -> KvPrecision:
    """Other servers have more choices, such as `fp8`."""
    if name in list(KvPrecision):
        return KvPrecision(name)
    no_effect("--kv-cache-dtype", "the choices here are auto and int8")
    return KvPrecision.AUTO


def _parameter(name: str, foreign: _Foreign) -> inspect.Parameter:
    kind, default = (str | None, None) if foreign.takes_value else (bool, False)
    return parameter(identifier(name), kind, default, typer.Option(name, hidden=True))


declare(foreign_flags, (_parameter(name, foreign) for name, foreign in _FLAGS.items()))
