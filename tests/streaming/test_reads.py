"""What is read from disk, what is kept, and what happens when a read fails."""

import os
import threading

import pytest

from shunter.backends.cpu import files
from shunter.backends.cpu.streaming import reader
from shunter.checkpoints import open_checkpoint
from shunter.engine.request import Finish, Request
from shunter.models import build_model
from shunter.sampling import Sampling
from tests.streaming.runs import EXPERT_BYTES, answers, counter, prompt, request, resident, streamed
from tests.support.models import tiny_model

pytestmark = pytest.mark.usefixtures("few_transit_slots")


def experts_read(engine, requests):
    before = counter(engine, "read_bytes")
    answers(engine, requests)
    return (counter(engine, "read_bytes") - before) / EXPERT_BYTES


def expert_layers(model):
    return build_model(open_checkpoint(str(model))).plan.expert_layers


def test_a_token_reads_its_own_experts_and_no_others(granite):
    with streamed(granite, 0) as engine:
        assert experts_read(engine, [request(1, tokens=5)]) == 5 * 4 * 3
        assert counter(engine, "cache_hits") == 0
        assert counter(engine, "read_bytes_per_token") == 4 * 3 * EXPERT_BYTES
        assert counter(engine, "stall_seconds") > 0


def test_a_prompt_reads_each_expert_once_and_ahead_of_its_layer(granite):
    with streamed(granite, 0) as engine:
        # The last layer runs on the last token alone.
        assert experts_read(engine, [request(200, tokens=1)]) == 3 * 16 + 3
        assert counter(engine, "reads_ahead") > 0


def test_gate_and_up_that_are_stored_interleaved_are_read_once(monkeypatch):
    monkeypatch.setattr(reader, "WHOLE_BYTES", 0)
    with streamed(tiny_model("gpt-oss"), 0) as engine:
        answers(engine, [request(1, tokens=1)])
        assert counter(engine, "read_bytes") == 2 * 2 * (3 * 64 * 32 * 2)


def test_a_batch_shares_its_reads(granite):
    with streamed(granite, 0, prefix_caching=False) as engine:
        alone = experts_read(engine, [request(1)])
        assert experts_read(engine, [request(1) for _ in range(6)]) == alone


def test_a_cache_that_holds_everything_never_reads_twice(granite):
    with streamed(granite, 100, prefix_caching=False) as engine:
        answers(engine, [request(50)])
        assert experts_read(engine, [request(50)]) == 0
        assert counter(engine, "cache_capacity_bytes") == 4 * 16 * EXPERT_BYTES


def test_a_long_prompt_does_not_flush_the_cache(granite):
    with streamed(granite, 2, prefix_caching=False) as engine:
        for _ in range(3):
            answers(engine, [Request([7], 1)])
        answers(engine, [request(250, tokens=1)])
        assert experts_read(engine, [Request([7], 1)]) == 0
        assert counter(engine, "cache_bytes") <= 2 << 20


def test_a_cache_smaller_than_one_tokens_experts_still_hits(granite):
    with streamed(granite, 1, prefix_caching=False) as engine:
        answers(engine, [Request([7], 1)])
        assert experts_read(engine, [Request([7], 1)]) == 4 * 3 - (1 << 20) // EXPERT_BYTES


@pytest.mark.parametrize("length", [1, 3, 20])
def test_token_routed_models_read_ahead_exactly(token_routed, length, monkeypatch):
    monkeypatch.undo()  # Leaves room for all of the reads at once.
    tokens = prompt(length)
    *tables, last = (op.route.table.read() for op in expert_layers(token_routed))
    wanted = sum(len(set(t[:, tokens].flat)) for t in tables) + len(set(last[:, tokens[-1]]))
    with streamed(token_routed, 100) as engine:
        assert experts_read(engine, [Request(tokens, 1)]) == wanted
        assert counter(engine, "reads_ahead") == wanted


@pytest.mark.parametrize("cache_mb", [0, 100])
def test_a_failed_read_fails_only_the_requests_that_needed_it(token_routed, cache_mb, monkeypatch):
    layer = expert_layers(token_routed)[1]
    table, bad = layer.route.table.read(), layer.experts[5].up.extents[0]
    needy = next(token for token in range(3, 256) if 5 in table[:, token])
    others = [token for token in range(3, 256) if 5 not in table[:, token]][:20]

    def requests():
        return [Request(p, 1, Sampling(logprobs=3)) for p in (others, [*others, needy], others[:3])]

    with resident(token_routed) as engine:
        expected = answers(engine, requests())
    read = files.Files.read

    def failing(self, extents, buffer):
        if bad in extents:
            raise OSError("Input/output error")
        return read(self, extents, buffer)

    with streamed(token_routed, cache_mb) as engine:
        with monkeypatch.context() as patch:
            patch.setattr(files.Files, "read", failing)
            first, failed, last = engine.complete(requests())
        assert failed.finish is Finish.ERROR
        assert "could not be read from disk" in failed.error
        assert [(u.tokens, u.logprobs) for u in (first, last)] == expected[::2]
        assert counter(engine, "read_errors") == 1
        assert answers(engine, requests()) == expected


def test_closing_ends_the_io_threads_and_closes_the_file(granite):
    def held():
        return threading.active_count(), len(list(os.scandir("/dev/fd")))

    before = held()
    with streamed(granite, 1) as engine:
        answers(engine, [request(5)])
    assert held() == before
