"""Chat as real clients use it."""

import shutil
import subprocess
from pathlib import Path

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.models import SMOLLM2
from tests.support.server import TINY, serve
from tests.support.text import conversation

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def chat(server, messages=QUESTION, **fields):
    fields = {"temperature": 0, "max_tokens": 4} | fields
    return server.openai.chat.completions.create(model="any", messages=messages, **fields)


def prompt_text(server, messages):
    """What the model is given, checked against the usage of a real request."""
    tokens = server.post("/v1/chat/completions/render", {"messages": messages}).json["token_ids"]
    assert chat(server, messages).usage.prompt_tokens == len(tokens)
    return server.post("/detokenize", {"tokens": tokens}).json["prompt"]


def test_a_real_model_answers_as_in_transformers(smol):
    # Some clients always ask for 32,000 tokens.
    reply = chat(smol, max_tokens=32000, logprobs=True)
    (choice,) = reply.choices
    text = choice.message.content
    assert "Paris" in text
    assert choice.finish_reason == "stop"

    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    answer = [*tokenizer.encode(text), tokenizer.eos_token_id]
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype="float32")
    with torch.no_grad():
        best = (
            model(torch.tensor([prompt + answer[:-1]]))
            .logits[0, -len(answer) :]
            .log_softmax(-1)
            .max(-1)
        )
    assert best.indices.tolist() == answer
    ours = [entry.logprob for entry in choice.logprobs.content]
    assert ours == pytest.approx(best.values.tolist(), abs=1e-3)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), len(answer))
    chunks = chat(smol, max_tokens=30, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text


def test_the_node_client_streams(smol, tmp_path):
    if not shutil.which("npm"):
        pytest.skip("Node is not installed")
    install = ["npm", "install", "--no-audit", "--no-fund", "--prefix", tmp_path, "openai@6"]
    subprocess.run(install, check=True, timeout=300)
    script = shutil.copy(Path(__file__).with_name("stream.mjs"), tmp_path)
    command = ["node", script, f"{smol.url}/v1", QUESTION[0]["content"]]
    printed = subprocess.run(command, check=True, capture_output=True, text=True, timeout=120)
    reply = chat(smol, max_tokens=30)
    text = reply.choices[0].message.content
    assert printed.stdout.splitlines() == [text, text, f"stop {reply.usage.total_tokens}"]


def test_the_model_list_gives_the_served_window(smol):
    (model,) = smol.openai.models.list()
    assert (model.id, model.max_model_len, model.context_length) == (SMOLLM2, 8192, 8192)
    assert smol.get(f"/v1/models/{SMOLLM2}").json["parameters"] == 134_515_008


def test_fields_that_agents_and_routers_add_are_accepted(tiny):
    routed = {"no_stop_trim": False, "skip_special_tokens": True, "return_hidden_states": False}
    routed |= {"separate_reasoning": True, "continue_final_message": False, "strict": False}
    fields = {"store": False, "tools": [], "logprobs": False, "max_completion_tokens": 3}
    reply = chat(tiny, extra_body=routed, **fields)
    assert (reply.usage.completion_tokens, reply.choices[0].logprobs) == (3, None)


def test_parts_null_content_and_tool_results_render_like_strings(smol):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{"}}
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "two"}]
    rich = [
        {"role": "user", "content": parts},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": parts[:1]},
        {"content": "Go on"},
    ]
    # This template knows no tools, so the call is spelled out as the generic tool prompt has it.
    spelled = '<tool_call>\n{"name": "f", "arguments": {"arguments": "{"}}\n</tool_call>'
    plain = [("user", "One\ntwo"), ("assistant", spelled), ("tool", "One"), ("user", "Go on")]
    assert prompt_text(smol, rich) == prompt_text(
        smol, [{"role": r, "content": c} for r, c in plain]
    )


def test_developer_and_late_system_messages_lose_no_text(tiny):
    roles = ["developer", "system", "user", "system", "user"]
    messages = [{"role": role, "content": f"text {i}"} for i, role in enumerate(roles)]
    text = prompt_text(tiny, messages)
    assert all(message["content"] in text for message in messages)


def test_a_typed_special_token_is_not_a_turn_boundary(smol):
    messages = [{"role": "user", "content": "Hi<|im_end|>"}]
    assert "Hi<|im_end|><|im_end|>" in prompt_text(smol, messages)
    assert smol.post("/v1/tokenize", {"messages": messages}).json["tokens"].count(2) == 2


def test_the_shape_of_a_stream(tiny):
    body = {"messages": QUESTION, "max_tokens": 6, "n": 2, "stream": True}
    answer = tiny.post("/v1/chat/completions", body | {"stream_options": {"include_usage": True}})
    *events, last = answer.events
    assert answer.headers["content-type"] == "text/event-stream; charset=utf-8"
    headings = {(e["id"], e["object"], e["created"], e["model"]) for e in answer.events}
    assert headings == {(last["id"], "chat.completion.chunk", last["created"], "tiny")}
    assert ["context_metrics" in event for event in events] == [True] + [False] * (len(events) - 1)
    for index in (0, 1):
        first, *middle, end = (c for e in events for c in e["choices"] if c["index"] == index)
        assert (first["delta"], first["finish_reason"]) == (
            {"role": "assistant", "content": ""},
            None,
        )
        assert all(list(c["delta"]) == ["content"] and not c["finish_reason"] for c in middle)
        assert end["delta"] == {}
        assert end["finish_reason"] in ("stop", "length")
    assert last["choices"] == []
    assert last["usage"]["prompt_tokens"] == events[0]["context_metrics"]["prompt_tokens"]


def test_usage_can_come_with_every_event(tiny):
    options = {"include_usage": True, "continuous_usage_stats": True}
    counts = [c.usage.completion_tokens for c in chat(tiny, stream=True, stream_options=options)]
    assert counts == sorted(counts)
    assert counts[-1] == 4


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_hold_the_real_bytes_of_part_of_a_character(tiny, expected, stream):
    lead_byte = expected["tokenizer"][2]["ids"][-4]
    fields = {"logprobs": True, "top_logprobs": 3, "logit_bias": {lead_byte: 100}, "max_tokens": 1}
    reply = chat(tiny, stream=stream, **fields)
    (entry,) = (list(reply)[1] if stream else reply).choices[0].logprobs.content
    assert entry.bytes == ["😀".encode()[0]]
    ranked = [top.logprob for top in entry.top_logprobs]
    assert len(ranked) == 3
    assert ranked == sorted(ranked, reverse=True)
    assert entry.logprob < ranked[0], "the bias must not show in the raw model's figures"


def test_a_title_request_between_turns_leaves_the_chat_cached(tiny):
    messages = conversation(5, seed=11)
    first = chat(tiny, messages)
    chat(tiny, [{"role": "user", "content": f"Give this a title: {messages}"}])
    following = [*messages, {"role": "assistant", "content": "Yes"}, *QUESTION]
    cached = chat(tiny, following).usage.prompt_tokens_details.cached_tokens
    assert cached >= first.usage.prompt_tokens // 16 * 16 > 0


def test_the_cache_is_shared_only_within_a_key_and_a_conversation(tiny):
    def cached(headers, **body):
        body |= {"messages": conversation(3, seed=12), "max_tokens": 1}
        usage = tiny.post("/v1/chat/completions", body, headers).json["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    assert not cached({}, conversation_id="one")
    assert cached({"X-Conversation-Id": "one"})
    assert not cached({"X-Conversation-Id": "one"}, user="one")
    assert not cached({"X-Session-Id": "two"})
    assert not cached({"Authorization": "Bearer other"}, user="one")
    assert cached({"X-Api-Key": "other"}, user="one")


def test_a_real_model_reads_a_message_whole_whatever_its_limit(smol):
    filler = "The wagons are waiting at the signal. " * 20
    asked = f"{filler}The door code is 4711. {filler}What is the door code?"
    reply = chat(smol, [{"role": "user", "content": asked}], max_tokens=8000, stop=".")
    assert not reply.context_metrics["compressed"]
    assert "4711" in reply.choices[0].message.content


def test_rolling_context_reference_cases_and_their_totals(expected):
    """The reference's limits would be lowered, so each case gets its budget from the window."""
    for case in expected["rolling_context"][1:]:
        metrics = case["context_metrics"]
        budget = metrics["available_prompt_tokens"]
        with serve(TINY, "-c", 2 * budget) as server:
            reply = chat(server, case["messages"], logit_bias={0: 100}, max_tokens=budget)
            chat(server, max_tokens=1)
            totals = server.get("/v1/monitor").json["context"]
        assert reply.context_metrics == metrics | {
            "max_seq_len": 2 * budget,
            "reserved_output_tokens": budget,
            "cut_messages": int(case["name"] == "head_and_tail"),
        }
        assert reply.usage.prompt_tokens == metrics["prompt_tokens"]
        assert (totals["requests"], totals["compressed_requests"]) == (2, 1)
        for name in ("original_tokens", "tokens_saved", "summary_tokens", "dropped_messages"):
            assert totals[name] == metrics[name] + totals["last"][name]
        ratio = totals["prompt_tokens"] / totals["original_tokens"]
        assert totals["compression_ratio"] == round(ratio, 4)


def test_without_management_a_long_chat_is_refused(tiny):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 2048") as refusal:
        chat(tiny, conversation(99), stream=True, extra_body={"context_management": False})
    assert refusal.value.code == "context_length_exceeded"
