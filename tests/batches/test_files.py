"""What a run makes of its two files, with one model for all the runs."""

import json
import os
from contextlib import closing, contextmanager

import numpy as np
import pytest
from safetensors.numpy import save_file

from shunter import LLM, batches, runtime
from shunter.batches import inputs
from shunter.chat import ChatSettings
from shunter.cli.requests import RequestDefaults
from shunter.cli.services import open_service
from shunter.errors import EngineError, ShunterError
from shunter.settings import Settings
from tests.batches.support import CHAT, RAW, jsonl, read, request, texts
from tests.support.encoders import tiny_encoder
from tests.support.models import CONFIGS, tiny_model
from tests.support.server import TINY

SEEDED = [request(name, prompt=f"café\u2028{name}", max_tokens=4, seed=1) for name in ("é", "b", 3)]


@contextmanager
def serving(model=TINY, **settings):
    loaded = runtime.start(Settings(str(model), **settings))
    with closing(loaded.engine):
        yield open_service(loaded, ChatSettings(), RequestDefaults(), None)


@pytest.fixture(scope="module")
def service():
    with serving() as opened:
        yield opened


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def run(service, out):
    def run(content, service=service):
        content = jsonl(content) if isinstance(content, list) else content
        source = out.with_name("in.jsonl")
        source.write_bytes(content if isinstance(content, bytes) else content.encode())
        with batches.open_batch(source, out) as batch:
            batches.run(batch, service)
        return read(out)

    return run


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("\n", "\n \t\n\n\ufeff"),
        lambda text: text.rstrip(),
        lambda text: "\n".join(json.dumps(line, separators=(" , ", " : ")) for line in SEEDED),
    ],
)
def test_a_file_saved_another_way_is_the_same_batch(run, out, saved):
    clean = run(SEEDED)
    assert run(saved(jsonl(SEEDED))) == clean
    out.unlink()
    assert texts(run(saved(jsonl(SEEDED)))) == texts(clean)


def test_each_bad_line_gets_its_own_error_in_its_place(run, monkeypatch):
    monkeypatch.setattr(inputs, "MAX_LINE_LENGTH", 20_000)
    lines = {
        b'{"custom_id": "cut", "url": "/v1/co': (None, "invalid_json", "end of data"),
        b'{"custom_id": "half", "body": "\\ud83d"}': (None, "invalid_json", "surrogate"),
        b"[1]": (None, "invalid_request_error", "Expected `object`"),
        b'{"url": "/v1/completions", "body": {}}': (None, "invalid_request_error", "custom_id"),
        b'{"custom_id": "a", "body": {}}': ("a", "invalid_request_error", "`url`"),
        b'{"custom_id": "b", "url": "/", "body": "\xe9"}': ("b", "invalid_encoding", "UTF-8"),
        b'{"custom_id": "c", "body": ' + b"[" * 9000 + b"]" * 9000: (None, "invalid_json", ""),
        b" " * 30_000 + b"{}": (None, "request_too_large", "limit"),
    }
    requests = [
        (request("good"), None, "duplicate_custom_id", "'good'"),
        (request("good") | {"method": "GET"}, None, "duplicate_custom_id", "'good'"),
        (request("d") | {"method": "GET"}, "d", "invalid_request_error", "method"),
        (request("d"), None, "duplicate_custom_id", "'d'"),
        (request("e") | {"body": "text"}, "e", "invalid_json", "must be a JSON object"),
        (request("f", prompt="d", stream=True), "f", "invalid_request_error", "cannot stream"),
        (request("g", "/v1/v1/completions"), "g", "not_found", "The route is /v1/completions"),
        (request("h", prompt="d", max_tokens=9999), "h", "context_length_exceeded", "2048"),
        (request("i", "/v1/messages", messages=5), "i", "invalid_request_error", "messages"),
    ]
    lines |= {json.dumps(line).encode(): expected for line, *expected in requests}
    good = [json.dumps(request(name)).encode() for name in ("good", "last")]
    first, *failures, last = run(b"\n".join([good[0], b"", *lines, good[1]]))
    assert first["error"] is last["error"] is None
    for number, (record, expected) in enumerate(zip(failures, lines.values(), strict=True), 3):
        error, (custom_id, code, words) = record["error"], expected
        assert (record["custom_id"], error["code"], error["line"]) == (custom_id, code, number)
        assert words in error["message"]
    assert failures[-2]["response"]["status_code"] == 400


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("\n", "It is empty"),
        (json.dumps(SEEDED, indent=1), "Line 1: "),
        ([{"prompt": "d"}], "missing required field `custom_id`"),
        ((TINY / "model.safetensors").read_bytes(), "Line 1: "),
    ],
    ids=["empty", "array", "bodies", "binary"],
)
def test_a_file_of_another_kind_is_refused_and_no_output_is_made(run, out, content, cause):
    with pytest.raises(ShunterError, match=f"is not a batch.*{cause}"):
        run(content)
    assert not out.exists()


def test_a_run_resumes_from_an_output_that_is_cut_anywhere(run, out):
    lines = [request(name) for name in "abc"]
    run(lines)
    whole = out.read_bytes()
    first, second, _ = whole.splitlines(keepends=True)
    cuts = [0, 1, 12, 40, len(first) - 2, len(first) - 1, len(first), len(first + second) - 9]
    for cut, zeros in [*((cut, 0) for cut in cuts), (len(first), 99), (len(first) + 30, 99)]:
        out.write_bytes(whole[:cut] + bytes(zeros))
        assert [record["custom_id"] for record in run(lines)] == ["a", "b", "c"]
        # An answer that was made again has another id.
        assert out.read_bytes().startswith(first) == (cut >= len(first) - 1)


def test_lines_that_are_added_or_mended_are_run_and_no_others(run, out):
    kept, failed = run([request("a"), request("b", prompt=" ")])
    out.chmod(0o600)
    added, mended, same = run([request("c"), request("b"), request("a")])
    assert failed["error"] and not mended["error"] and not added["error"] and same == kept
    assert out.stat().st_mode & 0o777 == 0o600
    assert sorted(path.name for path in out.parent.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_the_sorted_output_keeps_its_owner_its_group_and_a_link_to_it(run, out):
    real, other = out.with_name("real"), out.with_name("other")
    real.touch(0o640)
    out.symlink_to(real)
    other.write_text("notes")
    out.with_name(".real.sorting").symlink_to(other)
    owners = (os.geteuid(), max([os.getegid(), *os.getgroups()])) if os.geteuid() else (4321, 4321)
    os.chown(real, *owners)
    run([request("b"), request("a")])
    status = real.stat()
    assert (status.st_uid, status.st_gid, status.st_mode & 0o777) == (*owners, 0o640)
    assert out.is_symlink() and len(read(real)) == 2 and other.read_text() == "notes"


def test_an_output_that_is_deleted_during_a_run_is_written_again(run, out, service):
    (kept,) = run([request("a")])
    with batches.open_batch(out.with_name("in.jsonl"), out) as batch:
        out.unlink()
        batches.run(batch, service)
    assert read(out) == [kept]


def test_answers_that_no_longer_fit_stop_the_run_and_are_kept(run, out, service):
    run([request("a"), request("b")])
    with out.open("a") as file:
        file.write('{"id":"batch_req_torn')
    before = out.read_bytes()
    with pytest.raises(ShunterError, match=r"line 2 .* 'b', whose request in line 1 .* changed"):
        run([request("b", prompt="edited"), request("a")])
    with pytest.raises(ShunterError, match=r"line 1 .* 'a', which the input no longer has"):
        run([request("b")])
    warmer = open_service(service.runtime, ChatSettings(), RequestDefaults(temp=2), None)
    with pytest.raises(ShunterError, match="another model or other settings"):
        run([request("a"), request("b"), request("c")], warmer)
    assert out.read_bytes() == before

    out.write_bytes(before.splitlines(keepends=True)[0] * 2)
    with pytest.raises(ShunterError, match="as an earlier line does"):
        run([request("a")])


def test_embeddings_and_reranking_have_the_bits_of_a_call_in_python(run, out):
    words = ["the sea", "no", "the sea and no"]
    with serving(tiny_encoder("bert"), pooling="mean") as embedder:
        *records, chat = run(
            [*(request(word, "/v1/embeddings", input=word) for word in words), request("raw")],
            embedder,
        )
    with LLM(tiny_encoder("bert"), pooling="mean") as llm:
        vectors = [record["response"]["body"]["data"][0]["embedding"] for record in records]
        assert np.array_equal(np.float32(vectors), llm.embed(words))
    assert "/v1/embeddings" in chat["error"]["message"]

    out.unlink()
    with serving(tiny_encoder("bert-reranker")) as reranker:
        (record,) = run([request("a", "/v1/rerank", query="sea", documents=words)], reranker)
    assert sorted(each["index"] for each in record["response"]["body"]["results"]) == [0, 1, 2]


def write_adapter(folder, seed):
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    stem, width = (
        "base_model.model.model.layers.0.self_attn.o_proj",
        CONFIGS["llama"]["hidden_size"],
    )
    a, b = np.random.default_rng(seed).standard_normal((2, 2, width), np.float32)
    factors = {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b.reshape(width, 2)}
    save_file(factors, folder / "adapter_model.safetensors")


def test_a_line_picks_an_adapter_and_a_run_resumes_only_with_the_same_one(run, out):
    names, adapter = ["tuned", None, "absent"], out.with_name("adapter")
    lines = [request(str(name), prompt="sea", temperature=0, model=name) for name in names]
    options = {"model": tiny_model("llama"), "lora_modules": {"tuned": str(adapter)}}
    write_adapter(adapter, seed=1)
    with serving(**options) as adapted:
        *answers, failure = run(lines, adapted)
        assert run(lines, adapted)[:2] == answers
    assert len({text for _, text in texts(answers)}) == 2
    assert failure["error"]["code"] == "model_not_found"

    write_adapter(adapter, seed=2)
    with serving(**options) as retrained, pytest.raises(ShunterError, match="another model"):
        run(lines, retrained)


OPENAIS = {"id": "batch_req_1", "custom_id": "a", "response": None, "error": None}


@pytest.mark.parametrize("content", ["notes", "notes\n", json.dumps(OPENAIS, separators=",:")])
def test_an_output_that_holds_something_else_is_left_alone(run, out, content):
    out.write_text(content)
    with pytest.raises(ShunterError, match=r"line 1 .* not an answer that Shunter wrote"):
        run([request("a")])
    assert out.read_text() == content


def test_the_output_cannot_be_the_input_a_folder_or_another_runs(run, out):
    source = out.with_name("in.jsonl")
    out.symlink_to(source)
    with pytest.raises(ShunterError, match="is the input"):
        run([request("a")])
    assert read(source) == [request("a")]
    out.unlink()
    with batches.open_batch(source, out), pytest.raises(ShunterError, match="another run"):
        run([request("a")])
    for target, words in (out.parent, "regular file"), (out.parent / "no/out", "No such file"):
        with pytest.raises(ShunterError, match=words), batches.open_batch(source, target):
            pass


def test_a_shortened_chat_says_so(run):
    messages = [{"role": role, "content": "sea " * 500} for role in ["user", "assistant"] * 3]
    (record,) = run([request("a", CHAT, messages=messages[:-1], max_tokens=1)])
    assert "summarized_messages=" in record["response"]["shortened"]


def test_requests_are_ordered_to_share_prefixes_and_wait_when_the_queue_is_full(run):
    topics = [(f"{word} " * 60)[:160] for word in ("sea", "river", "hill", "town", "road", "field")]
    lines = [
        request(f"{number}/{topic[:3]}", RAW, prompt=f"{topic}{number}", max_tokens=1, n=2)
        for number in range(4)
        for topic in topics
    ]
    # The cache holds about one topic, and the engine takes one request at a time.
    with serving(max_model_len=192, max_kv_blocks=13, max_batch_size=2, max_queue=2) as small:
        records = run(lines, small)
    assert [record["custom_id"] for record in records] == [line["custom_id"] for line in lines]
    usages = [record["response"]["body"]["usage"] for record in records]
    misses = [usage for usage in usages if not usage["prompt_tokens_details"]["cached_tokens"]]
    assert len(misses) < 2 * len(topics)

    with pytest.raises(EngineError, match="closed"):
        run([*lines, request("late")], small)
