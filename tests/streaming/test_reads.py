"""What is read from disk, what is kept, and what happens when a read fails."""

import os
import shutil
import threading

import pytest

from shunter import runtime
from shunter.backends.cpu import files
from shunter.backends.cpu.streaming import slots
from shunter.checkpoints import dummy_checkpoint, open_checkpoint
from shunter.engine.request import Finish, Request
from shunter.errors import LoadError
from shunter.models import build_model
from shunter.plan import Tensor
from shunter.sampling import Sampling
from shunter.settings import Settings, Streaming
from tests.streaming.runs import (
    EXPERT_BYTES,
    TOKEN_ROUTED,
    answers,
    counter,
    prompt,
    request,
    resident,
    streamed,
)
from tests.support.models import edited, tiny_model
from tests.support.writing import write_safetensors

pytestmark = pytest.mark.usefixtures("few_buffers")


def needed_bytes(engine):
    return counter(engine, "read_bytes") - counter(engine, "wasted_read_bytes")


def experts_read(engine, requests):
    before = needed_bytes(engine)
    answers(engine, requests)
    return (needed_bytes(engine) - before) / EXPERT_BYTES


def expert_layers(model):
    return build_model(open_checkpoint(str(model))).plan.expert_layers


def test_a_token_reads_its_own_experts_and_no_others(token_routed):
    with streamed(token_routed, 0) as engine:
        assert experts_read(engine, [request(1, tokens=5)]) == 5 * 4 * 2
        assert counter(engine, "cache_hits") == 0
        assert counter(engine, "read_bytes_per_token") == 4 * 2 * EXPERT_BYTES


def test_a_prompt_reads_each_expert_once_and_ahead_of_its_layer(granite):
    with streamed(granite, 0) as engine:
        # The last layer runs on the last token alone.
        assert experts_read(engine, [request(200, tokens=1)]) == 3 * 16 + 3
        assert counter(engine, "reads_ahead") > 0


def test_gate_and_up_that_are_stored_interleaved_are_read_once():
    with streamed(tiny_model("gpt-oss"), 0) as engine:
        answers(engine, [request(1, tokens=1)])
        assert needed_bytes(engine) == 2 * 2 * (3 * 64 * 32 * 2)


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
    monkeypatch.setattr(slots, "_LEAST_BUFFER_BYTES", 16 << 20)  # Room for all the reads at once.
    tokens = prompt(length)
    *tables, last = (op.route.table.read() for op in expert_layers(token_routed))
    wanted = sum(len(set(t[:, tokens].flat)) for t in tables) + len(set(last[:, tokens[-1]]))
    with streamed(token_routed, 100) as engine:
        assert experts_read(engine, [Request(tokens, 1)]) == wanted
        assert counter(engine, "reads_ahead") == wanted


def misses_read_ahead(engine, seed):
    """The part of a reply's misses that were on their way before their layer ran."""
    before = counter(engine, "reads_ahead"), counter(engine, "cache_misses")
    answers(engine, [request(1, tokens=100, seed=seed)])
    ahead, misses = counter(engine, "reads_ahead"), counter(engine, "cache_misses")
    return (ahead - before[0]) / (misses - before[1])


def test_a_learned_routers_experts_are_guessed_from_the_layer_before(
    granite, tmp_path, monkeypatch
):
    monkeypatch.setattr(slots, "_LEAST_BUFFER_BYTES", 16 << 20)
    # The layers then hardly change the residual, so the guesses are nearly all right.
    name = "model.embed_tokens.weight"
    tensors = {name: Tensor.of(open_checkpoint(str(granite)).tensors[name].floats() * 1000)}
    with streamed(edited(granite, tmp_path, tensors=tensors), 0) as engine:
        assert misses_read_ahead(engine, seed=0) > 0.95


def test_guessing_stops_when_it_is_wrong(granite, tmp_path, monkeypatch):
    monkeypatch.setattr(slots, "_LEAST_BUFFER_BYTES", 16 << 20)
    # Each layer's attention then drowns all that came before it.
    tensors = {
        name: Tensor.of(tensor.floats() * 100.0 ** (1 + int(name.split(".")[2])))
        for name, tensor in open_checkpoint(str(granite)).tensors.items()
        if name.endswith("o_proj.weight")
    }
    with streamed(edited(granite, tmp_path, tensors=tensors), 0) as engine:
        answers(engine, [request(1, tokens=100)])
        wasted, needed = counter(engine, "wasted_read_bytes"), needed_bytes(engine)
        assert misses_read_ahead(engine, seed=1) < 0.1
        assert counter(engine, "wasted_read_bytes") - wasted < 0.1 * needed


@pytest.mark.parametrize("cache_mb", [0, 100])
def test_a_short_read_fails_only_the_requests_that_needed_it(
    token_routed, cache_mb, tmp_path, monkeypatch, caplog
):
    model = shutil.copytree(token_routed, tmp_path / "model")
    weights, tensors = model / "model.safetensors", open_checkpoint(str(token_routed)).tensors
    last = next(name for name in tensors if ".1." in name and name.endswith("up_proj_w"))
    write_safetensors(weights, sorted(tensors.values(), key=lambda tensor: tensor.name == last))
    table, whole = expert_layers(model)[1].route.table.read(), weights.read_bytes()
    needy = next(token for token in range(3, 256) if 15 in table[:, token])
    others = [token for token in range(3, 256) if 15 not in table[:, token]][:20]

    def requests():
        return [Request(p, 1, Sampling(logprobs=3)) for p in (others, [*others, needy], others[:3])]

    with resident(model) as engine:
        expected = answers(engine, requests())
    monkeypatch.setattr(files.Files, "check", lambda _: None)  # As if the disk were at fault.
    with streamed(model, cache_mb) as engine:
        os.truncate(weights, len(whole) - 1)
        first, failed, last = engine.complete(requests())
        assert failed.finish is Finish.ERROR
        assert "could not be read from disk" in failed.error
        assert f"the file ends before byte {len(whole)}" in caplog.text
        assert [(u.tokens, u.logprobs) for u in (first, last)] == expected[::2]
        assert counter(engine, "read_errors") == 1
        weights.write_bytes(whole)
        assert answers(engine, requests()) == expected


def test_random_weights_are_refused():
    settings = Settings("random", streaming=Streaming(forced=True))
    with pytest.raises(LoadError, match="cannot be streamed, as it is in no file"):
        runtime.start(settings, dummy_checkpoint(TOKEN_ROUTED))


def test_closing_ends_the_io_threads_and_closes_the_file(granite):
    def held():
        return threading.active_count(), len(list(os.scandir("/dev/fd")))

    before = held()
    with streamed(granite, 1) as engine:
        answers(engine, [request(5)])
    assert held() == before
