"""Code completion over HTTP, with the bodies that llama.vim and llama.vscode send."""

import json

import pytest

from shunter import LLM, SamplingParams
from shunter.errors import RequestError
from tests.support.coders import PAD, tiny_coder
from tests.support.server import serve

CODE = {"input_prefix": "def f(x):\n", "prompt": "    y = ", "input_suffix": "\n    return y\n"}
EXTRA = [{"text": "import math\n" * 8, "time": [1, 2], "filename": "a.py"}]
EDITOR = CODE | {
    "id_slot": 0,
    "input_extra": EXTRA,
    "n_predict": 12,
    "stop": [],
    "n_indent": 0,
    "top_k": 40,
    "top_p": 0.9,
    "stream": False,
    "samplers": ["top_k", "top_p", "infill"],
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 60_000,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_coder(tmp_path_factory.mktemp("coder") / "model")


@pytest.fixture(scope="module")
def coder(model):
    with serve(model, "--max-model-len", 256) as server:
        yield server


@pytest.mark.filterwarnings("ignore:deprecated")
def test_suffix_infill_and_python_continue_the_same_prompt(coder, model):
    prefix, suffix = CODE["input_prefix"] + CODE["prompt"], CODE["input_suffix"]
    shared = {"max_tokens": 12, "temperature": 0}

    def complete(prompt, **fields):
        create = coder.openai.completions.create
        return create(model="any", prompt=prompt, **shared, **fields).choices[0].text

    expected = complete(f"<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>")
    assert expected and complete(prefix, suffix=suffix) == expected != complete(prefix, suffix="")
    assert coder.post("/infill", EDITOR | {"input_extra": []}).json["content"] == expected
    with LLM(model) as llm:
        params = SamplingParams(suffix=suffix, **shared)
        assert llm.generate(prefix, params)[0].text == expected
        with pytest.raises(RequestError, match="suffix"):
            llm.chat([{"content": "a"}], params)
        with pytest.raises(RequestError, match="echo and suffix"):
            llm.generate(prefix, SamplingParams(suffix=suffix, echo=True))


def test_an_editor_warms_the_cache_and_picks_its_fields(coder):
    empty = dict.fromkeys(CODE, "") | {"n_predict": 0, "samplers": [], "t_max_prompt_ms": 1}
    shared = EDITOR | {"cache_salt": "warm"}
    assert coder.post("/infill", shared | empty | {"response_fields": [""]}).json == {}

    fields = ["content", "timings/cache_n", "truncated", "generation_settings/n_ctx", "no/such"]
    reply = coder.post("/infill", shared | {"response_fields": fields}).json
    assert list(reply) == fields[:-1] and reply["timings/cache_n"] >= 64
    assert (reply["truncated"], reply["generation_settings/n_ctx"]) == (False, 256)
    assert coder.log.count("t_max_prompt_ms has no effect") == 1


def test_samplers_that_are_not_listed_are_off(coder):
    def content(**fields):
        return coder.post("/infill", CODE | {"n_predict": 12, "seed": 1} | fields).json["content"]

    free = content(temperature=2, top_k=0)
    assert content(temperature=2, top_k=1, samplers=["temperature"]) == free
    assert content(temperature=2, top_k=1, samplers=["top_k", "temperature"]) != free


@pytest.mark.parametrize(
    ("fields", "content", "stop_type"),
    [
        ({}, "a\n  b\n c\nd", "eos"),
        ({"n_indent": 2}, "a\n  b\n ", "limit"),
        ({"n_indent": 2, "stop": ["b"]}, "a\n  ", "word"),
        ({"t_max_predict_ms": 1e-6}, "a\n", "limit"),
        ({"n_predict": 1}, "a", "limit"),
        ({"guided_choice": None, "logit_bias": {PAD: 100}}, "", "eos"),
    ],
)
def test_an_answer_ends_alike_whole_and_streamed(coder, fields, content, stop_type):
    body = EDITOR | {"guided_choice": ["a\n  b\n c\nd"], "n_predict": 50} | fields
    reply = coder.post("/infill", body).json
    assert (reply["content"], reply["stop_type"], reply["stop"]) == (content, stop_type, True)

    lines = coder.post("/infill", body | {"stream": True}).text.splitlines()
    *pieces, last = (json.loads(line[6:]) for line in lines if line.startswith("data: "))
    assert "".join(piece["content"] for piece in pieces if not piece["stop"]) == content
    assert (last["content"], last["stop_type"], last["stop"]) == ("", stop_type, True)


def test_several_choices_are_a_list_and_a_cut_is_reported(coder):
    answer = coder.post("/infill", EDITOR | {"input_prefix": "1" * 999, "n_cmpl": 2})
    assert [(each["index"], each["truncated"]) for each in answer.json] == [(0, True), (1, True)]
    assert answer.json[0]["tokens_evaluated"] == 256 - EDITOR["n_predict"]
    assert answer.headers["x-shunter-shortened"].startswith("dropped_tokens=")


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/infill", {"input_prefix": "a"}, "input_suffix"),
        ("/infill", CODE | {"input_extra": [{"filename": "a"}]}, "input_extra.0.text"),
        ("/infill", CODE | {"samplers": ["temperature", "top_k"]}, "samplers"),
        ("/infill", CODE | {"n_probs": 3}, "n_probs"),
        ("/v1/completions", {"prompt": "a", "suffix": "b", "echo": True}, "echo and suffix"),
        ("/v1/completions", {"prompt": "a", "suffix": "1" * 999}, "maximum context length"),
        ("/v1/chat/completions", {"messages": [{"content": "a"}], "suffix": "b"}, "suffix"),
    ],
)
def test_mistakes_are_named(coder, path, body, words):
    answer = coder.post(path, body)
    assert answer.status == 400 and words in answer.json["error"]["message"]


def test_a_vocabulary_without_the_markers_says_so(tiny):
    for path, body in ("/infill", CODE), ("/v1/completions", {"prompt": "a", "suffix": "b"}):
        answer = tiny.post(path, body)
        assert answer.status == 400 and "cannot fill in the middle" in answer.text
