"""`--memory-mb`, and the sizes at which a model says that it would be served otherwise."""

from contextlib import closing
from dataclasses import replace

import pytest

from shunter import runtime
from shunter.backends.cpu import CpuBackend, backend, host
from shunter.backends.step import BLOCK_SIZE, Readout
from shunter.engine import Request
from shunter.errors import NoRoomError
from shunter.preparation import prepare
from shunter.settings import Settings
from tests.support.models import tiny_gguf
from tests.support.server import TINY

MB = 1 << 20


@pytest.mark.parametrize("file", ["qwen3", "qwen3-moe", "qwen3.5", "gemma3", "nemotron-h-moe"])
def test_a_demand_marks_where_the_division_of_memory_changes(file, monkeypatch):
    """Tiny models differ by less than a megabyte, so the free memory stands in for the flag."""
    prepared = prepare(Settings(str(tiny_gguf(file)), memory_mb=1 << 30, threads=1))
    plan, demand = prepared.model.plan, prepared.demand()
    process = backend.PROCESS_BYTES + plan.vocab_size * backend.VOCABULARY_ENTRY_BYTES

    def within(nbytes):
        monkeypatch.setattr(host, "free_memory", lambda: nbytes - process)
        needs, budget = CpuBackend(prepared.settings).budget(plan, prepared.limits)
        return needs.kv.limits.slots, budget

    with pytest.raises(NoRoomError):
        within(demand.least - 1)
    assert within(demand.least)[1].blocks >= 1
    _, whole = within(demand.whole)
    assert whole.expert_cache is None
    assert whole.blocks * BLOCK_SIZE >= min(4096, prepared.limits.context)
    assert within(demand.most) == within(10 * demand.most)


def test_the_same_limit_gives_the_same_pool_however_much_is_free(monkeypatch):
    settings = Settings(str(TINY), threads=1)
    demand = prepare(settings).demand()
    settings = replace(settings, memory_mb=(demand.whole + demand.most) // 2 // MB)
    pools = set()
    for free in (demand.most, 64 << 30):
        monkeypatch.setattr(host, "free_memory", lambda free=free: free)
        with closing((loaded := runtime.start(settings)).engine):
            pools.add(loaded.program.blocks)
    with closing((unlimited := runtime.start(replace(settings, memory_mb=None))).engine):
        assert len(pools) == 1
        assert 0.4 < pools.pop() / unlimited.program.blocks < 0.6


def test_a_draft_model_counts_against_the_limit():
    alone = Settings(str(TINY), threads=1)
    drafted = replace(alone, draft_model=str(TINY))
    least = prepare(drafted).demand().least
    assert least > prepare(alone).demand().least + 3 * MB
    runtime.start(replace(drafted, memory_mb=least // MB + 1)).engine.close()
    with pytest.raises(NoRoomError):
        runtime.start(replace(drafted, memory_mb=least // MB))


def test_giving_up_threads_changes_no_answer():
    loaded = runtime.start(Settings(str(TINY), threads=4, prefix_caching=False))
    answers = []
    with closing(loaded.engine):
        try:
            for limit in (0, 1, 3, 9, 0, 2):
                host.limit_threads(limit)
                request = Request(list(range(5, 70)), 0, readout=Readout.LOGITS)
                answers.append(loaded.engine.complete([request])[0].rows.tobytes())
            loaded.engine.close()  # With threads asleep.
        finally:
            host.limit_threads(0)
    assert len(set(answers)) == 1
