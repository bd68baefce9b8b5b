"""Engines with a cache folder, and what the same requests give without any cache."""

import random
from contextlib import closing, contextmanager
from functools import cache

from shunter import runtime
from shunter.chat import Caller
from shunter.chat.inputs import RawInput
from shunter.chat.prompter import cache_scope
from shunter.engine import Request
from shunter.sampling import Sampling
from shunter.settings import BackendChoice, Settings
from tests.support.models import DATA, tiny_gguf
from tests.support.server import TINY, wait_for

MODELS = {
    "dense": TINY,
    "windowed": tiny_gguf("gpt-oss"),
    "hybrid": tiny_gguf("qwen3.5"),
    "drafting": tiny_gguf("qwen3.5-moe-mtp"),
    "sparse": tiny_gguf("deepseek-v4"),
    "monarch": DATA / "monarch/tiny-monarch",
}
KINDS = ("dense", "windowed", "hybrid")
"""One for each kind of state."""
KEYLESS = cache_scope(RawInput(prompt="any"), Caller())
"""The scope of `LLM`, and of a server without a key."""


def text(length, seed=0):
    return tuple(random.Random(seed).choices(range(4, 30), k=length))


@contextmanager
def opened(model, folder=None, **settings):
    settings = {"backend": BackendChoice.CPU, "threads": 1, **settings}
    folder = folder and str(folder)
    started = runtime.start(Settings(str(MODELS.get(model, model)), cache_dir=folder, **settings))
    with closing(started.engine):
        yield started.engine


def request(prompt, tokens=6, scope=KEYLESS, **fields):
    return Request(prompt, tokens, Sampling(temperature=0.8, logprobs=2), scope=scope, **fields)


def ask(engine, prompt, tokens=6, **fields):
    (update,) = engine.complete([request(prompt, tokens, **fields)])
    assert update.error is None
    return update


def bits(update):
    return update.tokens, update.logprobs


@cache
def uncached(model, prompt, tokens=6):
    with opened(model, prefix_caching=False) as engine:
        return bits(ask(engine, prompt, tokens))


def cached_tokens(model, folder, prompt, **settings):
    """In a new engine, whose answer must be the one without a cache."""
    with opened(model, folder, **settings) as engine:
        update = ask(engine, prompt)
    assert bits(update) == uncached(model, prompt)
    return update.cached_tokens


def written(engine):
    wait_for(lambda: not engine.stats().disk["pending_entries"])
    return engine.stats().disk


def entries(folder):
    return sorted(folder.glob("shunter-prefixes/*.state"))


def size_of(folder):
    return sum(file.stat().st_size for file in entries(folder))
