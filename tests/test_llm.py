import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from itertools import islice

import pytest

from shunter import LLM, SamplingParams
from shunter.errors import EngineError, RequestError
from shunter.generation import run_together
from tests.support.server import GREEDY, TINY, wait_for

EXPECTED = json.loads((TINY / "expected.json").read_text())


@pytest.fixture(scope="module")
def llm():
    with LLM(TINY, dtype="float32") as model:
        yield model


def test_reference_continuations_from_text_and_ids(llm):
    for case in EXPECTED["cases"].values():
        params = SamplingParams(max_tokens=len(case["greedy_ids"]), **GREEDY)
        for result in llm.generate([case["prompt"], case["prompt_ids"]], params):
            assert result.prompt_token_ids == case["prompt_ids"]
            assert (result.text, result.outputs[0].token_ids) == (
                case["greedy_text"],
                case["greedy_ids"],
            )
            assert result.outputs[0].finish_reason == case["finish_reason"]


def test_more_prompts_than_the_queue_holds_keep_their_order(llm):
    cases = [EXPECTED["cases"][name] for name in ("one_token", "short")] * 300
    results = llm.generate(
        [case["prompt"] for case in cases], SamplingParams(max_tokens=1, n=2, **GREEDY)
    )
    tokens = [[output.token_ids for output in result.outputs] for result in results]
    assert tokens == [[case["greedy_ids"][:1]] * 2 for case in cases]


def test_a_stop_string_ends_tokens_and_logprobs_at_its_match(llm):
    case = EXPECTED["cases"]["short"]
    (result,) = llm.generate(case["prompt"], SamplingParams(stop="trad", logprobs=1, **GREEDY))
    (output,) = result.outputs
    assert output.token_ids == [score.token for score in output.logprobs] == case["greedy_ids"][:6]
    assert output.text == case["greedy_text"].partition("trad")[0]


def test_chat_uses_the_template_and_the_rolling_context(llm):
    case = EXPECTED["chat"][1]
    assert (
        llm.chat(case["messages"], SamplingParams(max_tokens=1)).prompt_token_ids
        == case["prompt_ids"]
    )
    case = EXPECTED["rolling_context"][1]
    budget = case["context_metrics"]["available_prompt_tokens"]
    params = SamplingParams(max_tokens=budget, logit_bias={0: 100})
    with LLM(TINY, max_model_len=2 * budget) as small:
        assert small.chat(case["messages"], params).context.summarized_messages == 5


def test_mistakes_are_named(llm):
    with pytest.raises(ValueError, match="temprature"):
        SamplingParams(temprature=0)
    with pytest.raises(ValueError, match="quantization"):
        LLM(TINY, quantization="int3")
    with pytest.raises(TypeError, match="quantisation"):
        LLM(TINY, quantisation="int8")
    with pytest.raises(TypeError, match="chat_template"):
        LLM(TINY, chat_template=TINY / "chat_template.jinja")
    with pytest.raises(RequestError, match="maximum context length"):
        llm.generate("d", SamplingParams(max_tokens=2048))


ONE = SamplingParams(max_tokens=1, **GREEDY)


@pytest.mark.parametrize(
    ("method", "arguments", "error", "words"),
    [
        ("generate", [None], TypeError, "prompts must be"),
        ("generate", [{"prompt": "d"}], TypeError, "prompts must be"),
        ("generate", [{"d", "e"}], TypeError, "prompts must be"),
        ("generate", [b"d"], TypeError, "prompts must be"),
        ("generate", ["d", {}], TypeError, "params must be"),
        ("generate", [[[1.5]]], RequestError, "prompt.0"),
        ("generate", [[{5, "x"}]], RequestError, "prompt"),
        ("generate", ["\ud800"], RequestError, "lone surrogate"),
        ("generate", ["d", {"max_tokens": 1}], TypeError, "params must be"),
        ("generate", ["d", ONE.model_copy(update={"top_p": "high"})], RequestError, "top_p"),
        ("generate", ["d", ONE.model_copy(update={"n": 0})], RequestError, "^n: "),
        ("generate", ["d", SamplingParams(guided_json={"a": {1}})], RequestError, "guided_json"),
        ("chat", ["Hello"], RequestError, "messages"),
        ("chat", [iter([5])], RequestError, "messages.0"),
        ("chat", [[{"content": "\ud800"}]], RequestError, "lone surrogate"),
        ("chat", [[{"content": "d"}], 5], TypeError, "params must be"),
    ],
)
def test_a_value_of_the_wrong_type_is_named_and_harms_nothing(llm, method, arguments, error, words):
    with pytest.raises(error, match=words):
        getattr(llm, method)(*arguments)
    assert llm.generate("d", ONE)[0].text == "erry"


def test_a_closed_model_says_so():
    with LLM(TINY) as model:
        pass
    with pytest.raises(EngineError, match="closed"):
        model.generate("d")


def test_prompts_can_be_a_tuple(llm):
    assert [result.text for result in llm.generate(("d", "d"), ONE)] == ["erry"] * 2


def test_parameters_that_are_dumped_and_rebuilt_still_take_the_models_defaults(llm):
    params = SamplingParams(seed=1, max_tokens=8)
    rebuilt = SamplingParams(**params.model_dump(by_alias=True))
    assert llm.generate("d", rebuilt)[0].outputs == llm.generate("d", params)[0].outputs


def test_each_prompt_can_have_parameters_of_its_own(llm):
    prompts = ["sea", "d", "sea", "sea", "sea"]
    params = [
        SamplingParams(max_tokens=9, seed=1),
        SamplingParams(max_tokens=6, seed=1, guided_regex="[0-9]+"),
        SamplingParams(max_tokens=3, seed=2, n=2, logprobs=1),
        SamplingParams(max_tokens=9, seed=1),
        SamplingParams(max_tokens=9, seed=1, temperature=1, top_k=0),  # Not this model's defaults.
    ]
    results = llm.generate(prompts, params)
    assert results == [llm.generate(*pair)[0] for pair in zip(prompts, params, strict=True)]
    assert results[1].text.isdecimal() and len(results[2].outputs) == 2
    with pytest.raises(ValueError, match="5 items, one for each, not 3"):
        llm.generate(prompts, params[:3])


def test_many_conversations_get_the_answers_that_they_get_alone(llm):
    conversations = [case["messages"] for case in EXPECTED["chat"]]
    params = SamplingParams(max_tokens=8, seed=3)
    results = llm.chat(conversations, params)
    assert results == [llm.chat(each, params) for each in conversations]
    assert [r.prompt_token_ids for r in results] == [c["prompt_ids"] for c in EXPECTED["chat"]]
    assert llm.chat(conversations[:1], params) == results[:1]


def test_a_fault_in_a_list_is_placed_before_anything_runs(llm):
    before = llm._runtime.engine.stats().finished
    with pytest.raises(RequestError, match=r"^Prompt 1: messages\.0\.role"):
        llm.chat([[{"content": "d"}], [{"role": "poet"}]])
    with pytest.raises(RequestError, match=r"^Prompt 200: prompt must not be blank"):
        llm.generate(["d"] * 200 + [" "])
    with pytest.raises(RequestError, match=r"^Prompt 200: guided_regex"):
        llm.generate([[5]] * 200 + [[6]], [ONE] * 200 + [SamplingParams(guided_regex="(")])
    with pytest.raises(RequestError, match=r"^Prompt 200: prompt has a token id outside"):
        llm.generate([[5]] * 200 + [[99_999]], ONE)
    with pytest.raises(RequestError, match=r"^Prompt 200: logit_bias has a token id outside"):
        llm.generate([[5]] * 200 + [[6]], [ONE] * 200 + [SamplingParams(logit_bias={99_999: 1})])
    assert llm._runtime.engine.stats().finished == before
    with pytest.raises(TypeError, match="'tool'"):
        llm.chat([{"content": "d"}], tool=[])
    with pytest.raises(TypeError, match="tools is for a conversation"):
        llm.stream("d", tools=[])


def test_a_call_waits_its_turn_however_much_other_calls_have_queued(llm):
    endless = llm.stream("sea", SamplingParams(max_tokens=2000, ignore_eos=True, n=128))
    next(endless)
    with ThreadPoolExecutor(9) as threads:
        params = SamplingParams(max_tokens=1, n=128, **GREEDY)
        calls = [threads.submit(llm.generate, "d", params) for _ in range(9)]
        stats = llm._runtime.engine.stats
        wait_for(lambda: stats().waiting > 9 * 128 or any(call.done() for call in calls))
        endless.close()
    assert [call.result()[0].text for call in calls] == ["erry"] * 9


def test_a_long_answer_holds_up_no_other_prompts(llm):
    prompt = llm._completer.read_raw("sea", SamplingParams(max_tokens=2000)).prompt
    continuing = llm._completer.generator.continuing
    long = continuing([prompt], SamplingParams(ignore_eos=True, n=8))
    short = [continuing([replace(prompt, max_tokens=1)], ONE) for _ in range(20)]
    with closing(run_together([long, *short], sequences=10)) as finished:
        assert set(islice(finished, 20)) == set(short)
    wait_for(lambda: not llm._runtime.engine.stats().running)


def test_a_call_of_a_tool_can_be_answered_in_the_next_turn(llm):
    city = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": city}}]
    messages = [{"role": "user", "content": "Is it cold?"}]
    forced = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    result = llm.chat(messages, SamplingParams(**GREEDY), **forced)
    (call,) = result.tool_calls
    assert result.outputs[0].finish_reason == "tool_calls"
    assert call["function"]["name"] == "weather"
    assert json.loads(call["function"]["arguments"]) == {"city": "Oslo"}

    *_, last = llm.stream(messages, SamplingParams(**GREEDY), **forced)
    assert last.result.tool_calls[0]["function"] == call["function"]

    messages += [result.message, {"role": "tool", "tool_call_id": call["id"], "content": "-3 C"}]
    tokens = llm.chat(messages, ONE, tools=tools).prompt_token_ids
    prompt = llm._completer.generator.prompter.tokenizer.decode(tokens)
    assert prompt.count("Oslo") == 2 and "-3 C" in prompt


@pytest.mark.parametrize("prompt", ["sea", [5, 6], [{"role": "user", "content": "sea"}]])
def test_a_stream_adds_up_to_the_whole_answer(llm, prompt):
    params = SamplingParams(max_tokens=12, seed=4, n=2, logprobs=1)
    *chunks, last = llm.stream(prompt, params)
    is_chat = isinstance(prompt[0], dict)
    assert last.result == (
        llm.chat(prompt, params) if is_chat else llm.generate([prompt], params)[0]
    )
    for index, output in enumerate(last.result.outputs):
        own = [chunk for chunk in chunks if chunk.index == index]
        assert "".join(chunk.text for chunk in own) == output.text
        assert [score for chunk in own for score in chunk.logprobs] == output.logprobs


def test_leaving_a_stream_stops_its_work(llm):
    stats = llm._runtime.engine.stats
    before = stats().generated_tokens
    for _ in llm.stream("sea", SamplingParams(max_tokens=2000, ignore_eos=True, n=32)):
        break
    wait_for(lambda: not stats().running)
    assert stats().generated_tokens - before < 32 * 1000


def test_progress_is_shown_only_if_asked_for(llm, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    llm.generate(["d"] * 3, ONE)
    assert capsys.readouterr() == ("", "")
    llm.generate(["d"] * 3, ONE, progress=True)
    out, err = capsys.readouterr()
    assert not out and "3/3" in err
