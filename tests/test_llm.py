import json

import pytest

from shunter import LLM, SamplingParams
from shunter.errors import EngineError, RequestError
from tests.support.server import GREEDY, TINY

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
