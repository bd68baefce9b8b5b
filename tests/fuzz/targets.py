"""The parsers under test. Each target tries one damaged input, and raises if that is a crash.

A target writes its input to `case` first, so that the last one outlives a crash or a hang.
"""

import json
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from random import Random

from shunter.checkpoints import open_checkpoint
from shunter.checkpoints.jld2_tree import read_parameters
from shunter.checkpoints.safetensors import read_safetensors
from shunter.decisions import parse_document
from shunter.engine.reports import BlocksRemoved, BlocksStored, CacheCleared
from shunter.errors import LoadError, RequestError
from shunter.kv_events import wire
from shunter.models import build_model
from shunter.router.routing.vllm_cache import VllmCache
from tests.agents import formats
from tests.decisions import vela
from tests.fuzz.mutations import mutate
from tests.support.models import DATA, GGUF_FILES, tiny_gguf
from tests.support.server import TINY

_ENGINES = ExitStack()


def warm_up(name: str) -> None:
    """Loads the models that a target needs, which reserve address space by the gigabyte."""
    if name == "decisions":
        for member in vela.PACKAGES:
            _decider(member)


def safetensors(rng: Random, case: Path) -> None:
    original = (TINY / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(original[:8], "little")
    header = mutate(original[8:end], rng)
    whole = len(header).to_bytes(8, "little") + header + original[end:]
    case.write_bytes(mutate(whole, rng, reach=8) if rng.random() < 0.1 else whole)
    with suppress(LoadError):
        for tensor in read_safetensors(case).values():
            tensor.read()


def gguf(rng: Random, case: Path) -> None:
    """Goes on to build the model and the tokenizer, which trust the header's numbers."""
    path = tiny_gguf(rng.choice(list(GGUF_FILES)))
    case.write_bytes(mutate(path.read_bytes(), rng, rng.choice((1500, _gguf_header_size(path)))))
    with suppress(LoadError):
        checkpoint = open_checkpoint(case)
        build_model(checkpoint)
        checkpoint.vocabulary()


@cache
def _gguf_header_size(path: Path) -> int:
    tensors = open_checkpoint(path).tensors.values()
    return min(extent.offset for tensor in tensors for extent in tensor.extents)


def jld2(rng: Random, case: Path) -> None:
    original = (DATA / "monarch/tiny-monarch-f16/final.jld2").read_bytes()
    # Object headers are scattered among the arrays.
    at = max(0, original.find(b"OHDR", rng.randrange(len(original))))
    case.write_bytes(original[:at] + mutate(original[at:], rng, reach=300 if at else 700))
    with suppress(LoadError):
        for tensor in read_parameters(case).values():
            tensor.read()


def tool_calls(rng: Random, case: Path) -> None:
    name = rng.choice(list(formats.FORMATS))
    calls = [("weather", {"city": "Oslo", "days": 2}), ("clock", {})]
    format_ = formats.FORMATS[name]
    reply = format_.reply("hm", "so", calls[: format_.most_calls])
    case.write_bytes(mutate(reply.encode(), rng))
    text, step = case.read_bytes().decode(errors="replace"), rng.choice((3, 17, 1000))
    pieces = [text[start : start + step] for start in range(0, len(text), step)]
    formats.parse(_prompt(name).form, pieces, cut=rng.random() < 0.5)


_prompt = cache(formats.prompt)


def kv_events(rng: Random, case: Path) -> None:
    events = [BlocksStored([1, 2**63], 7, list(range(32))), BlocksRemoved([1]), CacheCleared()]
    case.write_bytes(mutate(wire.encode(events), rng))
    with suppress(wire.MalformedEventsError):
        VllmCache().apply(wire.decode(case.read_bytes()), limit=100)


def decisions(rng: Random, case: Path) -> None:
    """As far as the tokens that the model would read."""
    decider, requests = _decider(rng.choice(list(vela.PACKAGES)))
    case.write_bytes(mutate(rng.choice(requests), rng))
    with suppress(RequestError):
        decider.prepare(parse_document(case.read_bytes()))


@cache
def _decider(member: str):
    decider, _ = _ENGINES.enter_context(vela.deciding(member, threads=1, max_kv_blocks=1024))
    requests = (json.dumps(case["request"]).encode() for case in vela.cases(member, 200).values())
    return decider, [request for request in requests if len(request) < 4096]


TARGETS = {t.__name__: t for t in (safetensors, gguf, jld2, tool_calls, kv_events, decisions)}
