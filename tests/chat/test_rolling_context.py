import random
from dataclasses import asdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shunter.chat import Caller, Prompter, rolling, summary
from shunter.chat.messages import Message
from shunter.errors import RequestError
from tests.support.text import TOKEN_ROUTED, conversation, prose


def fit(prompter, messages, **body):
    return prompter.read({"messages": messages, **body}, Caller(), chat=True)[0]


def fit_budget(vocabulary, messages, budget):
    """As a token-routed model does. The limit is half the window, so it is not lowered."""
    return fit(Prompter(vocabulary, TOKEN_ROUTED, 2 * budget), messages, max_tokens=budget)


def test_prompts_and_metrics_are_the_references(tiny, tiny_vocabulary, expected):
    for case in expected["rolling_context"]:
        budget = case["context_metrics"]["available_prompt_tokens"]
        prompt = fit_budget(tiny_vocabulary, case["messages"], budget)
        assert asdict(prompt.context) == case["context_metrics"] | {
            "max_seq_len": 2 * budget,
            "reserved_output_tokens": budget,
            "cut_messages": int(case["name"] == "head_and_tail"),
        }
        assert prompt.tokens == tiny.tokenizer.encode(case["prompt"]), case["name"]


contents = st.one_of(
    st.text(max_size=20),
    st.sampled_from(["", " \n", "k", "</s>", "[…]"]),
    st.builds(prose, st.integers().map(random.Random), st.integers(1, 150)),
)
roles = st.sampled_from(["user", "user", "assistant", "assistant", "system"])
chats = st.lists(
    st.fixed_dictionaries({"role": roles, "content": contents}), min_size=1, max_size=30
)


@given(chats, st.integers(8, 900))
def test_any_chat_fits_its_budget_and_every_message_is_accounted_for(
    tiny, tiny_vocabulary, messages, budget
):
    system = sum(message["role"] == "system" for message in messages)
    dialogue = [message["role"] for message in messages if message["role"] != "system"]
    last_turn = dialogue[max((i for i, r in enumerate(dialogue) if r == "user"), default=0) :]
    try:
        prompt = fit_budget(tiny_vocabulary, messages, budget)
    except RequestError as error:
        # A message cut to the bone and its role's heading take under 16 tokens.
        assert error.code == "context_length_exceeded"
        assert budget < 16 * (system + len(last_turn) + 1)
        return
    metrics = prompt.context
    assert metrics.prompt_tokens == len(prompt.tokens) <= metrics.available_prompt_tokens == budget
    fates = metrics.retained_messages + metrics.summarized_messages + metrics.dropped_messages
    assert fates == metrics.original_messages == len(messages)
    assert metrics.summary_tokens <= 256
    assert metrics.retained_messages >= system + len(last_turn)
    text = tiny.tokenizer.decode(prompt.tokens)
    assert text.count("System:\n") == system + (metrics.summary_tokens > 0)
    assert ("User:\n" in text) == ("user" in last_turn)
    assert metrics.compressed == (metrics.original_tokens > budget)
    assert fit_budget(tiny_vocabulary, messages, budget) == prompt


@pytest.mark.parametrize("model", ["tiny", "smol"])
def test_the_summarys_shortcuts_change_nothing(model, request, monkeypatch):
    tokenizer = request.getfixturevalue(model).tokenizer
    rng = random.Random(1)
    cases = [
        (
            [
                Message(**m)
                for m in conversation(rng.choice([1, 2, 12]), rng.choice([1, 9]), budget)
            ],
            budget,
        )
        for budget in range(8, 160, 2)
    ]
    quick = [summary.summarize(*case, tokenizer) for case in cases]
    monkeypatch.setattr(summary._Draft, "_measure_room", lambda self: 10**9)
    assert quick == [summary.summarize(*case, tokenizer) for case in cases]


@pytest.mark.parametrize("model", ["tiny", "smol"])
def test_abridging_a_huge_message_changes_nothing(model, request, monkeypatch):
    vocabulary, rng = request.getfixturevalue(f"{model}_vocabulary"), random.Random(2)
    chats = [
        [{"role": "system", "content": prose(rng, system)}, {"content": f" {prose(rng, 2500)}\n"}]
        for system in (1, 5, 60, 900)
    ]
    chats.append([{"content": "".join(filter(str.isalpha, prose(rng, 5000)))}])
    cases = [(chat, budget) for chat in chats for budget in (40, 150, 700)]
    quick = [fit_budget(vocabulary, *case) for case in cases]
    monkeypatch.setattr(rolling.RollingContext, "_abridged", lambda self, message: message)
    assert quick == [fit_budget(vocabulary, *case) for case in cases]


@pytest.mark.parametrize("switch", [False, None, "disabled", "off", "none"])
def test_switched_off_it_refuses_instead_of_shortening(tiny, switch):
    assert fit(tiny, conversation(3), context_management=switch).context.policy == "disabled"
    with pytest.raises(RequestError, match="maximum context length is 2048"):
        fit(tiny, conversation(99), context_management=switch)


@pytest.mark.parametrize("role", ["alternating", "system"])
def test_ten_times_the_messages_are_ten_times_the_text_to_tokenise(tiny, monkeypatch, role):
    pieces, work = tiny.tokenizer._stretches, []

    def counted(text):
        for piece in pieces(text):
            work[-1] += len(piece)
            yield piece

    monkeypatch.setattr(tiny.tokenizer, "_stretches", counted)
    for count in (201, 2001):
        work.append(0)
        if role == "system":
            with pytest.raises(RequestError):
                fit(tiny, [m | {"role": role} for m in conversation(count, words=10)])
        else:
            assert fit(tiny, conversation(count, words=10)).context.summarized_messages
    assert work[1] < 11 * work[0]
