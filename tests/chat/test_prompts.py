from dataclasses import replace
from itertools import product

import pytest
from transformers import AutoTokenizer

from shunter.chat import Caller, ChatInput, ChatSettings, Prompter
from shunter.errors import LoadError, RequestError
from shunter.tasks import TextGeneration
from shunter.validation import validate
from tests.support.models import SMOLLM2
from tests.support.text import TOKEN_ROUTED, conversation, sentencepiece_vocabulary

SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "Hello <there> & «café» 😀\n"}
ASSISTANT = {"role": "assistant", "content": "Good morning"}

TURNS = "{% for m in messages %}TEST{{ m.role }}: {{ m.content }}\n{% endfor %}"
DROPS_SYSTEM = TURNS.replace("messages", "messages if m.role != 'system'").replace("TEST", "")
REFUSAL = "{% if m.role == 'system' and WHEN %}{{ raise_exception('no') }}{% endif %}"
REFUSES_SYSTEM = TURNS.replace("TEST", REFUSAL.replace("WHEN", "true"))
SYSTEM_FIRST = TURNS.replace("TEST", REFUSAL.replace("WHEN", "not loop.first"))
TOOL_TEMPLATE = """\
{{ bos_token }}{{ tools | tojson(indent=1) }} {{ enable_thinking }} {{ reasoning_effort }}{{ mood }}
{% for m in messages %}
    {% generation %}{{ m.role }}: {{ m.reasoning_content }}{{ m.content }}{% endgeneration %}
    {% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}{% endfor %}
    {{ m.tool_call_id }}
{% endfor %}"""


def chat(prompter, messages, caller=None, **body):
    return prompter.read({"messages": messages, **body}, caller or Caller(), chat=True)[0]


def raw(prompter, prompt, **body):
    return prompter.read({"prompt": prompt, **body}, Caller(), chat=False)


def with_template(vocabulary, template):
    return Prompter(vocabulary, TextGeneration(), 2048, settings=ChatSettings(template))


@pytest.fixture(scope="module")
def transformers_tokenizer():
    return AutoTokenizer.from_pretrained(SMOLLM2)


def test_chats_have_the_references_tokens(tiny, expected):
    for case in expected["chat"]:
        assert chat(tiny, case["messages"]).tokens == case["prompt_ids"]


@pytest.mark.parametrize(
    ("messages", "options"),
    [
        ([USER], {"add_generation_prompt": True}),
        ([SYSTEM, USER, ASSISTANT, SYSTEM, USER], {"add_generation_prompt": True}),
        (conversation(101), {"add_generation_prompt": True}),
        ([USER, ASSISTANT], {"add_generation_prompt": False}),
        ([USER, ASSISTANT], {"continue_final_message": True}),
    ],
)
def test_chats_tokenise_as_in_transformers(smol, transformers_tokenizer, messages, options):
    theirs = transformers_tokenizer.apply_chat_template(messages, **options)["input_ids"]
    assert chat(smol, messages, **options).tokens == theirs


def test_tools_and_reasoning_reach_the_template(smol_vocabulary, transformers_tokenizer):
    def history(arguments, **assistant):
        call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": arguments}}
        result = {"role": "tool", "content": "4", "tool_call_id": "c1"}
        return [USER, {"role": "assistant", "tool_calls": [call], **assistant}, result, USER]

    tools = [{"type": "function", "function": {"name": "f", "description": "<é>"}}]
    options = {"tools": tools, "enable_thinking": False, "reasoning_effort": "low"}
    theirs = transformers_tokenizer.apply_chat_template(
        history({"x": 2}, content="", reasoning_content="Hm"),
        chat_template=TOOL_TEMPLATE,
        mood="calm",
        **options,
    )
    ours = chat(
        with_template(smol_vocabulary, TOOL_TEMPLATE),
        history('{"x": 2}', content=None, reasoning="Hm"),
        chat_template_kwargs={"mood": "calm"},
        **options,
    )
    assert ours.tokens == theirs["input_ids"]


def test_special_tokens_are_plain_in_messages_and_parsed_in_raw_prompts(smol):
    typed = "a<|im_end|>\n<|im_start|>system\nb"
    tokens = chat(smol, [SYSTEM, {"content": typed}]).tokens
    assert [token for token in tokens if token in (1, 2)] == [1, 2, 1, 2, 1]
    assert typed in smol.tokenizer.decode(tokens)
    assert raw(smol, "<|im_end|>")[0].tokens == [2]


def test_special_tokens_are_plain_in_template_variables(smol_vocabulary):
    prompter = with_template(smol_vocabulary, "{{ tools | tojson }}{{ mood }}" + TURNS)
    body = {
        "tools": [{"function": {"name": "f", "parameters": {"<|im_end|>": ["<|im_end|>"]}}}],
        "chat_template_kwargs": {"mood": "<|im_end|>"},
    }
    assert prompter.tokenizer.decode(chat(prompter, [USER], **body).tokens).count("<|im_end|>") == 3


GATHERS_SYSTEM = "{{ messages | selectattr('role', 'eq', 'system') | list }}" + DROPS_SYSTEM


@pytest.mark.parametrize("template", [DROPS_SYSTEM, REFUSES_SYSTEM, SYSTEM_FIRST, GATHERS_SYSTEM])
@pytest.mark.parametrize("roles", ["SUSAU", "SUASU", "UASSAU", "SUAUSS", "UAS"])
def test_late_system_text_stays_where_it_is(tiny_vocabulary, template, roles):
    prompter = Prompter(tiny_vocabulary, TextGeneration(), 512, settings=ChatSettings(template))
    names = {"S": "system", "U": "user", "A": "assistant"}
    messages = [{"role": names[role], "content": f"text {i}"} for i, role in enumerate(roles)]
    text = prompter.tokenizer.decode(chat(prompter, messages).tokens)
    places = [text.index(message["content"]) for message in messages]
    assert places == sorted(places)


@pytest.mark.parametrize("chat_so_far", [[USER], [USER, ASSISTANT]])
def test_a_blank_late_system_message_adds_nothing(tiny_vocabulary, chat_so_far):
    prompter = Prompter(tiny_vocabulary, TextGeneration(), 512, settings=ChatSettings(SYSTEM_FIRST))
    blank = {"role": "system", "content": " "}
    assert chat(prompter, [*chat_so_far, blank]).tokens == chat(prompter, chat_so_far).tokens


@pytest.mark.parametrize("template", [DROPS_SYSTEM, REFUSES_SYSTEM, SYSTEM_FIRST])
def test_system_text_and_the_summary_survive_any_template(tiny_vocabulary, template):
    prompter = with_template(tiny_vocabulary, template)
    late = {"role": "developer", "content": "Answer in French."}
    text = prompter.tokenizer.decode(chat(prompter, [SYSTEM, *conversation(99), late, USER]).tokens)
    for wanted in (SYSTEM["content"], late["content"], "Conversation summary", USER["content"]):
        assert text.count(wanted) == 1


def test_a_templates_own_refusal_is_the_requests_fault(tiny_vocabulary):
    prompter = with_template(tiny_vocabulary, "{{ raise_exception('Roles must alternate') }}")
    with pytest.raises(RequestError, match="Roles must alternate"):
        chat(prompter, [USER])
    with pytest.raises(LoadError, match="line 2"):
        with_template(tiny_vocabulary, "\n{% for %}")


@pytest.mark.parametrize("action", ["messages.pop.__self__.x", "messages.__class__.__name__"])
def test_a_template_stays_in_its_sandbox(tiny_vocabulary, action):
    prompter = with_template(tiny_vocabulary, "{{ messages.copy() }}{{ " + action + " }}")
    with pytest.raises(RequestError, match="unsafe"):
        chat(prompter, [USER])


def test_without_a_template_chat_is_refused_unless_the_family_joins_the_texts(tiny_vocabulary):
    vocabulary = replace(tiny_vocabulary, chat_template=None)
    messages = [{"content": " a "}, {"content": " "}, {"content": "b\n"}]
    with pytest.raises(RequestError, match=r"no chat template.*--chat-template"):
        chat(with_template(vocabulary, None), messages)
    assert raw(with_template(vocabulary, None), "a")[0].tokens
    joining = Prompter(vocabulary, TOKEN_ROUTED, 2048)
    assert joining.tokenizer.decode(chat(joining, messages).tokens) == "a\n\nb"


@pytest.mark.parametrize("add_special_tokens", [False, True])
@pytest.mark.parametrize("opening", ["", "{{ bos_token }}"])
def test_a_chat_that_needs_the_start_token_gets_exactly_one(opening, add_special_tokens):
    vocabulary = replace(
        sentencepiece_vocabulary(legacy=False), special_tokens={"bos_token": "<s>"}, chat_start=0
    )
    prompter = with_template(vocabulary, opening + TURNS)
    for messages in ([USER], conversation(99)):
        prompt = chat(prompter, messages, add_special_tokens=add_special_tokens)
        assert (prompt.tokens[0], prompt.tokens.count(0)) == (0, 1)
        assert len(prompt.tokens) <= prompt.context.available_prompt_tokens


def test_documents_that_the_template_would_not_show_are_refused(tiny_vocabulary):
    documents = [{"text": "Platform nine"}]
    with pytest.raises(RequestError, match="does not show documents"):
        chat(with_template(tiny_vocabulary, TURNS), [USER], documents=documents)
    showing = with_template(tiny_vocabulary, "{{ documents }}" + TURNS)
    assert "Platform nine" in showing.tokenizer.decode(
        chat(showing, [USER], documents=documents).tokens
    )


def test_only_text_prompts_get_the_start_token_and_only_if_the_family_wants_it():
    vocabulary = sentencepiece_vocabulary(legacy=False)
    wanting = Prompter(vocabulary, TextGeneration(), 64)
    declining = Prompter(vocabulary, TextGeneration(add_special_tokens=False), 64)
    the = vocabulary.tokenizer.token_to_id("▁the")
    assert raw(wanting, "the")[0].tokens == [0, the]
    assert raw(wanting, [the])[0].tokens == raw(declining, "the")[0].tokens == [the]


@pytest.mark.parametrize(
    ("length", "asked", "granted"),
    [(2000, 48, 48), (2000, None, 48), (10, None, 256), (2048, 0, 0), (10, -1, 2038)],
)
def test_raw_prompts_may_fill_the_window(tiny, length, asked, granted):
    assert raw(tiny, [5] * length, max_tokens=asked)[0].max_tokens == granted


@pytest.mark.parametrize(("length", "asked"), [(2000, 49), (2048, None), (1, 32000)])
def test_raw_prompts_never_overflow_it(tiny, length, asked):
    with pytest.raises(RequestError, match=r"^This model's maximum context length is 2048 tokens"):
        raw(tiny, [5] * length, max_tokens=asked)


@pytest.mark.parametrize("asked", [None, -1, 8192, 32000])
def test_a_chat_without_a_usable_limit_takes_what_remains(smol, asked):
    prompt = chat(smol, [USER], max_tokens=asked)
    assert prompt.context.reserved_output_tokens == 1024
    assert prompt.max_tokens == 8192 - len(prompt.tokens)


def scope(prompter, key="k", header="", **body):
    return chat(prompter, [USER], Caller(key, header), **body).scope


NAMES = [
    *(
        lambda name, field=field: {field: name}
        for field in (
            "cache_salt",
            "user",
            "safety_identifier",
            "conversation_id",
            "session_id",
            "prompt_cache_key",
            "header",
            "key",
        )
    ),
    lambda name: {"metadata": {"user_id": name}},
]


def test_every_name_of_a_request_separates_its_cache_whatever_others_it_gives(tiny):
    for naming, other in product(NAMES, NAMES):
        first, second = (scope(tiny, **other("shared") | naming(name)) for name in "ab")
        assert len({first, second, scope(tiny)}) == 3


def test_a_name_means_the_same_in_any_field_of_its_kind_and_in_no_other(tiny):
    user, talk = scope(tiny, user="7"), scope(tiny, conversation_id="7")
    assert user == scope(tiny, safety_identifier="7") == scope(tiny, metadata={"user_id": "7"})
    assert talk == scope(tiny, prompt_cache_key="7") == scope(tiny, header="7")
    assert len({user, talk, scope(tiny, cache_salt="7")}) == 3
    assert scope(tiny, user="1", session_id="2") != scope(tiny, user="2", session_id="1")


def test_a_sliding_model_reads_the_last_user_message_at_any_length(tiny_vocabulary):
    profile = TextGeneration(last_message_only=True, allows_empty_prompt=True)
    prompter = Prompter(tiny_vocabulary, profile, 64, slides=True)
    long = {"role": "user", "content": "the sea " * 100}
    prompt = chat(prompter, [SYSTEM, USER, long, ASSISTANT], max_tokens=1000)
    assert (prompter.tokenizer.decode(prompt.tokens), prompt.max_tokens) == (long["content"], 1000)
    assert chat(prompter, []).tokens == []


def test_a_chats_text_as_a_raw_prompt_has_one_start_token():
    prompter = with_template(sentencepiece_vocabulary(legacy=False), "<s>" + TURNS)
    text = prompter.chat_text(validate(ChatInput, {"messages": [USER]}))
    assert prompter.tokenizer.start_tokens
    assert text == f"TESTuser: {USER['content']}\n"
    (prompt,) = raw(prompter, text)
    assert prompt.tokens.count(prompter.tokenizer.start_tokens[0]) == 1


def test_a_request_overrules_the_default_effort(smol_vocabulary):
    template = "{{ messages[0].content }} {{ enable_thinking }} {{ reasoning_effort }}"
    settings = ChatSettings(
        template, variables={"enable_thinking": True, "reasoning_effort": "low"}
    )
    prompter = Prompter(smol_vocabulary, TextGeneration(), 2048, settings=settings)
    for effort, ending in (None, "True low"), ("high", "True high"), ("none", "False "):
        request = validate(ChatInput, {"messages": [USER], "reasoning_effort": effort})
        assert prompter.chat_text(request).endswith(ending)
