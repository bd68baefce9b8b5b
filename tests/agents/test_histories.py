"""Whatever OpenAI or Anthropic would accept is served, whole, under any template."""

import random
from functools import cache

import pytest

from shunter.chat import Caller, ChatSettings, Prompter
from shunter.checkpoints import open_vocabulary
from shunter.errors import RequestError
from shunter.tasks import TextGeneration
from tests.agents import histories
from tests.agents.formats import FORMATS, QUESTION, TOOLS
from tests.support.models import tiny_model

_TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
_CALLS = "{% for c in m.tool_calls %}[TOOL_CALLS][{{ c.function | tojson }}]{% endfor %}"
_ALTERNATE = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{% if (m.role == 'user') != loop.index is odd %}{{ raise_exception('alternate') }}{% endif %}"
    "{% endfor %}"
)
_SYSTEM_FIRST = (
    "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('late') }}{% endfor %}"
)

STRICT = {
    # Each has the habits of the published template that it is named for.
    "nemo": _ALTERNATE + _SYSTEM_FIRST + _TOOLS + "{% for m in messages if m.role != 'system' %}"
    "({{ m.role }}){% if loop.last and m.role == 'user' and messages[0].role == 'system' %}"
    "{{ messages[0].content }} {% endif %}"
    "{% if m.tool_calls %}" + _CALLS + "{% else %}{{ m.content }}{% endif %}{% endfor %}",
    "ministral": _ALTERNATE + _SYSTEM_FIRST + _TOOLS + "{% for m in messages %}"
    "{% if m.role == 'assistant' and not (m.content or m.tool_calls) %}"
    "{{ raise_exception('empty') }}{% endif %}({{ m.role }}){{ m.content }}"
    + _CALLS
    + "{% endfor %}",
    "gemma-2": _ALTERNATE + "{% for m in messages %}{% if m.role not in ('user', 'assistant') %}"
    "{{ raise_exception('role') }}{% endif %}({{ m.role }}){{ m.content | trim }}{% endfor %}",
    "qwen-3.5": _SYSTEM_FIRST + "{% if not messages | selectattr('role', 'eq', 'user') | list %}"
    "{{ raise_exception('no query') }}{% endif %}" + FORMATS["xml"].template,
    "tool-use": "{% for tool in tools %}{% endfor %}" + FORMATS["hermes"].template,
}
TEMPLATES = {name: format_.template for name, format_ in FORMATS.items()} | STRICT


@cache
def prompter(template):
    vocabulary = open_vocabulary(tiny_model("llama"))
    return Prompter(vocabulary, TextGeneration(), 100_000, settings=ChatSettings(template))


def rendered(name, messages, **fields):
    made = prompter(TEMPLATES.get(name, name))
    (prompt,) = made.read({"messages": messages, **fields}, Caller(), chat=True)
    return made.tokenizer.decode(prompt.tokens)


@pytest.mark.parametrize("dialect", [histories.Chat, histories.Messages, histories.Responses])
@pytest.mark.parametrize("name", TEMPLATES)
def test_any_valid_history_is_served_and_loses_no_text(name, dialect):
    made = prompter(TEMPLATES[name])
    for seed in range(40):
        history = dialect(random.Random(seed))
        text = made.tokenizer.decode(history.prompt(made).tokens)
        assert [lost for lost in history.texts if lost not in text] == [], history.items


def round_(**fields):
    call = {"id": "1", "function": {"name": "clock", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "1", "content": "Noon"}
    return [{"role": "assistant", "tool_calls": [call], **fields}, result]


def test_system_text_stays_in_the_last_question_while_its_calls_are_answered():
    asked = [{"role": "system", "content": "Be brief."}, *QUESTION]
    text = rendered("nemo", [*asked, *round_()], tools=TOOLS)
    assert text.endswith(
        "(user)Be brief.\n\nWhat now?"
        '(assistant)[TOOL_CALLS][{"name": "clock", "arguments": {}}](tool)Noon'
    )


def test_text_beside_a_call_keeps_the_call_in_the_models_own_format():
    history = [*QUESTION, *round_(content="Looking.")]
    assert "(assistant)Looking.(assistant)[TOOL_CALLS]" in rendered("nemo", history, tools=TOOLS)
    history += [{"role": "assistant", "content": "It is noon."}, *QUESTION]
    text = rendered("nemo", history, tools=TOOLS)
    assert "(assistant)Looking.(user) (assistant)[TOOL_CALLS]" in text


def test_two_questions_in_a_row_are_joined_only_where_roles_must_alternate():
    assert rendered("ministral", QUESTION * 2) == "(user)What now?\n\nWhat now?"
    assert rendered("generic", QUESTION * 2) == "(user)What now?(user)What now?(assistant)"


def test_a_template_that_cannot_be_made_to_show_a_message_says_so():
    history = [*QUESTION, {"role": "assistant", "content": "Wait"}, *QUESTION]
    with pytest.raises(RequestError, match="leaves out the text of a message of role user"):
        rendered("{{ messages[-1].content }}", history)


@pytest.mark.parametrize(
    ("part", "note"),
    [
        ({"type": "image_url", "image_url": {"url": histories.PIXEL_URL}}, "[image omitted"),
        ({"type": "file", "file": {"file_id": "1"}}, "[file omitted"),
        ({"type": "input_audio", "input_audio": {}}, "[audio omitted"),
    ],
)
def test_an_attachment_is_refused_only_where_the_question_can_be_asked_again(part, note):
    asked = {"role": "user", "content": [part]}
    with pytest.raises(RequestError) as refusal:
        rendered("generic", [asked])
    assert refusal.value.param == "messages.0.content.0"
    call, result = round_()
    assert note in rendered("generic", [asked, *QUESTION])
    assert note in rendered("generic", [asked], tools=TOOLS)
    assert note in rendered("generic", [*QUESTION, call, result | {"content": [part]}])
    assert note in rendered("generic", [*QUESTION, call, result, asked])
