"""What the three dialects have in common, over real sockets and through the official packages."""

import pytest
from openai.types.chat import ChatCompletionMessageCustomToolCall
from tokenizers import Tokenizer

from tests.agents.clients import DIALECTS, Chat, said
from tests.agents.formats import CLOCK, FORMATS, QUESTION, TOOLS, WEATHER
from tests.agents.scripted import saying, serve_scripted
from tests.support.models import CONFIGS, VOCAB_SIZE, tiny_model, write_model

every_dialect = pytest.mark.parametrize("dialect", DIALECTS)
both_ways = pytest.mark.parametrize("stream", [False, True])

CALLS = [("weather", {"city": "Tromsø 🚂", "days": 2}), ("clock", {})]
REPLY = FORMATS["hermes"].reply("Let me think", "Looking.\n", CALLS)
CHAT = "/v1/chat/completions"


def ask(dialect, server, script, history=QUESTION, **options):
    return dialect.ask(server, history, [WEATHER, CLOCK], **saying(script), **options)


@every_dialect
@both_ways
def test_reasoning_text_and_two_calls(scripted, dialect, stream):
    turn = ask(dialect, scripted, REPLY, stream=stream)
    assert said(turn) == ("Let me think", "Looking.", CALLS, "tool_calls")
    assert len(set(turn.ids)) == 2


@every_dialect
@both_ways
@pytest.mark.parametrize(("kept", "calls"), [("<tool_", []), ('{"ci', [("weather", {})])])
def test_a_limit_inside_a_call_shows_no_markup(scripted, dialect, stream, kept, calls):
    head = REPLY[: REPLY.index(kept) + len(kept)]
    limit = scripted.post("/tokenize", {"prompt": head}).json["count"]
    turn = ask(dialect, scripted, REPLY, stream=stream, limit=limit)
    assert (turn.text.rstrip(), turn.calls, turn.ending) == ("Looking.", calls, "length")


def test_a_replayed_turn_makes_the_same_prompt_in_every_dialect(scripted):
    def prompt_tokens(dialect):
        turn = ask(dialect, scripted, REPLY, stream=False)
        history = [*QUESTION, *turn.replay, *dialect.results(turn.ids, "Snow")]
        before = counted()
        ask(dialect, scripted, "Ok", history, stream=False)
        return counted() - before

    def counted():
        lines = scripted.get("/metrics").text.splitlines()
        (line,) = (line for line in lines if line.startswith("vllm:prompt_tokens_total"))
        return float(line.split()[-1])

    assert len({prompt_tokens(dialect) for dialect in DIALECTS}) == 1


@every_dialect
def test_a_random_model_is_made_to_call(scripted, dialect):
    silent = {"chat_template_kwargs": {"enable_thinking": False}, "seed": 1}
    turn = dialect.ask(scripted, QUESTION, [CLOCK], stream=True, required=True, extra_body=silent)
    assert (turn.text, turn.calls[0]) == ("", ("clock", {}))


def test_streamed_calls_are_indexed_and_named_once(scripted):
    body = {"messages": QUESTION, "tools": TOOLS, "stream": True, "n": 2, "logprobs": True}
    body |= saying(REPLY)["extra_body"]
    choices = [event["choices"][0] for event in scripted.post(CHAT, body).events]
    tokens = scripted.post("/tokenize", {"prompt": REPLY}).json["count"]
    for index in range(2):
        own = [choice for choice in choices if choice["index"] == index]
        calls = [call for choice in own for call in choice["delta"].get("tool_calls", ())]
        assert [call["index"] for call in calls] == sorted(call["index"] for call in calls)
        heads = [call for call in calls if "id" in call or "name" in call["function"]]
        assert [(c["index"], c["function"]["name"]) for c in heads] == [
            (0, "weather"),
            (1, "clock"),
        ]
        assert len(calls) > 4
        assert [c["finish_reason"] for c in own if c["finish_reason"]] == ["tool_calls"]
        assert sum(len(c["logprobs"]["content"]) for c in own if c["logprobs"]) == tokens + 1


def test_reasoning_has_both_its_names_and_a_call_has_no_content(scripted):
    script = FORMATS["hermes"].reply("a", calls=CALLS[1:])
    body = {"messages": QUESTION, "tools": TOOLS, **saying(script)["extra_body"]}
    message = scripted.post(CHAT, body).json["choices"][0]["message"]
    assert (message["reasoning"], message["reasoning_content"]) == ("a", "a")
    assert message["content"] is None


def test_harmony_reads_special_tokens_and_ends_at_its_call_token(tmp_path):
    harmony = FORMATS["harmony"]
    config = CONFIGS["gpt-oss"] | {"vocab_size": VOCAB_SIZE + 32}
    folder = write_model(config, tmp_path / "model")
    tokenizer = Tokenizer.from_file(str(tiny_model("llama") / "tokenizer.json"))
    tokenizer.add_special_tokens(list(harmony.special))
    tokenizer.save(str(folder / "tokenizer.json"))
    script = harmony.reply("hm", calls=CALLS[:1]) + "<|call|>" + harmony.reply("more", "text")
    with serve_scripted(folder, harmony.template, tmp_path) as server:
        assert said(ask(Chat, server, script, stream=True)) == ("hm", "", CALLS[:1], "tool_calls")


@every_dialect
@both_ways
def test_stop_strings_end_the_answer_and_not_a_thought_or_a_call(scripted, dialect, stream):
    def ask_until(stop, script):
        extra_body = saying(script)["extra_body"] | {"stop": [stop]}
        return dialect.ask(scripted, QUESTION, [WEATHER], stream=stream, extra_body=extra_body)

    reply = FORMATS["hermes"].reply
    turn = ask_until("France", reply("Think of France.", "Paris is in France, yes."))
    assert (turn.reasoning, turn.text) == ("Think of France.", "Paris is in ")
    calls = [("weather", {"city": "France"})]
    turn = ask_until("France", reply("Hm", "Fran", calls))
    assert said(turn) == ("Hm", "Fran", calls, "tool_calls")
    assert ask_until("\n", reply("One\ntwo", "Three\nfour")).text == "Three"


@both_ways
def test_a_chats_custom_tool_takes_free_text(scripted, stream):
    script = FORMATS["hermes"].calls([("patch", {"input": '+ "a"\n'}), ("clock", {})] * 2)
    body = {"messages": QUESTION, "stream": stream, **saying(script)["extra_body"]}
    body["tools"] = [{"type": "custom", "custom": {"name": "patch"}}, TOOLS[1]]
    answer = scripted.post(CHAT, body)
    if stream:
        deltas = [event["choices"][0]["delta"] for event in answer.events]
        calls = [call for delta in deltas for call in delta.get("tool_calls", ()) if "id" in call]
        assert [call.pop("index") for call in calls] == [0, 1, 2, 3]
    else:
        calls = answer.json["choices"][0]["message"]["tool_calls"]
    assert [call["type"] for call in calls] == ["custom", "function"] * 2
    for call in calls[::2]:
        custom = ChatCompletionMessageCustomToolCall.model_validate(call).custom
        assert (custom.name, custom.input) == ("patch", '+ "a"\n')


def test_a_chats_custom_tool_can_be_forced(scripted):
    body = {"messages": QUESTION, "max_tokens": 80, "enable_thinking": False, "seed": 1}
    body["tools"] = [{"type": "custom", "custom": {"name": "patch"}}, *TOOLS]
    body["tool_choice"] = {"type": "custom", "custom": {"name": "patch"}}
    (call,) = scripted.post(CHAT, body).json["choices"][0]["message"]["tool_calls"]
    assert call["custom"]["name"] == "patch"


@pytest.mark.parametrize("shape", [{}, {"guided_regex": "Yes"}])
def test_a_thought_is_closed_at_its_budget_and_the_answer_follows(tmp_path, shape):
    template = FORMATS["xml"].template  # Its prompt opens the thought.
    with serve_scripted(tiny_model("llama"), template, tmp_path, "--reasoning-budget", 9) as server:
        (letter,) = server.post("/tokenize", {"prompt": "a"}).json["tokens"]
        body = {"messages": QUESTION, "max_tokens": 40, "logit_bias": {letter: 100}, **shape}

        def thought_and_answer(**fields):
            message = server.post(CHAT, body | fields).json["choices"][0]["message"]
            return message["reasoning"], message["content"][:3]

        answer = "Yes" if shape else "aaa"
        assert thought_and_answer() == ("a" * 9, answer)
        assert thought_and_answer(thinking_token_budget=-1) == ("a" * 40, "")
        assert thought_and_answer(thinking_token_budget=7) == ("a" * 7, answer)
        assert thought_and_answer(reasoning_budget_tokens=7) == ("a" * 7, answer)
        thinking = {"type": "enabled", "budget_tokens": 7}
        thought, text = server.post("/v1/messages", body | {"thinking": thinking}).json["content"]
        assert (thought["thinking"], text["text"][:3]) == ("a" * 7, answer)
