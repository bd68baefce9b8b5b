"""The router's picture of a vLLM cache, against a model of that cache which knows the tokens.

`Cache` writes events as vLLM's block pool does, and finds hits by trying every length.
"""

import math
from hashlib import sha256
from itertools import chain
from typing import NamedTuple

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shunter.engine.hashing import prompt_hashes
from shunter.kv_events import wire
from shunter.router.routing.vllm_cache import VllmCache

PROMPT = list(range(100, 420))


class Group(NamedTuple):
    kind: str | None
    size: int
    window: int | None = None

    def needed(self, length):
        """The ends of the blocks that resuming at `length` reads."""
        ends = range(self.size, length + 1, self.size)
        if self.kind == "mamba":
            return ends[-1:]
        return ends[-math.ceil((self.window - 1) / self.size) :] if self.window else ends


FULL = Group("full_attention", 16)
WINDOW = Group("sliding_window", 16, 128)
MODELS = {
    "plain": [FULL],
    "large-blocks": [Group("mla_attention", 48)],
    "windowed": [WINDOW, FULL],
    "only-windowed": [Group("sliding_window", 16, 40)],
    "hybrid": [Group("mamba", 32), Group("mamba", 32), Group("full_attention", 32)],
    "unequal-blocks": [Group("sliding_window", 16, 20), Group("full_attention", 64)],
    "larger-window-blocks": [FULL, Group("sliding_window", 32, 70), FULL],
}


def digest(tokens, salt=None):
    return sha256(repr((salt, tokens)).encode()).digest()


def stored(index, group, tokens, start=0, kept=None, salt=None, **fields):
    """`kept` are the ends of the blocks that are neither null nor masked."""
    every = range(start + group.size, len(tokens) + 1, group.size)
    ends = [end for end in every if kept is None or end in kept]
    return {
        "type": "BlockStored",
        "block_hashes": [digest(tokens[:end], salt) for end in ends],
        "parent_block_hash": digest(tokens[:start], salt) if start else None,
        "token_ids": tokens[start:],
        "block_size": group.size,
        "lora_id": None,
        "medium": "GPU",
        "lora_name": None,
        "extra_keys": [[salt] if salt and end == group.size else None for end in ends],
        "group_idx": index,
        "kv_cache_spec_kind": group.kind,
        "kv_cache_spec_sliding_window": group.window,
        "session_id": "any",
    } | fields


def removed(index, *hashes):
    return {"type": "BlockRemoved", "block_hashes": hashes, "medium": "GPU", "group_idx": index}


def send(vllm_cache, *events):
    vllm_cache.apply(wire.decode(msgpack.packb([0.0, events, 0])), limit=10_000)
    return vllm_cache


def predicted(vllm_cache, tokens, salt=None):
    return 16 * vllm_cache.match(prompt_hashes(tokens, (salt or "").encode()))


class Cache:
    def __init__(self, groups):
        self.groups = groups
        self.alignment = math.lcm(*(group.size for group in groups))
        self.held = {}

    def hit(self, tokens, salt):
        return max(
            length
            for length in range(0, len(tokens) + 1, self.alignment)
            if all(
                (index, digest(tokens[:end], salt)) in self.held
                for index, group in enumerate(self.groups)
                for end in group.needed(length)
            )
        )

    def run(self, tokens, salt, every):
        """Keeps what a later request needs to resume at the end, or at `every` so many points."""
        start, tokens = self.hit(tokens, salt), tokens[: len(tokens) - len(tokens) % self.alignment]
        points = range(len(tokens), start, -every * self.alignment)
        for index, group in enumerate(self.groups if points else ()):
            kept = {end for point in points for end in group.needed(point)}
            event = stored(index, group, tokens, start, kept, salt)
            self.held |= {(index, block): None for block in event["block_hashes"]}
            yield event


@pytest.mark.parametrize("model", MODELS)
@settings(max_examples=25)
@given(data=st.data())
def test_predictions_are_the_hits_that_vllm_would_find(model, data):
    cache, vllm_cache = Cache(MODELS[model]), VllmCache()
    # Prompts share pieces, which end both inside blocks and between them.
    pieces = st.lists(st.sampled_from([[1] * 64, [2] * 40, [3] * 24, [4] * 96]), max_size=5)
    prompts = [list(chain(*each)) for each in data.draw(st.lists(pieces, min_size=1, max_size=4))]
    salts = st.sampled_from([None] if model == "only-windowed" else [None, "pepper"])
    for _ in range(6):
        every = 1 if model == "only-windowed" else data.draw(st.sampled_from([1, 3, 100]))
        send(vllm_cache, *cache.run(data.draw(st.sampled_from(prompts)), data.draw(salts), every))
        for index, block in data.draw(st.permutations(list(cache.held)))[:2]:
            del cache.held[index, block]
            # The pool reports each copy of a block, and a prompt has made at most six.
            send(vllm_cache, *[removed(index, block)] * 6)
        for prompt in prompts:
            for salt in (None, "pepper"):
                assert predicted(vllm_cache, prompt, salt) == cache.hit(prompt, salt)


@pytest.mark.parametrize("windowed", [WINDOW, Group(None, 16)], ids=["described", "undescribed"])
@pytest.mark.parametrize("window_first", [True, False])
def test_a_windows_null_blocks_neither_clear_nor_cut_the_index(windowed, window_first):
    sparse = stored(1, windowed, PROMPT, kept=range(208, 321, 16))
    assert (len(sparse["token_ids"]), len(sparse["block_hashes"])) == (320, 8)
    vllm_cache = VllmCache()
    for event in [stored(0, FULL, PROMPT), sparse][:: -1 if window_first else 1]:
        send(vllm_cache, event)
    assert (predicted(vllm_cache, PROMPT), len(vllm_cache)) == (320, 20)
    assert predicted(vllm_cache, PROMPT[:160]) == 0, "the window's blocks there were never kept"
    assert predicted(send(vllm_cache, removed(0, digest(PROMPT[:16]))), PROMPT) == 0


def test_a_model_of_windows_alone_resumes_after_its_null_blocks():
    vllm_cache = send(VllmCache(), stored(0, WINDOW, PROMPT, kept=range(208, 321, 16)))
    assert (predicted(vllm_cache, PROMPT), predicted(vllm_cache, PROMPT[:304])) == (320, 0)


def test_a_removal_is_of_one_group():
    vllm_cache = send(VllmCache(), stored(0, FULL, PROMPT), stored(1, WINDOW, PROMPT))
    send(vllm_cache, removed(1, digest(PROMPT[:16])), removed(7, digest(PROMPT)))
    assert predicted(vllm_cache, PROMPT) == 320
    assert predicted(send(vllm_cache, removed(1, digest(PROMPT))), PROMPT) == 304


def test_a_block_lasts_until_its_last_copy_goes_and_reuse_makes_no_copy():
    first, copy = stored(0, FULL, PROMPT), stored(0, FULL, PROMPT, start=304)
    vllm_cache = send(VllmCache(), first, copy, first)
    assert predicted(send(vllm_cache, removed(0, digest(PROMPT))), PROMPT) == 320
    assert predicted(send(vllm_cache, removed(0, digest(PROMPT))), PROMPT) == 304


def test_blocks_that_differ_only_in_their_lookahead_hold_one_prefix():
    def looking_at(token):
        return stored(0, FULL, PROMPT[:16], block_hashes=[token], lookahead_token_ids=[[token]])

    vllm_cache = send(VllmCache(), looking_at(1), looking_at(2), removed(0, 1))
    assert predicted(vllm_cache, PROMPT) == 16
    assert predicted(send(vllm_cache, removed(0, 2)), PROMPT) == 0


@pytest.mark.parametrize(("size", "expected"), [(4, 304), (8, 304), (24, 288)])
def test_blocks_need_not_be_a_multiple_of_ours(size, expected):
    group = Group("full_attention", size)
    vllm_cache = send(
        VllmCache(), stored(0, group, PROMPT[:24]), stored(0, group, PROMPT[:312], 24)
    )
    assert predicted(vllm_cache, PROMPT) == expected


def test_an_entry_for_part_of_a_block_leaves_the_groups_size_alone():
    group = Group("full_attention", 64)
    partial = stored(0, FULL, PROMPT[:272], start=256)
    assert predicted(send(VllmCache(), stored(0, group, PROMPT[:256]), partial), PROMPT) == 256


@pytest.mark.parametrize("key", [["an image's hash", 3], b"a digest of embeddings"])
def test_a_block_of_an_image_does_not_pass_for_its_placeholders(key):
    event = stored(0, FULL, PROMPT[:48], extra_keys=[["pepper"], [key], None])
    assert predicted(send(VllmCache(), event), PROMPT, "pepper") == 16


def test_an_adapters_blocks_serve_only_that_adapter():
    keys = [["poet", "pepper"], ["poet"]]
    tuned = stored(0, FULL, PROMPT[:32], salt="other", lora_id=1, lora_name="poet", extra_keys=keys)
    events = stored(0, FULL, PROMPT[:16], salt="pepper"), tuned
    assert predicted(send(VllmCache(), *events), PROMPT, "pepper") == 16
    assert predicted(send(VllmCache("poet"), *events), PROMPT, "pepper") == 32
    assert predicted(send(VllmCache("judge"), *events), PROMPT, "pepper") == 0


def test_it_starts_again_beyond_its_limit():
    vllm_cache = VllmCache()
    vllm_cache.apply(wire.decode(msgpack.packb([0, [stored(0, FULL, PROMPT)]])), limit=19)
    assert len(vllm_cache) == 0
