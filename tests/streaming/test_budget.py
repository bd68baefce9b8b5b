"""How memory is divided, and when streaming turns itself on."""

import logging
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shunter.backends.cpu import backend, host
from shunter.backends.cpu.budget import MB, Needs, divide_memory, with_slots
from shunter.backends.limits import KvFootprint, Limits
from shunter.backends.step import BLOCK_SIZE
from shunter.errors import LoadError
from shunter.plan import StateKind
from shunter.settings import Settings, Streaming
from tests.streaming.runs import answers, request, resident
from tests.support.models import CONFIGS, running, tiny_model, write_model

GB = 1024 * MB
TRANSIT = 64 * MB
QWEN = Needs(GB, 17 * GB, 200 * MB, None, transit=lambda _: TRANSIT)
BLOCK = 1536 << 10
"""About Qwen3-30B-A3B at four bits. The KV of its whole context would take 24 GB."""


def divide(free, context=None, blocks=None, window=None, **streaming):
    """With a `window`, five layers in six have it."""
    limits = Limits(512, 32, context or 262_144, blocks or 0)
    windowed = BLOCK * 5 // 6 if window else 0
    sizes = {StateKind.FULL: BLOCK - windowed, StateKind.WINDOWED: windowed}
    kv = KvFootprint(limits, SimpleNamespace(window=window, full=True, key_widths=sizes), sizes)
    settings = Settings("", max_model_len=context, streaming=Streaming(**streaming))
    return divide_memory(free, replace(QWEN, kv=kv), settings)


def taken(budget):
    experts = QWEN.experts if budget.expert_cache is None else budget.expert_cache + TRANSIT
    return QWEN.dense + QWEN.working + experts + budget.blocks * BLOCK


def test_with_ample_memory_everything_is_resident_and_the_context_is_whole():
    budget = divide(128 * GB)
    assert (budget.expert_cache, budget.blocks * BLOCK_SIZE) == (None, 262_144)


def test_a_model_that_nearly_fills_memory_stays_resident_with_a_shorter_context():
    budget = divide(19 * GB)
    assert budget.expert_cache is None
    assert 4096 <= budget.blocks * BLOCK_SIZE < 8192


def test_windowed_layers_leave_room_for_a_longer_context():
    """A token then costs a sixth for its full layers, and as much again for the others."""
    plain, windowed = (divide(24 * GB, window=window).blocks for window in (None, 128))
    assert windowed == pytest.approx(plain * 3, rel=0.02)


def test_a_context_that_was_asked_for_comes_before_resident_experts():
    budget = divide(19 * GB, context=65_536)
    assert budget.blocks * BLOCK_SIZE >= 65_536
    assert budget.expert_cache > 9 * GB


def test_a_context_that_cannot_be_had_does_not_starve_the_cache():
    assert divide(12 * GB, context=262_144) == divide(12 * GB)


def test_most_of_a_small_machine_goes_to_the_cache_and_the_floor_stays_free():
    budget = divide(12 * GB)
    assert budget.expert_cache > 7 * GB
    assert budget.blocks * BLOCK_SIZE > 16_384
    assert 12 * GB - taken(budget) == 1536 * MB


def test_the_default_floor_shrinks_in_a_tight_container_and_a_chosen_one_does_not():
    assert divide(3 * GB).expert_cache > 900 * MB
    assert divide(3 * GB, cache_floor_mb=1536).expert_cache == 0


def test_the_cache_flags_are_obeyed():
    assert divide(12 * GB, cache_mb=3000).expert_cache == 3000 * MB
    assert divide(12 * GB, cache_ceil_mb=2000).expert_cache == 2000 * MB
    assert divide(128 * GB, forced=True).expert_cache == QWEN.experts


def test_sizes_that_cannot_fit_are_cut_with_a_warning(caplog):
    assert taken(divide(4 * GB, cache_mb=9000)) <= 4 * GB
    assert "of --cache-mb 9000 fit" in caplog.text
    assert taken(divide(4 * GB, blocks=10**6)) <= 4 * GB
    assert "of --max-kv-blocks 1000000 fit" in caplog.text


def test_dense_weights_that_do_not_fit_are_refused():
    with pytest.raises(LoadError, match="more memory than is free, with 1024 MB of weights"):
        divide(GB)


@pytest.mark.parametrize("experts", [0, QWEN.experts])
def test_a_refusal_names_the_recurrent_state_and_its_flag(experts):
    plan = SimpleNamespace(window=None)
    sizes = {StateKind.FULL: BLOCK, StateKind.WINDOWED: 0, StateKind.RECURRENT: 75 * MB}
    kv = KvFootprint(Limits(512, 32, 4096, slots=40), plan, sizes)
    with pytest.raises(LoadError, match="3000 MB of recurrent state: lower --max-batch-size"):
        divide_memory(
            3 * GB, replace(QWEN, experts=experts, working=3200 * MB, kv=kv), Settings("")
        )


@pytest.mark.parametrize(
    ("free", "experts", "asked", "sequences", "snapshots"),
    [
        (64, 0, {}, 32, 16),
        (7, 0, {}, 16, 16),
        (2, 0, {}, 1, 4),
        (2, 0, {"lowers_sequences": False}, 32, 4),
        (7, 0, {"adds_snapshots": False, "slots": 32 + 24}, 8, 24),
        (7, 0, {"adds_snapshots": False}, 32, 0),
        (64, 17, {}, 32, 16),
        (7, 17, {}, 6, 6),
    ],
)
def test_recurrent_state_follows_the_memory(free, experts, asked, sequences, snapshots):
    sizes = {StateKind.FULL: BLOCK, StateKind.WINDOWED: 0, StateKind.RECURRENT: 64 * MB}

    def needs(limits):
        kv = KvFootprint(limits, SimpleNamespace(window=None), sizes)
        return replace(QWEN, experts=experts * GB, working=limits.slots * 64 * MB, kv=kv)

    limits = Limits(512, 32, 4096, slots=32, lowers_sequences=True, adds_snapshots=True)
    chosen = with_slots(free * GB, needs(replace(limits, **asked)), needs, Settings("")).kv.limits
    assert (chosen.sequences, chosen.slots - chosen.sequences) == (sequences, snapshots)


def test_a_hybrid_runs_fewer_sequences_rather_than_be_refused(monkeypatch):
    requests = [request(length) for length in (20, 30, 40)]
    with running(tiny_model("qwen3.5"), "cpu", chunk_size=32) as engine:
        expected = answers(engine, requests)
        assert (engine.limits.sequences, engine.limits.slots) == (32, 32 + 256)
    monkeypatch.setattr(host, "free_memory", lambda: backend.SERVER_BYTES + MB)
    with running(tiny_model("qwen3.5"), "cpu", chunk_size=32) as engine:
        assert answers(engine, requests) == expected
        assert engine.limits.sequences < engine.limits.slots < 32


@pytest.mark.parametrize("asked", [31, 32])
def test_a_batch_size_that_is_asked_for_is_never_lowered(monkeypatch, asked):
    monkeypatch.setattr(host, "free_memory", lambda: backend.SERVER_BYTES + MB)
    with (
        pytest.raises(LoadError, match="more memory than is free"),
        running(tiny_model("qwen3.5"), "cpu", chunk_size=32, max_batch_size=asked),
    ):
        pass


@given(
    free=st.integers(1300, 64_000),
    context=st.none() | st.integers(1, 262_144),
    blocks=st.none() | st.integers(1, 50_000),
    forced=st.booleans(),
    cache_mb=st.none() | st.integers(0, 40_000),
    cache_floor_mb=st.none() | st.integers(0, 40_000),
)
def test_no_flags_overcommit_the_memory(free, **flags):
    budget = divide(free * MB, **flags)
    assert budget.blocks >= 1
    assert taken(budget) <= free * MB


def test_streaming_turns_itself_on_when_the_experts_do_not_fit(
    granite, few_buffers, monkeypatch, caplog
):
    with resident(granite, chunk_size=32) as engine:
        expected = answers(engine, [request(40)])
        assert not engine.stats().backend
    monkeypatch.setattr(host, "free_memory", lambda: backend.SERVER_BYTES + 4 * MB)
    with caplog.at_level(logging.INFO, "shunter"), resident(granite, chunk_size=32) as engine:
        assert answers(engine, [request(40)]) == expected
        assert 0 < engine.stats().backend["expert_cache_bytes"] < 4 * MB
    assert "because they do not fit in memory" in caplog.text


@pytest.mark.parametrize(
    ("name", "streaming", "notice"),
    [
        ("llama", Streaming(forced=True), "has no experts"),
        ("mixtral", Streaming(cache_mb=1), "fits in memory"),
        (
            "mixtral",
            Streaming(forced=True, cache_mb=1, cache_ceil_mb=1),
            "--cache-mb sets the size",
        ),
    ],
)
def test_a_flag_without_effect_says_so(name, streaming, notice, caplog):
    with resident(tiny_model(name), streaming=streaming):
        assert "no effect" in caplog.text
        assert notice in caplog.text


@pytest.mark.parametrize(
    ("free_mb", "chunk_size", "rows"), [(4000, None, 1024), (110, None, 512), (4000, 512, 512)]
)
def test_streamed_steps_are_as_long_as_memory_and_the_context_allow(
    token_routed, few_buffers, free_mb, chunk_size, rows, monkeypatch
):
    monkeypatch.setattr(host, "free_memory", lambda: free_mb * MB)
    with running(token_routed, "cpu", streaming=Streaming(True), chunk_size=chunk_size) as engine:
        assert engine.limits.rows == rows
        answers(engine, [request(1000, tokens=1)])
        assert engine.stats().steps == -(-1000 // rows)


def test_a_long_context_that_nobody_asked_for_does_not_turn_streaming_on(tmp_path, monkeypatch):
    config = CONFIGS["qwen3-moe"] | {"max_position_embeddings": 262_144}
    model = write_model(config, tmp_path / "model")
    monkeypatch.setattr(host, "free_memory", lambda: 240 * MB)
    with running(model, "cpu", max_model_len=None) as engine:
        assert not engine.stats().backend
        assert 4096 < engine.context < 131_072
