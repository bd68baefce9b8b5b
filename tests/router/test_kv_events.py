"""vLLM's KV events, both ways. The other side is written out here, from the format."""

import json
import struct
from contextlib import closing, suppress

import msgpack
import pytest
import zmq
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from shunter.engine.reports import BlocksRemoved, BlocksStored, CacheCleared
from shunter.errors import ShunterError
from shunter.kv_events import wire
from shunter.kv_events.config import parse_config
from shunter.kv_events.publisher import Publisher
from shunter.router.routing.vllm_cache import VllmCache
from tests.router.support import decision, metric, route, stand_in, statuses, wait_for_events
from tests.support.server import TINY, wait_for

END = struct.pack(">q", -1)


@pytest.fixture
def sockets():
    context = zmq.Context()
    context.setsockopt(zmq.RCVTIMEO, 30_000)
    opened = []
    yield lambda kind: opened.append(context.socket(kind)) or opened[-1]
    context.destroy(0)


def test_an_engine_publishes_vllms_frames_on_loopback(engines, sockets):
    source = engines[0].get("/kv_event_sources").json["0"]
    assert source["endpoint"].startswith("tcp://127.0.0.1:")
    live, replays = sockets(zmq.SUB), sockets(zmq.DEALER)
    live.subscribe(b"")
    live.connect(source["endpoint"])
    wait_for(lambda: engines[0].post("/v1/cache/purge") and live.poll(50))
    engines[0].post("/v1/completions", {"prompt": list(range(40, 73)), "max_tokens": 1})
    while b"BlockStored" not in (frames := live.recv_multipart())[-1]:
        pass

    topic, number, payload = frames
    _, (event,), rank = msgpack.unpackb(payload)
    assert (topic, rank, len(event.pop("block_hashes"))) == (b"", 0, 2)
    assert event == {
        "type": "BlockStored",
        "parent_block_hash": None,
        "token_ids": list(range(40, 72)),
        "block_size": 16,
        "lora_id": None,
        "medium": "GPU",
        "lora_name": None,
    }
    replays.connect(source["replay_endpoint"])
    replays.send_multipart([b"", b"nonsense"[:5]])
    replays.send_multipart([b"", number])
    assert replays.recv_multipart() == [b"", *frames]
    assert replays.recv_multipart() == [b"", b"", END, b""]


def test_a_named_endpoint_is_connected_to_as_in_vllm(sockets):
    collector = sockets(zmq.SUB)
    collector.subscribe(b"kv@")
    port = collector.bind_to_random_port("tcp://127.0.0.1")
    config = parse_config(json.dumps({"endpoint": f"tcp://127.0.0.1:{port}", "topic": "kv@pod@m"}))
    with closing(Publisher(config)) as publisher:
        wait_for(lambda: publisher.publish([CacheCleared()]) or collector.poll(20))
    assert collector.recv_multipart()[0] == b"kv@pod@m"


@pytest.mark.parametrize("text", ["{", '{"publisher": "kafka"}', '{"endpoint": "nowhere*"}'])
def test_a_bad_config_is_a_plain_error(text):
    with pytest.raises(ShunterError, match=r"kv-events-config|KV events cannot use"):
        Publisher(parse_config(text))


def test_both_encodings_are_read_and_offloaded_copies_are_not():
    tokens = list(range(16))
    events = [
        ["BlockStored", [b"\xff" * 24 + struct.pack(">Q", 7)], 6, tokens, 16, None],
        {"type": "BlockRemoved", "block_hashes": [7], "medium": "GPU", "group_idx": 0},
        ["BlockRemoved", [8], "CPU"],
        ["BlockStored", [8], None, [], 0, None, "CPU"],
        {"type": "BlockRemoved", "block_hashes": [8], "medium": "GPU", "locality": "REMOTE"},
        ["BlockRemoved", [8], None, 0, "LOCAL", "a tier"],
        {"type": "SomethingNew"},
        ["AllBlocksCleared"],
    ]
    expected = [
        wire.BlockStored(events[0][1], 6, tokens, 16, None, None, None),
        wire.BlockRemoved([7], "GPU", 0),
        wire.AllBlocksCleared(),
    ]
    assert wire.as_int(events[0][1][0]) == 7
    assert wire.decode(msgpack.packb([0.0, events])) == expected
    assert wire.decode(msgpack.packb({"ts": 0.0, "events": events})) == expected


_NUMBERS = st.integers(-(2**63), 2**64 - 1) | st.integers(0, 3)
_ANYTHING = st.recursive(
    st.none()
    | st.booleans()
    | _NUMBERS
    | st.floats()
    | st.text(max_size=3)
    | st.binary(max_size=9),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=6,
)
_TYPES = st.sampled_from(["BlockStored", "BlockRemoved", "AllBlocksCleared"])
_VALUES = _ANYTHING | st.lists(_NUMBERS, max_size=2) | st.lists(_NUMBERS, min_size=16, max_size=16)
_NAMES = ["block_hashes", "parent_block_hash", "token_ids", "medium", "extra_keys"]
_NAMES += ["block_size", "group_idx", "kv_cache_spec_kind", "kv_cache_spec_sliding_window"]
_BLOCK = {"type": "BlockStored", "block_hashes": [1], "token_ids": [5] * 32, "block_size": 16}
_EVENTS = (
    _ANYTHING
    | st.builds(lambda kind, rest: [kind, *rest], _TYPES, st.lists(_VALUES, max_size=13))
    | st.dictionaries(st.sampled_from(_NAMES), _VALUES, max_size=2).map(_BLOCK.__or__)
    | st.fixed_dictionaries({"type": _TYPES | _ANYTHING}, optional=dict.fromkeys(_NAMES, _VALUES))
)
_SOUND = wire.encode([BlocksStored([1], None, list(range(16))), BlocksRemoved([1])])[10:]


@given(
    st.lists(st.binary(max_size=40), max_size=8),
    st.lists(_EVENTS, max_size=6),
    st.lists(st.tuples(st.integers(0, len(_SOUND) - 1), st.binary(max_size=2)), max_size=20),
)
def test_garbage_is_refused_as_malformed_and_as_nothing_else(noise, events, edits):
    damaged = [b"\x93\x00" + _SOUND[:at] + new + _SOUND[at + 1 :] for at, new in edits]
    vllm_cache = VllmCache()
    for payload in [*noise, *damaged, *(msgpack.packb([0, [event]]) for event in events)]:
        with suppress(wire.MalformedEventsError):
            vllm_cache.apply(wire.decode(payload), limit=100)
        assert vllm_cache.match([1, 2, 3]) == 0


def test_the_router_follows_a_vllm_through_gaps_garbage_and_a_restart(sockets):
    tokenizer = Tokenizer.from_file(str(TINY / "tokenizer.json"))
    live, replays = sockets(zmq.XPUB), sockets(zmq.ROUTER)
    ports = [socket.bind_to_random_port("tcp://127.0.0.1") for socket in (live, replays)]
    source = {"endpoint": f"tcp://*:{ports[0]}", "replay_endpoint": f"tcp://*:{ports[1]}"}
    routes = {
        "/kv_event_sources": lambda _: {"0": source},
        "/v1/completions": lambda _: {},
        "/tokenize": lambda body: {
            "tokens": tokenizer.encode(body.get("prompt", ""), add_special_tokens=False).ids
        },
    }
    prompt = list(range(100, 197))

    def message(number, *events):
        return [struct.pack(">q", number), msgpack.packb([0.0, list(events), 0])]

    def stored(block, *rest):
        """Blocks of 32 tokens, under hashes that mean nothing to us."""
        return ["BlockStored", [block + 1], block or None, prompt[32 * block :][:32], 32, *rest]

    def serve_replay(start, *messages):
        peer, _, asked = replays.recv_multipart()
        assert asked == struct.pack(">q", start)
        for frames in (*messages, [END, b""]):
            replays.send_multipart([peer, b"", *frames])

    with stand_in(routes) as vllm, route([vllm]) as router:

        def expect(blocks, tokens, **fields):
            wait_for(lambda: statuses(router)[vllm.url]["indexed_blocks"] == blocks)
            said = decision(router.post("/v1/completions", {"prompt": prompt, **fields}))
            assert (said["cached"], said["index"]) == (str(tokens), "events")

        live.recv()
        serve_replay(0, message(0, stored(0)))
        expect(2, 32)

        live.send_multipart([b"", *message(2, stored(2))])
        serve_replay(1, message(1, stored(1)))
        expect(6, 96)
        assert metric(router, "shunter_router_event_resyncs_total", cause="gap") == 1

        live.send_multipart([b"", *message(3, ["BlockRemoved", [3]])])
        expect(4, 64)

        # A gap that cannot be filled may hide evictions.
        live.send_multipart([b"", *message(9, stored(0, None, "GPU", None, [["pepper"]]))])
        serve_replay(4)
        expect(2, 0)
        expect(2, 32, cache_salt="pepper")

        # Of 320 tokens, the window's group keeps the last 8 blocks.
        prompt = list(range(100, 421))
        hashes = list(range(1000, 1020))
        whole = ["BlockStored", hashes, None, prompt[:320], 16, None, "GPU", None, None, 1]
        windowed = ["BlockStored", hashes[12:], *whole[2:-1], 0, "sliding_window", 128]
        live.send_multipart([b"", *message(10, ["AllBlocksCleared"], windowed, whole)])
        expect(20, 320)
        live.send_multipart([b"", *message(11, ["BlockRemoved", hashes[:12], "GPU", 0])])
        live.send_multipart([b"", *message(12, ["BlockStored", [7], None, [9] * 16, *whole[4:]])])
        expect(21, 320)
        prompt = prompt[:97]

        live.send_multipart([b"", struct.pack(">q", 13), b"\xc1"])
        wait_for(lambda: statuses(router)[vllm.url]["index"] == "history")
        assert metric(router, "shunter_router_malformed_events_total") == 1

        live.close(0)
        live = sockets(zmq.XPUB)
        wait_for(lambda: rebound(live, ports[0]))
        serve_replay(0, message(0, stored(0)))
        wait_for_events(router)
        expect(2, 32)


def rebound(socket, port):
    with suppress(zmq.ZMQError):
        return socket.bind(f"tcp://127.0.0.1:{port}")
