"""How the window is divided. Only the token-routed family cuts a message without being asked."""

import random
from os.path import commonprefix
from statistics import mean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shunter.chat import Caller, Prompter
from shunter.errors import RequestError
from shunter.tasks import TextGeneration
from tests.support.text import conversation, prose

WINDOW = 1024


@pytest.fixture(scope="module")
def small(smol_vocabulary):
    return Prompter(smol_vocabulary, TextGeneration(), WINDOW)


def fit(prompter, messages, **body):
    return prompter.read({"messages": messages, **body}, Caller(), chat=True)[0]


def with_code(words, role="user"):
    rng = random.Random(words)
    text = f"{prose(rng, words // 2)} The door code is 4711. {prose(rng, words // 2)}"
    return {"role": role, "content": text}


def shows_code(prompter, prompt):
    return "The door code is 4711." in prompter.tokenizer.decode(prompt.tokens)


@pytest.mark.parametrize(
    "switch", [{}, {"context_management": True}, {"context_management": False}]
)
def test_a_prompt_that_fits_is_read_whole_and_the_limit_is_lowered(smol, switch):
    prompt = fit(smol, [with_code(240)], max_tokens=8000, **switch)
    assert shows_code(smol, prompt)
    assert not prompt.context.compressed
    assert prompt.max_tokens == 8192 - len(prompt.tokens) < 8000


@pytest.mark.parametrize("limit", [None, 100, 1000])
def test_old_turns_stay_for_as_long_as_one_token_can_be_generated(small, limit):
    history = [*conversation(10), {"content": ""}]
    history[-1]["content"] = "1" * (WINDOW - 1 - len(fit(small, history).tokens))
    prompt = fit(small, history, max_tokens=limit)
    assert (len(prompt.tokens), prompt.max_tokens) == (WINDOW - 1, 1)


@pytest.mark.parametrize("role", ["user", "system"])
def test_the_newest_turn_and_system_text_are_cut_only_on_request(small, role):
    messages = [with_code(2000, role), *conversation(1, words=3)][: 1 + (role == "system")]
    with pytest.raises(
        RequestError, match=r'length is 1024.*"context_management": true'
    ) as refusal:
        fit(small, messages)
    assert refusal.value.code == "context_length_exceeded"
    prompt = fit(small, messages, context_management=True)
    assert not shows_code(small, prompt)
    assert (prompt.context.cut_messages, prompt.context.compressed) == (1, True)


def test_a_long_newest_turn_takes_the_room_that_was_kept_for_the_answer(small):
    prompt = fit(small, [*conversation(20), {"content": "1" * 900}])
    assert "1" * 900 in small.tokenizer.decode(prompt.tokens)
    assert prompt.context.dropped_messages == 20
    assert prompt.max_tokens == prompt.context.reserved_output_tokens == WINDOW - len(prompt.tokens)


@pytest.mark.parametrize(("limit", "reserve"), [(None, 256), (100, 100), (1000, 256)])
def test_old_turns_make_room_for_a_bounded_answer(small, limit, reserve):
    context = fit(small, conversation(99), max_tokens=limit).context
    assert context.reserved_output_tokens == reserve
    assert context.prompt_tokens <= WINDOW - reserve


def test_a_token_routed_model_lowers_only_a_limit_above_half_its_window(tiny):
    messages = [{"content": "1" * 1500}]
    assert fit(tiny, messages, max_tokens=1024).context.cut_messages == 1
    prompt = fit(tiny, messages, max_tokens=1025)
    assert not prompt.context.compressed
    assert prompt.max_tokens == 2048 - len(prompt.tokens)


def test_a_long_chat_keeps_most_of_its_window_and_of_its_prefix(smol):
    history = conversation(601)
    prompts = [fit(smol, history[:length]) for length in range(301, 601, 2)]
    assert all(prompt.context.summarized_messages for prompt in prompts)
    tokens = [prompt.tokens for prompt in prompts]
    assert mean(map(len, tokens)) > 0.6 * 8192
    shared = sum(len(commonprefix(tokens[i : i + 2])) for i in range(len(tokens) - 1))  # noqa: RUF071
    assert shared > 0.9 * sum(map(len, tokens[1:]))


@pytest.mark.parametrize(("limit", "words"), [(None, 13), (64, 24)])
def test_so_does_one_in_a_small_window(small, limit, words):
    history, known, turns = conversation(5 * WINDOW // (2 * words) | 1, words), [], []
    for length in range(1, len(history), 2):
        prompt = fit(small, history[:length], max_tokens=limit)
        if prompt.context.compressed:
            turns.append((len(prompt.tokens), len(commonprefix([known, prompt.tokens]))))  # noqa: RUF071
        known = prompt.tokens + small.tokenizer.encode(history[length]["content"])
    tokens, shared = map(sum, zip(*turns, strict=True))
    assert tokens > 0.6 * WINDOW * len(turns) and shared > 0.75 * tokens


def test_system_messages_stay_in_place_until_their_turn_goes_and_then_move_up(small):
    history = []
    for turn in range(60):
        reminder = "Speak Welsh." if turn == 3 else "Mind the gap."
        history += [{"content": f"Question {turn}?"}, {"role": "system", "content": reminder}]
        history += [{"role": "assistant", "content": f"Answer {turn}."}]
    prompt = fit(small, history[:-1])
    opening, summary, rest = small.tokenizer.decode(prompt.tokens).partition("Conversation summary")
    assert summary and (opening.count("Speak Welsh."), opening.count("Mind the gap.")) == (1, 1)
    assert "Question 58?\nsystem\nMind the gap.\nassistant\nAnswer 58." in rest


@given(st.lists(st.integers(0, 400), min_size=1, max_size=25), st.sampled_from([None, 1, 900]))
def test_what_is_kept_is_whole_and_the_newest(small, lengths, limit):
    roles = ("user", "assistant")
    messages = [
        {"role": roles[i % 2], "content": f"<{i}:{'1' * length}>"}
        for i, length in enumerate(lengths)
    ]
    prompt = fit(small, messages, max_tokens=limit)
    context, text = prompt.context, small.tokenizer.decode(prompt.tokens)
    assert all(m["content"] in text for m in messages[-context.retained_messages :])
    assert context.retained_messages >= 2 - len(messages) % 2
    assert context.compressed == (context.original_tokens >= WINDOW)
    assert context.cut_messages == 0
    assert 0 < prompt.max_tokens <= WINDOW - len(prompt.tokens)


@pytest.mark.parametrize("chat", [False, True])
def test_a_huge_prompt_is_refused_without_being_counted_to_its_end(small, chat):
    text = "many words " * 400_000
    body = {"messages": [{"content": text}]} if chat else {"prompt": text}
    with pytest.raises(RequestError, match="over 8192 for the"):
        small.read(body, Caller(), chat=chat)
