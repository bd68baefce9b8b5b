"""`shunter serve` with several models: which flags are whose, and the server in front."""

import gc
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import typer

from shunter import environment
from shunter.backends.cpu import host
from shunter.backends.cpu.backend import PROCESS_BYTES
from shunter.cli import guards
from shunter.cli.adapters import named_adapters
from shunter.cli.command import Command
from shunter.cli.given import Given, as_arguments, flag_of, given_flags
from shunter.errors import ShunterError
from shunter.http import listener
from shunter.http.settings import ServerSettings
from shunter.supervisor.app import create_supervisor_app
from shunter.supervisor.model import ServedModel
from shunter.supervisor.supervisor import Supervisor, SupervisorSettings
from shunter.tasks import served_names

log = logging.getLogger(__name__)

OVERHEAD_MB = 2 * PROCESS_BYTES >> 20
"""For this process, and for the spare one that waits for the next load."""

_THE_SERVERS = {
    *("host", "port", "api_key", "api_key_file", "allowed_origins", "allowed_hosts"),
    *("rate_limit", "max_pending", "drain_seconds", "log_json", "config"),
}
_ONE_MODELS = {
    *("name", "hf_file", "checkpoint", "mmproj", "pins", "task", "pooling", "embeddings"),
    *("reranking", "draft_model", "lora_modules", "lora_dir", "chat_template"),
    "kv_events_config",
}


def serve_several(
    context: typer.Context,
    named: Sequence[str],
    listed: Mapping[str, Given],
    server: ServerSettings,
) -> None:
    """`named` are the models on the command line, and `listed` those of the config file."""
    shared = {k: v for k, v in given_flags(context).items() if k not in _THE_SERVERS}
    shared.pop("memory_mb", None)
    # The variable is only a default, as in the image.
    option = shared.pop("model_option", None)
    if option and (
        "model_option" not in given_flags(context, ["ENVIRONMENT"]) or not (named or listed)
    ):
        named = [str(option), *named]
    if not (named or listed) and "checkpoint" in shared:
        named = [str(shared["checkpoint"])]
    if "pins" not in shared:
        guards.refuse_empty("--pins", None)  # No child will see its variable.
    entries = [*((source, Given()) for source in named), *listed.items()]
    if not entries:
        raise ShunterError("name a model, on the command line or under `models:` in --config")
    alone = len(entries) == 1
    if not alone and (misplaced := shared.keys() & _ONE_MODELS):
        flag = flag_of(context, min(misplaced))
        raise ShunterError(f"{flag} is for one model: give it under that model's name in --config")
    models = [
        _model(context, name, shared, own, server, alone=alone, nameless=alone and not listed)
        for name, own in entries
    ]
    _require_distinct(
        [n for model, (_, own) in zip(models, entries, strict=True) for n in _names(model, own)]
    )

    socket = listener.bind(server)
    supervisor = Supervisor(models, _settings(context, server))
    app = create_supervisor_app(supervisor, server)
    gc.freeze()
    listener.serve(app, socket, server, abort=supervisor.abort)
    if supervisor.never_served:
        raise ShunterError("no model can be loaded")


def _model(
    context: typer.Context,
    name: str,
    shared: Given,
    own: Given,
    server: ServerSettings,
    *,
    alone: bool,
    nameless: bool,
) -> ServedModel:
    """A `nameless` one is called what it would be called without a server in front."""
    if misplaced := own.keys() & _THE_SERVERS:
        flag = flag_of(context, min(misplaced))
        raise ShunterError(f"{name}: {flag} is the whole server's, so it goes at the file's top")
    flags = Given(model_option=name) | shared | own | {"log_json": True}
    aliases = served_names(str(flags.get("name", "")))
    names = aliases or [name] if nameless else list(dict.fromkeys([name, *aliases]))
    if not nameless:
        if "," in name or name != name.strip():
            raise ShunterError(f"{name!r} cannot be a model's name: give it another in --config")
        flags["name"] = ",".join(names)
    if not alone and "max_model_len" in shared and "max_model_len" not in own:
        flags["shared_window"] = flags.pop("max_model_len")
    if server.api_key:
        flags["api_key"] = server.api_key
    idle_seconds, memory_mb = (
        float(str(flags.pop("idle_seconds", 0))),
        int(str(flags.pop("memory_mb", 0))),
    )
    return ServedModel(
        names, as_arguments(context, flags), idle_seconds or None, memory_mb << 20 or None
    )


def _names(model: ServedModel, own: Given) -> Iterator[str]:
    yield from model.names
    if isinstance(adapters := own.get("lora_modules"), list):
        yield from named_adapters(adapters)


def _require_distinct(names: Sequence[str]) -> None:
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise ShunterError(f"{name} names more than one model or adapter: --config can name them")


def _settings(context: typer.Context, server: ServerSettings) -> SupervisorSettings:
    memory_mb, threads = context.params["memory_mb"], context.params["threads"]
    # This process has its share already.
    budget_mb = (memory_mb or (host.free_memory() + PROCESS_BYTES) >> 20) - OVERHEAD_MB
    if budget_mb <= 0:
        raise ShunterError(
            f"the server takes {OVERHEAD_MB} MB of memory before any model is loaded"
        )
    log.info("Memory: %d MB for the models to share", budget_mb)
    assert isinstance(context.command, Command)
    # What these say is in each model's arguments, or is not meant for it.
    passed_on = context.command.command_line().variables
    return SupervisorSettings(
        budget=budget_mb << 20,
        shared=not memory_mb,
        free_memory=host.free_memory,
        threads=host.thread_count(threads if threads and threads > 0 else None),
        api_key=server.api_key,
        variables={k: v for k, v in environment.for_child().items() if k not in passed_on},
    )
