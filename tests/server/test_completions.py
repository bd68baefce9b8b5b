"""Raw completions through the `openai` package, against the reference and transformers."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from safetensors.numpy import load_file
from transformers import AutoTokenizer

from tests.support.models import SMOLLM2
from tests.support.server import GREEDY, TINY

# The package has deprecated this route, which evaluation harnesses still depend on.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


def complete(server, prompt, stream=False, **fields):
    return server.openai.completions.create(
        model="any", prompt=prompt, stream=stream, extra_body=GREEDY | fields
    )


def outcome(server, prompt, stream, **fields):
    """Text, finish reason and the number of tokens."""
    if not stream:
        reply = complete(server, prompt, **fields)
        return reply.choices[0].text, reply.choices[0].finish_reason, reply.usage.completion_tokens
    *chunks, last = complete(server, prompt, True, stream_options={"include_usage": True}, **fields)
    assert [chunk.choices[0].finish_reason for chunk in chunks[:-1]] == [None] * (len(chunks) - 1)
    text = "".join(chunk.choices[0].text for chunk in chunks)
    return text, chunks[-1].choices[0].finish_reason, last.usage.completion_tokens


both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@both_ways
def test_reference_continuations(tiny, expected, stream):
    for case in expected["cases"].values():
        count = len(case["greedy_ids"])
        limit = count + 5 * (case["finish_reason"] == "stop")
        wanted = (case["greedy_text"], case["finish_reason"], count)
        assert outcome(tiny, case["prompt"], stream, max_tokens=limit) == wanted


@both_ways
@pytest.mark.parametrize(
    ("stop", "before", "tokens"),
    [("rad6o", "rad6o", 8), ([f"never {i}" for i in range(11)] + ["trad"], "trad", 6)],
    ids=["across tokens", "the last of twelve"],
)
def test_a_stop_string_ends_text_and_usage_at_its_match(
    tiny, expected, stream, stop, before, tokens
):
    case = expected["cases"]["short"]
    text = case["greedy_text"].partition(before)[0]
    assert outcome(tiny, case["prompt"], stream, stop=stop) == (text, "stop", tokens)
    kept = outcome(tiny, case["prompt"], stream, stop=stop, include_stop_str_in_output=True)
    assert kept[0] == text + before


@both_ways
def test_half_a_stop_string_at_the_end_is_released_once(tiny, expected, stream):
    case = expected["cases"]["short"]
    wanted = (case["greedy_text"], "length", 24)
    assert outcome(tiny, case["prompt"], stream, stop=" therefore", max_tokens=24) == wanted


def test_a_long_stop_string_that_never_begins_delays_nothing(tiny):
    def pieces(**fields):
        return [c.choices[0].text for c in complete(tiny, "d", True, max_tokens=16, **fields)]

    assert pieces(stop="#" * 200) == pieces()


@both_ways
def test_ignore_eos_and_min_tokens_run_past_the_end(tiny, expected, stream):
    case = expected["cases"]["ends_with_eos"]
    past = outcome(tiny, case["prompt"], stream, ignore_eos=True, stop=None, max_tokens=64)
    assert past[1:] == ("length", 64)
    assert outcome(tiny, case["prompt"], stream, min_tokens=40, max_tokens=64)[2] > 40


def test_stop_token_ids_and_logit_bias(tiny, expected):
    ids = expected["cases"]["one_token"]["greedy_ids"]
    assert outcome(tiny, "d", False, stop_token_ids=[ids[1]]) == ("erry", "stop", 2)
    assert outcome(tiny, "d", False, logit_bias={"68": 100}, max_tokens=3)[0] == "aaa"


@pytest.mark.parametrize("skipped", [True, False])
def test_a_stop_string_can_spell_a_special_token(tiny, skipped):
    fields = {"logit_bias": {"3": 100}, "max_tokens": 3, "skip_special_tokens": skipped}
    assert outcome(tiny, "d", False, stop=["<unk>"], **fields) == ("", "stop", 1)
    assert outcome(tiny, "d", False, stop=["<pad>"], **fields)[1:] == ("length", 3)


def test_lists_of_prompts_get_indexed_choices_and_no_added_tokens(tiny, expected):
    cases = [expected["cases"][name] for name in ("short", "block_aligned")]
    for key in ("prompt", "prompt_ids"):
        reply = complete(tiny, [case[key] for case in cases], max_tokens=1, n=2, logprobs=0)
        assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
        assert reply.usage.prompt_tokens == sum(len(case["prompt_ids"]) for case in cases)
        for choice in reply.choices:
            assert cases[choice.index // 2]["greedy_text"].startswith(choice.text)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt_as_the_reference_does(tiny, expected, max_tokens):
    case = expected["cases"]["block_aligned"]
    ids = case["prompt_ids"] + case["greedy_ids"][:max_tokens]
    logits = torch.tensor(load_file(TINY / "expected.safetensors")["block_aligned.logits"])
    wanted = logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]]

    choice = complete(
        tiny, case["prompt_ids"], echo=True, logprobs=1, max_tokens=max_tokens
    ).choices[0]
    scores = choice.logprobs
    assert choice.text.startswith(case["prompt"])
    assert len(scores.tokens) == len(scores.top_logprobs) == len(scores.text_offset) == len(ids)
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
    assert scores.token_logprobs[1:] == pytest.approx(wanted.tolist(), abs=1e-3)
    for token, offset in zip(scores.tokens[:32], scores.text_offset, strict=False):
        assert choice.text[offset:].startswith(token)


def test_an_echoed_likeliest_token_has_exactly_the_top_logprob(tiny, expected):
    case = expected["cases"]["short"]
    ids, start = case["prompt_ids"] + case["greedy_ids"], len(case["prompt_ids"])
    scores = complete(tiny, ids, echo=True, logprobs=1, max_tokens=1).choices[0].logprobs
    assert scores.token_logprobs[start:] == [
        max(top.values()) for top in scores.top_logprobs[start:]
    ]


def test_the_familys_defaults_apply_to_omitted_and_null_fields(tiny):
    defaults = {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1}
    defaults["max_tokens"] = 256
    request = {"prompt": "sea", "seed": 1, "ignore_eos": True}
    explicit, omitted, null = (
        tiny.post("/v1/completions", request | fields).json["choices"]
        for fields in (defaults, {}, dict.fromkeys(defaults))
    )
    assert explicit == omitted == null


def test_a_seed_repeats_and_still_samples(tiny):
    def texts(seed):
        reply = complete(tiny, "sea", temperature=1, seed=seed, n=2, max_tokens=20, ignore_eos=True)
        return [choice.text for choice in reply.choices]

    assert texts(7) == texts(7)
    assert len({*texts(7), *texts(8), *texts(None), *texts(None)}) == 8


def test_an_answer_is_identical_alone_batched_and_cached(tiny, expected):
    def answer(prompt):
        fields = {"temperature": 1, "seed": 3, "logprobs": 2, "max_tokens": 24, "user": "alike"}
        return complete(tiny, prompt, **fields)

    prompt = expected["cases"]["long"]["prompt"]
    alone = answer(prompt)
    with ThreadPoolExecutor(8) as pool:
        again = list(pool.map(answer, [prompt, "a", prompt[50:], prompt] * 2))[0::4]
    assert alone.usage.prompt_tokens_details.cached_tokens == 0
    for reply in again:
        assert reply.choices == alone.choices
        assert reply.usage.prompt_tokens == alone.usage.prompt_tokens == 251
        assert reply.usage.prompt_tokens_details.cached_tokens == 240


@both_ways
def test_an_overlong_prompt_is_refused_before_any_stream(tiny, stream):
    with pytest.raises(openai.BadRequestError) as refusal:
        complete(tiny, [5] * 2040, stream, max_tokens=9)
    assert refusal.value.code == "context_length_exceeded"
    assert refusal.value.body["message"].startswith(
        "This model's maximum context length is 2048 tokens"
    )


def test_a_character_over_several_tokens_streams_whole(smol):
    chunks = list(complete(smol, "🦜 " * 6 + "🦜", True, max_tokens=6, logprobs=0))
    assert any("bytes:" in "".join(c.choices[0].logprobs.tokens) for c in chunks[:-1])
    assert "".join(chunk.choices[0].text for chunk in chunks) == " 🦜 🦜"


def test_the_tokenizer_routes_agree_with_transformers(smol):
    theirs = AutoTokenizer.from_pretrained(SMOLLM2)
    text, messages = "Héllo <|im_end|> 123", [{"role": "user", "content": "Hi"}]
    ids = theirs.encode(text)
    assert smol.post("/tokenize", {"prompt": text, "return_token_strs": True}).json == {
        "tokens": ids,
        "count": len(ids),
        "max_model_len": 8192,
        "token_strs": theirs.convert_ids_to_tokens(ids),
    }
    assert smol.post("/detokenize", {"tokens": ids}).json == {"prompt": text, "content": text}
    assert smol.post("/v1/completions/render", {"prompt": text}).json == [{"token_ids": ids}]
    chat = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert smol.post("/tokenize", {"messages": messages}).json["tokens"] == chat
    assert (
        smol.post("/v1/chat/completions/render", {"messages": messages}).json["token_ids"] == chat
    )
    info = smol.get("/tokenizer_info").json
    assert (info["eos_token"], info["chat_template"]) == (theirs.eos_token, theirs.chat_template)
    assert smol.post("/tokenize", {"prompt": text, "model": "another"}).status == 404
