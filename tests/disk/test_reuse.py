"""What a restarted engine finds in its cache folder, and what it must not find."""

import threading
from concurrent.futures import Future
from dataclasses import replace
from queue import SimpleQueue
from types import SimpleNamespace

import pytest

from shunter import arithmetic
from shunter.engine.cache.block_pool import BlockPool
from shunter.engine.cache.disk import Folder, loading, store, tier
from shunter.engine.cache.kv import FullManager
from shunter.engine.sequence import Sequence
from shunter.plan import StateKind
from shunter.settings import BackendChoice, KvPrecision, Quantization, Speculation, Streaming
from tests.disk.support import (
    KINDS,
    MODELS,
    ask,
    bits,
    cached_tokens,
    entries,
    opened,
    request,
    text,
    uncached,
    written,
)
from tests.support.models import tiny_gguf
from tests.vision.drawings import noise, user
from tests.vision.loaded import load
from tests.vision.tiny import tiny_vision_model

PROMPT = text(200)


@pytest.mark.parametrize("model", MODELS)
def test_a_restart_finds_the_prompt_and_gives_the_same_bits(model, tmp_path):
    prompt = PROMPT[:24] if model == "monarch" else PROMPT
    assert cached_tokens(model, tmp_path, prompt) == 0
    assert cached_tokens(model, tmp_path, prompt) == len(prompt) - 8


@pytest.mark.parametrize("model", KINDS)
def test_a_restart_finds_the_reply_and_the_start_that_others_share(model, tmp_path):
    with opened(model, tmp_path) as engine:
        reply = ask(engine, PROMPT, 60, branches=[100]).tokens
    assert cached_tokens(model, tmp_path, (*PROMPT, *reply, 5, 6)) == 256
    assert cached_tokens(model, tmp_path, PROMPT[:100] + text(30, seed=1)) == 96


@pytest.mark.parametrize("model", ["windowed", "hybrid"])
def test_a_branch_that_nobody_foresaw_is_found_from_the_second_time(model, tmp_path):
    prompts = [PROMPT[:100] + text(100, seed) for seed in (1, 2, 3)]
    assert [cached_tokens(model, tmp_path, prompt) for prompt in prompts] == [0, 0, 96]


@pytest.mark.parametrize("model", KINDS)
def test_prompts_that_pass_through_a_small_pool_are_all_kept(model, tmp_path):
    prompts = [text(200, seed) for seed in range(5)]
    with opened(model, tmp_path, max_kv_blocks=14) as engine:
        first = engine.complete([*map(request, prompts)])
        written(engine)
        second = engine.complete([*map(request, prompts)])
    assert [update.cached_tokens for update in first + second] == [0] * 5 + [192] * 5
    assert [*map(bits, second)] == [uncached(model, prompt) for prompt in prompts]


@pytest.mark.parametrize(
    ("other", "cached"),
    [
        ({"max_model_len": 256, "chunk_size": 7, "threads": 2}, 192),
        ({"speculative": Speculation.OFF, "streaming": Streaming(forced=True)}, 192),
        ({"quantization": Quantization.INT8}, 0),
        ({"kv_cache_dtype": KvPrecision.INT8}, 0),
        ({"backend": BackendChoice.TORCH}, 0),
    ],
)
def test_only_settings_that_keep_the_bits_share_entries(other, cached, tmp_path):
    cached_tokens("windowed", tmp_path, PROMPT)
    with opened("windowed", tmp_path, **other) as engine:
        first = ask(engine, PROMPT)
    with opened("windowed", tmp_path, **other) as engine:
        second = ask(engine, PROMPT)
    assert (first.cached_tokens, second.cached_tokens) == (cached, 192)
    assert bits(first) == bits(second)


def test_blocks_with_a_drafting_layer_are_not_those_without(tmp_path, caplog):
    cached_tokens("drafting", tmp_path, PROMPT)
    assert cached_tokens("drafting", tmp_path, PROMPT, speculative=Speculation.NGRAM) == 0
    assert cached_tokens("drafting", tmp_path, PROMPT) == 192
    assert "damaged" not in caplog.text


def test_another_model_of_the_same_shape_misses(tmp_path):
    cached_tokens(tiny_gguf("llama-yarn"), tmp_path, PROMPT)
    assert cached_tokens(tiny_gguf("llama-llama3"), tmp_path, PROMPT) == 0


@pytest.mark.parametrize(("module", "name"), [(arithmetic, "VERSION"), (store, "FORMAT")])
def test_another_version_misses(module, name, tmp_path, monkeypatch):
    cached_tokens("dense", tmp_path, PROMPT)
    monkeypatch.setattr(module, name, getattr(module, name) + 1)
    assert cached_tokens("dense", tmp_path, PROMPT) == 0


def test_scopes_stay_apart_and_leave_no_trace(tmp_path):
    def cached(scope):
        with opened("dense", tmp_path) as engine:
            return ask(engine, PROMPT, scope=scope).cached_tokens

    assert [*map(cached, (b"alice's key", b"bob's key", b"", b"alice's key"))] == [0, 0, 0, 192]
    assert not any(b"alice" in file.read_bytes() for file in tmp_path.glob("*/*"))


@pytest.mark.parametrize("name", ["idefics3", "qwen3.5"])
def test_an_image_is_found_by_its_pixels(name, tmp_path):
    def answer(seed, folder=str(tmp_path)):
        with load(tiny_vision_model(name), cache_dir=folder) as loaded:
            asked = loaded.request([user(noise(96, 96, seed), "tell me all about it " * 4)])
            (update,) = loaded.engine.complete([replace(asked, max_tokens=4)])
        return update, asked

    (first, asked), (again, _), (other, _) = answer(0), answer(0), answer(1)
    spans = asked.media[0].spans
    assert other.cached_tokens <= spans[0].start and again.cached_tokens >= spans[-1].stop
    assert bits(first) == bits(again) != bits(other) == bits(answer(1, None)[0])


def test_two_engines_share_a_folder_while_both_run(tmp_path):
    with opened("hybrid", tmp_path) as one, opened("hybrid", tmp_path) as two:
        ask(one, PROMPT)
        written(one)
        update = ask(two, PROMPT)
        assert written(two)["written_bytes"] == 0
    assert (update.cached_tokens, bits(update)) == (192, uncached("hybrid", PROMPT))


@pytest.fixture
def hold(monkeypatch):
    """Makes one of the folder's methods wait, as a slow disk would, until the event is set."""
    released = threading.Event()

    def hold(name):
        method = getattr(Folder, name)
        monkeypatch.setattr(Folder, name, lambda *given: released.wait(60) and method(*given))
        return released

    yield hold
    released.set()


def test_a_stream_goes_on_while_a_read_is_slow(tmp_path, hold):
    cached_tokens("dense", tmp_path, PROMPT)
    released, updates = hold("read"), SimpleQueue()
    with opened("dense", tmp_path) as engine:
        stream, reader = request(text(20, seed=1), 100), request(PROMPT)
        engine.submit([stream, reader], updates.put)
        while not (update := updates.get()).finish:
            assert update.request is stream
        released.set()
        assert (update.request, updates.get().cached_tokens) == (stream, 192)


def test_a_disk_that_does_not_answer_is_not_waited_for(tmp_path, hold, monkeypatch):
    cached_tokens("hybrid", tmp_path, PROMPT)
    monkeypatch.setattr(loading, "STALL_SECONDS", 0.05)
    released = hold("read")
    with opened("hybrid", tmp_path) as engine:
        update = ask(engine, PROMPT)
        released.set()
    assert (update.cached_tokens, bits(update)) == (0, uncached("hybrid", PROMPT))


def test_each_of_the_disk_s_answers_gets_its_own_time(monkeypatch):
    found, clock = Future(), SimpleNamespace(monotonic=lambda: 1)
    monkeypatch.setattr(loading, "time", clock)
    slow = SimpleNamespace(
        sizes={StateKind.FULL: 1}, find=lambda *_: found, read=lambda _: Future()
    )
    managers = {StateKind.FULL: FullManager(BlockPool(1, None))}
    reading = loading.Load(Sequence(request(PROMPT), None), [b"key"], slow, None, managers)
    assert not reading.advance(alone=False)
    found.set_result({(StateKind.FULL, 0)})
    clock.monotonic = lambda: 2 + loading.STALL_SECONDS
    assert not reading.advance(alone=False)


def test_a_slow_disk_costs_entries_and_neither_memory_nor_answers(tmp_path, hold, monkeypatch):
    monkeypatch.setattr(tier, "WRITE_BEHIND_BYTES", 1)
    released, prompts = hold("write"), [text(200, seed) for seed in range(3)]
    with opened("dense", tmp_path, max_kv_blocks=13) as engine:
        for prompt in prompts:
            ask(engine, prompt)
        released.set()
    # One copy was made of the first prompt before its blocks were reused. Closing saved the last.
    assert [cached_tokens("dense", tmp_path, prompt) for prompt in prompts] == [16, 0, 192]


def test_a_purge_empties_the_folder_of_every_model_and_of_pending_writes(tmp_path, hold):
    cached_tokens("hybrid", tmp_path, PROMPT)
    released, updates = hold("write"), SimpleQueue()
    with opened("dense", tmp_path) as engine:
        ask(engine, PROMPT)
        engine.submit([request(text(100, seed=1), 300)], updates.put)
        updates.get()
        purged = engine.purge_cache()
        while not updates.get().finish:
            pass
        assert not purged.done()
        released.set()
        assert purged.result() >= 12
    assert entries(tmp_path) == []
