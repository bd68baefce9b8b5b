"""Groups of flags, each of which yields one kind of settings. Commands add them with `takes`."""

import logging
import re
from dataclasses import replace
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from shunter import environment
from shunter.checkpoints.hub_names import parse_hub_name
from shunter.checkpoints.projectors import NO_MMPROJ
from shunter.choices import TaskChoice
from shunter.cli import guards
from shunter.cli.adapters import LORA_MODULES, named_adapters
from shunter.cli.flags import flag, flags_for, takes, variable_for
from shunter.client import is_url
from shunter.errors import ShunterError
from shunter.http.settings import ServerSettings
from shunter.settings import KvPrecision, Settings, Speculation, Streaming, no_effect, overrule

log = logging.getLogger(__name__)

_model = partial(flag, rich_help_panel="Model")
_engine = partial(flag, rich_help_panel="Engine")
_streaming = partial(flag, rich_help_panel="Expert streaming")
_chat = partial(flag, rich_help_panel="Requests")
_server = partial(flag, rich_help_panel="Server")

SERVER_DECIDES = "a running server keeps its own"

_PLAIN_STREAMING = flags_for(
    Streaming(),
    cache_floor_mb=_streaming("--cache-floor-mb", min=0, help="Memory that `auto` leaves free."),
    cache_ceil_mb=_streaming("--cache-ceil-mb", min=0, help="The most that `auto` takes."),
    io_threads=_streaming("--io-threads", min=1, help="Reads in flight at once."),
)


@takes(plain=_PLAIN_STREAMING)
def streaming_settings(
    moe_stream: Annotated[
        bool, _streaming("--moe-stream", help="Read experts from disk even if they would fit.")
    ] = False,
    cache_mb: Annotated[
        str, _streaming("--cache-mb", metavar="N|auto", help="Size of the expert cache.")
    ] = "auto",
    *,
    plain: Streaming,
    no_odirect: Annotated[
        bool, _streaming("--no-odirect", help="Read through the page cache.")
    ] = False,
) -> Streaming:
    if cache_mb != "auto" and not cache_mb.isdecimal():
        raise typer.BadParameter("it must be a number or auto", param_hint="--cache-mb")
    size = None if cache_mb == "auto" else int(cache_mb)
    return replace(plain, forced=moe_stream, cache_mb=size, direct=not no_odirect)


def _kv_precision(name: str) -> KvPrecision:
    """Other servers have more choices, such as `fp8`."""
    if name in list(KvPrecision):
        return KvPrecision(name)
    no_effect("--kv-cache-dtype", "the choices here are auto and int8")
    return KvPrecision.AUTO


def _window(text: str) -> int:
    """With vLLM's suffixes, and its two names for the default."""
    if text in ("auto", "-1"):
        return 0
    if not (match := re.fullmatch(r"([0-9]+(?:\.[0-9]+(?=[km]))?)([kKmM]?)", text)):
        raise typer.BadParameter("it must be a number of tokens, such as 32768 or 32K")
    return int(Decimal(match[1]) * _MULTIPLES[match[2]])


_MULTIPLES = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}

_PLAIN_SETTINGS = flags_for(
    Settings(model="", max_kv_blocks=0),
    checkpoint=_model("--checkpoint", help="Load the files from here instead."),
    mmproj=_model(
        "--mmproj",
        metavar="FILE|none",
        help="The vision projector of a GGUF model. By default, the one published with it.",
    ),
    lora_dir=_model("--lora-dir", metavar="DIR", help="Let /v1/lora/load open adapters in here."),
    pins=_model("--pins", metavar="FILE|none", help="Checksums that the files must have."),
    task=_model("--task", help="What the model is to do. By default, what its files say."),
    pooling=_model("--pooling", help="How an embedder makes one vector of a text's tokens."),
    truncate_state=_chat(
        "--truncate-state", help="Decide on part of a state that is too long to read."
    ),
    quantization=_model("--quantization", help="Quantise the weights as they load."),
    dtype=_model("--dtype", help="Precision of the KV cache; on a GPU, of everything."),
    kv_cache_dtype=_model(
        "--kv-cache-dtype",
        parser=_kv_precision,
        metavar="[auto|int8]",
        help="int8 halves the KV cache, on a CPU.",
    ),
    max_model_len=_model(
        "--max-model-len",
        "--ctx-size",
        "-c",
        parser=_window,
        metavar="N",
        help="The window of each request, in tokens. 0 is the model's own.",
    ),
    backend=_engine("--backend", help="`auto` uses a GPU if there is one."),
    threads=_engine(
        "--threads", "-t", min=-1, help="By default, or with -1, one for each fast physical core."
    ),
    memory_mb=_engine(
        "--memory-mb", min=1, help="The memory to stay within. By default, what is free."
    ),
    max_batch_size=_engine(
        "--max-batch-size",
        "--parallel",
        "--max-num-seqs",
        "-np",
        min=-1,
        help="Sequences that run together. By default, or with -1, 32 if memory allows.",
    ),
    max_kv_blocks=_engine(
        "--max-kv-blocks", min=0, help="Context in blocks of 16 tokens; 0 is automatic."
    ),
    max_snapshots=_engine(
        "--max-snapshots", min=1, help="Recurrent states to cache. By default, as memory allows."
    ),
    chunk_size=_engine(
        "--chunk-size",
        "--batch-size",
        "--ubatch",
        "--ubatch-size",
        "--max-num-batched-tokens",
        "-ub",
        min=1,
        help="Tokens in one step. By default 512, or more while experts are streamed.",
    ),
    prefix_caching=_engine(
        "--enable-prefix-caching/--no-prefix-caching", help="Reuse earlier prompts."
    ),
    cache_dir=_engine(
        "--cache-dir", metavar="DIR", help="Keep the prefix cache on disk too, here."
    ),
    cache_dir_mb=_engine("--cache-dir-mb", min=1, help="The most that --cache-dir holds."),
    speculative=_engine("--speculative", help="How to guess tokens ahead. Answers are the same."),
    draft_model=_engine(
        "--draft-model", metavar="MODEL", help="A smaller model that guesses tokens for this one."
    ),
    draft=_engine("--draft", min=0, max=64, help="The most tokens to guess at once."),
)


@takes(plain=_PLAIN_SETTINGS, streaming=streaming_settings)
def model_settings(
    model: Annotated[
        str | None,
        typer.Argument(help="A catalogue name, a hub id or URL, a folder or a GGUF file."),
    ] = None,
    model_option: Annotated[
        str | None,
        _model("--model", "--hf-repo", "-m", "-hf", help="Another way to name the model."),
    ] = None,
    hf_file: Annotated[
        str | None,
        _model("--hf-file", "-hff", metavar="FILE", help="Which file of a repository on the hub."),
    ] = None,
    allowed_media_domains: Annotated[
        list[str] | None,
        _chat(
            "--allowed-media-domains",
            metavar="HOSTS",
            help="Hosts from which images may be fetched, separated by commas.",
        ),
    ] = None,
    lora_modules: Annotated[
        list[str] | None,
        _model(
            LORA_MODULES, metavar="NAME=PATH...", help="Adapters, which requests name as model."
        ),
    ] = None,
    no_mmproj: Annotated[
        bool, _model("--no-mmproj", help="Serve only text, without the vision tower.")
    ] = False,
    ngram: Annotated[bool, _engine("--ngram", hidden=True)] = False,
    embeddings: Annotated[bool, _model("--embeddings", "--embedding", hidden=True)] = False,
    reranking: Annotated[bool, _model("--reranking", "--rerank", hidden=True)] = False,
    *,
    plain: Settings,
    streaming: Streaming,
) -> Settings:
    source = model or model_option or plain.checkpoint
    if not source:
        raise ShunterError("name a model: a hub id, a folder, a GGUF file or one of `shunter list`")
    # The variable is only a default, as in the image, so overruling it is no surprise.
    if model and model_option and model_option != environment.variable(variable_for("--model")):
        no_effect("--model", f"{model} is named too")
    if plain.speculative in (Speculation.OFF, Speculation.MTP) and ngram:
        no_effect("--speculative", "--ngram overrules it")
    if no_mmproj and plain.mmproj not in (None, NO_MMPROJ):
        no_effect("--mmproj", "--no-mmproj overrules it")
    if embeddings or reranking:  # llama-server takes both for a reranker.
        task = TaskChoice.RERANK if reranking else TaskChoice.EMBED
        plain = overrule(
            plain, f"--{'reranking' if reranking else 'embeddings'} overrules it", task=task
        )
    guards.refuse_empty("--pins", plain.pins)
    domains = " ".join(allowed_media_domains or ()).replace(",", " ").split()
    return replace(
        plain,
        model=_file_on_hub(source, hf_file) if hf_file else source,
        threads=_unless_automatic(plain.threads),
        max_model_len=_unless_automatic(plain.max_model_len),
        max_batch_size=_unless_automatic(plain.max_batch_size),
        mmproj=NO_MMPROJ if no_mmproj else plain.mmproj,
        lora_modules=named_adapters(lora_modules or ()),
        allowed_media_domains=tuple(domains),
        max_kv_blocks=plain.max_kv_blocks or None,
        speculative=Speculation.NGRAM if ngram else plain.speculative,
        streaming=streaming,
    )


def _unless_automatic(size: int | None) -> int | None:
    return size if size and size > 0 else None


def _file_on_hub(repository: str, file: str) -> str:
    if not (name := parse_hub_name(repository)):
        raise ShunterError(f"--hf-file needs a repository on the hub, which {repository} is not")
    return str(replace(name, path=file, label=None))


@takes(settings=model_settings)
def imageless_settings(settings: Settings) -> Settings:
    """For a command that is never sent an image's URL, nor asked to load an adapter."""
    settings = overrule(settings, "only `shunter serve` loads adapters as it runs", "lora_dir")
    return overrule(settings, "only `shunter serve` fetches images", "allowed_media_domains")


@takes(settings=imageless_settings)
def model_or_server(settings: Settings) -> Settings:
    """For a command that also takes a running server's URL as its model."""
    return overrule(settings, SERVER_DECIDES) if is_server(settings.model) else settings


def is_server(model: str) -> bool:
    return is_url(model) and not parse_hub_name(model)


_DEFAULT_SERVER = ServerSettings()
_LIMITS = flags_for(
    _DEFAULT_SERVER,
    rate_limit=_server(
        "--rate-limit", min=0, help="Requests a minute per address; 0 is unlimited."
    ),
    max_pending=_server("--max-pending", min=0, help="Requests queued or running; 0 is unlimited."),
    sse_keep_alive=_server(
        "--sse-keep-alive", min=0, help="Seconds between keep-alives; 0 sends none."
    ),
    drain_seconds=_server(
        "--drain-seconds", min=0, help="How long requests may run after SIGTERM."
    ),
)


@takes(limits=_LIMITS)
def server_settings(
    host: Annotated[str, _server("--host", help="Address to listen on.")] = _DEFAULT_SERVER.host,
    port: Annotated[
        int | None, _server("--port", min=0, max=65535, help="0 takes any free port.")
    ] = None,
    api_key: Annotated[
        str | None, _server("--api-key", help="Require this key on all but the health routes.")
    ] = None,
    api_key_file: Annotated[
        Path | None, _server("--api-key-file", help="Read that key from this file.")
    ] = None,
    allowed_origins: Annotated[
        str | None,
        _server("--allowed-origins", help="Web origins that may call, separated by commas."),
    ] = None,
    allowed_hosts: Annotated[
        str | None,
        _server("--allowed-hosts", help="Names that the server answers to, separated by commas."),
    ] = None,
    *,
    limits: ServerSettings,
) -> ServerSettings:
    for name, limit in ("--rate-limit", limits.rate_limit), ("--max-pending", limits.max_pending):
        if not limit:
            guards.refuse_empty(name, None)
    key = guards.checked_key("--api-key", api_key)
    if key and api_key_file:
        raise ShunterError("--api-key and --api-key-file exclude each other")
    if key and "," in key:
        log.warning("--api-key is one key, commas included, and not a list of keys")
    return replace(
        limits,
        host=host,
        port=port,
        api_key=key or guards.key_in(api_key_file),
        allowed_origins=guards.checked_origins(allowed_origins),
        allowed_hosts=guards.checked_hosts(allowed_hosts),
    )


@takes(server=server_settings)
def engine_server_settings(
    server: ServerSettings,
    public_routes: Annotated[
        bool, _server("--public-routes", help="Show all callers' tokens and routes at /v1/experts.")
    ] = False,
) -> ServerSettings:
    """With the flags that a router does not have."""
    return replace(server, public_routes=public_routes)
