"""Adapters share steps and caches without touching each other's bits."""

import gc
import weakref
from queue import SimpleQueue

import numpy as np
import pytest

from shunter import LLM, SamplingParams
from shunter.adapters import AdapterFiles, Adapters
from shunter.backends.cpu import host
from shunter.engine import Request
from shunter.errors import LoadError, RequestError
from shunter.sampling import Sampling
from shunter.settings import Precision, Quantization, Speculation
from tests.adapters.support import CONVERTED, adapted, everywhere, reading, trained
from tests.models.reference import PROMPT
from tests.support.drafts import guess_always, with_mtp
from tests.support.models import tiny_model

LLAMA = "llama-biased"
SAMPLING = Sampling(temperature=0.8, logprobs=3)


def adapters():
    return {"a": everywhere().folder, "b": everywhere(1).folder}


def continuing(started, name, prompt=PROMPT, tokens=8):
    return Request(prompt, tokens, SAMPLING, adapter=started.adapters.find(name))


def ask(started, name, prompt=PROMPT, tokens=8):
    (update,) = started.engine.complete([continuing(started, name, prompt, tokens)])
    return update


def bits(update):
    assert update.error is None
    return update.tokens, update.logprobs


@pytest.mark.parametrize("quantization", [Quantization.NONE, Quantization.INT8])
def test_an_answer_has_the_same_bits_alone_and_beside_other_adapters(quantization):
    model, settings = tiny_model(LLAMA), {"quantization": quantization, "dtype": Precision.AUTO}
    few = trained(model, r=20, target_modules=["k_proj", "up_proj"]).folder
    modules = adapters() | {"c": few}
    prompts = [(PROMPT * 3)[i : 20 + 23 * i] for i in range(8)]
    cases = [*zip([None, "a", "a", "b", None, "c", "b", "a"], prompts, strict=True)]
    alone = []
    for name, prompt in cases:
        own = {name: modules[name]} if name else {}
        with adapted(model, own, threads=1, chunk_size=7, **settings) as started:
            alone.append(bits(ask(started, name, prompt)))
    with adapted(model, modules, threads=3, **settings) as started:
        together = started.engine.complete([continuing(started, *case) for case in cases])
        assert started.engine.stats().peak_running == len(cases)
    assert [*map(bits, together)] == alone


def test_the_logits_of_a_long_step_are_each_from_their_own_adapter():
    with adapted(tiny_model(LLAMA), adapters()) as started:
        updates = started.engine.complete([reading(started, name) for name in "aba"])
    for update, seed in zip(updates, (0, 1, 0), strict=True):
        np.testing.assert_allclose(update.rows, everywhere(seed).logits, rtol=0, atol=2e-4)


def test_prefixes_are_shared_by_content_and_not_by_name(tmp_path):
    a, b = adapters().values()
    with adapted(tiny_model(LLAMA), {"a": a, "b": b, "twin": a}, cache_dir=str(tmp_path)) as first:
        before = {name: ask(first, name) for name in (None, "a", "twin")}
    assert [update.cached_tokens for update in before.values()] == [0, 0, 64]
    with adapted(tiny_model(LLAMA), {"a": b, "b": a}, cache_dir=str(tmp_path)) as second:
        after = {name: ask(second, name) for name in (None, "a", "b")}
    assert [update.cached_tokens for update in after.values()] == [64, 0, 64]
    assert bits(after["b"]) == bits(before["a"]) != bits(after["a"])


@pytest.mark.parametrize("drafter", ["model", "layer"])
def test_speculation_changes_nothing(monkeypatch, drafter):
    guess_always(monkeypatch)
    model = tiny_model(LLAMA) if drafter == "model" else with_mtp("qwen3.5")
    source = tiny_model(LLAMA if drafter == "model" else "qwen3.5")
    modules = {"a": trained(source, target_modules="all-linear").folder}
    drafting = {"draft_model": str(model)} if drafter == "model" else {}
    with adapted(model, modules, speculative=Speculation.OFF) as started:
        plain = bits(ask(started, "a", tokens=24))
    with adapted(model, modules, **drafting) as started:
        assert bits(ask(started, "a", tokens=24)) == plain
        assert started.engine.stats().drafted_tokens > 0


def test_a_request_keeps_its_adapter_which_is_freed_after_it():
    with adapted(tiny_model(LLAMA), adapters()) as started:
        expected, updates = ask(started, "a", tokens=200).tokens, SimpleQueue()
        request = continuing(started, "a", tokens=200)
        held = weakref.ref(request.adapter)
        started.engine.submit([request], updates.put)
        received = [updates.get()]
        started.adapters.load(1, "a", str(everywhere(1).folder), 1.0)
        assert started.adapters.unload(1)
        while not received[-1].finish:
            received.append(updates.get())
        assert [token for update in received for token in update.tokens] == expected
        del request, received
        ask(started, None)
        gc.collect()
        assert held() is None


def test_an_adapter_that_does_not_fit_in_memory_replaces_nothing(monkeypatch):
    with adapted(tiny_model(LLAMA), adapters()) as started:
        before = started.adapters.find("a")
        monkeypatch.setattr(host, "free_memory", lambda: 1000)
        with pytest.raises(LoadError, match="more memory than is free"):
            started.adapters.load(1, "a", str(everywhere(1).folder), 1.0)
        assert started.adapters.find("a") is before


def test_loading_leaves_the_memory_that_the_kv_pool_will_take(monkeypatch):
    path = str(everywhere().folder)
    with adapted(tiny_model(LLAMA), {"a": path}) as started:
        files = AdapterFiles(started.settings, started.checkpoint, started.model, started.report)
        free = started.program.promised_bytes + 4 * files.nbytes
        monkeypatch.setattr(host, "free_memory", lambda: free)
        held = Adapters(files, started.program, "base")
        held.load(2, "b", path, 1.0)
        with pytest.raises(LoadError, match="left for adapters"):
            held.load(3, "c", path, 1.0)
        held.load(2, "c", path, 2.0)
        assert list(held.entries) == ["a", "c"]

        request = Request(PROMPT, 1, adapter=held.find("c"))
        assert held.unload(2)
        with pytest.raises(LoadError, match="left for adapters"):
            held.load(2, "d", path, 1.0)
        cycle = [request]
        cycle.append(cycle)
        del request, cycle
        held.load(2, "d", path, 1.0)


def test_llm_takes_an_adapter_for_each_prompt_and_refuses_an_unknown_one():
    params = [SamplingParams(model=name, temperature=0, max_tokens=1) for name in ("a", "b")]
    modules = {"a": CONVERTED, "b": everywhere(1).folder}
    with LLM(tiny_model(LLAMA), lora_modules=modules, dtype="float32") as llm:
        tokens = [each.outputs[0].token_ids for each in llm.generate([PROMPT] * 2, params)]
    assert tokens == [[everywhere(seed).logits[-1].argmax()] for seed in (0, 1)]
    with LLM(tiny_model(LLAMA)) as llm, pytest.raises(RequestError, match="no such model"):
        llm.generate([PROMPT], params[0])
