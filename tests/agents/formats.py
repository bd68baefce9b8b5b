"""For each format: a small template, and replies as its models write them."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from tokenizers import Tokenizer

from shunter.chat import Caller, ChatSettings, Prompter
from shunter.chat.markup import Kind, ReplyParser, merged
from shunter.checkpoints import Vocabulary, open_vocabulary
from shunter.tasks import TextGeneration
from tests.support.models import tiny_model
from tests.support.text import sentencepiece_vocabulary

WEATHER = {
    "name": "weather",
    "description": "Tells the weather",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
        "required": ["city"],
    },
}
CLOCK = {"name": "clock", "description": "Tells the time"}
TOOLS = [{"type": "function", "function": function} for function in (WEATHER, CLOCK)]
QUESTION = [{"role": "user", "content": "What now?"}]


def _template(call, *, result="{{ m.content }}", guard="", ending=""):
    return (
        "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
        "{% for m in messages %}" + guard + "({{ m.role }})"
        "{% if m.reasoning_content %}(thought){{ m.reasoning_content }}{% endif %}"
        "{% if m.role == 'tool' %}" + result + "{% else %}{{ m.content }}{% endif %}"
        "{% for call in m.tool_calls %}{% set f = call.function %}" + call + "{% endfor %}"
        "(end){% endfor %}{% if add_generation_prompt %}(assistant)" + ending + "{% endif %}"
    )


def _refusing(condition):
    return "{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}"


def _objects(calls, key="arguments"):
    return [json.dumps({"name": name, key: value}, ensure_ascii=False) for name, value in calls]


def _hermes(calls):
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in _objects(calls))


def _xml(calls):
    def parameter(key, value):
        text = value if isinstance(value, str) else json.dumps(value)
        return f"<parameter={key}>\n{text}\n</parameter>\n"

    return "\n".join(
        f"<tool_call>\n<function={name}>\n{''.join(map(parameter, value, value.values()))}"
        "</function>\n</tool_call>"
        for name, value in calls
    )


def _named(middle):
    return lambda calls: "".join(
        f"[TOOL_CALLS]{name}{middle}{json.dumps(value, ensure_ascii=False)}"
        for name, value in calls
    )


def _harmony(calls):
    ((name, value),) = calls
    header = f"<|channel|>commentary to=functions.{name} <|constrain|>json"
    return f"{header}<|message|>{json.dumps(value, ensure_ascii=False)}"


@dataclass(frozen=True)
class Format:
    template: str
    calls: Callable
    special: tuple[str, ...] = ()
    thought: str = ""
    answer: str = "{}"
    most_calls: int = 3
    text_before_calls: bool = True

    def reply(self, thought="", text="", calls=()):
        thinking = self.thought.format(thought) if self.thought else ""
        if calls:
            return thinking + text + self.calls(calls)
        return thinking + self.answer.format(text)


_UNLESS_SILENCED = "{% if enable_thinking is false %}<think></think>{% endif %}"
_MISTRAL_RULES = _refusing(
    "m.role == 'tool' and m.tool_call_id | length != 9"
    " or m.role == 'user' and loop.previtem and loop.previtem.role == 'tool'"
)
FORMATS = {
    "hermes": Format(
        _template("<tool_call>\n{{ f | tojson }}\n</tool_call>", ending=_UNLESS_SILENCED),
        _hermes,
        thought="<think>\n{}\n</think>\n\n",
    ),
    "xml": Format(
        _template(
            "<tool_call>\n<function={{ f.name }}>\n{% for key, value in f.arguments.items() %}"
            "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}"
            "</function>\n</tool_call>",
            ending="<think>{# until </think> #}{{ '\\n' }}",
        ),
        _xml,
        special=("<tool_call>", "</tool_call>", "<think>", "</think>"),
        thought="{}\n</think>\n\n",
    ),
    "llama": Format(
        _template(
            '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
            guard=_refusing("m.tool_calls | length > 1"),
        ),
        lambda calls: _objects(calls, "parameters")[0],
        special=("<|python_tag|>",),
        most_calls=1,
        text_before_calls=False,
    ),
    "mistral-list": Format(
        _template("[TOOL_CALLS][{{ f | tojson }}]", guard=_MISTRAL_RULES),
        lambda calls: f"[TOOL_CALLS][{', '.join(_objects(calls))}]",
        special=("[TOOL_CALLS]",),
    ),
    "mistral-named": Format(
        _template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", guard=_MISTRAL_RULES),
        _named("[ARGS]"),
        special=("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"),
        thought="[THINK]{}[/THINK]",
    ),
    "mistral-ids": Format(
        _template("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ call.id }}[ARGS]{{ f.arguments | tojson }}"),
        _named("[CALL_ID]abcDEF123[ARGS]"),
        special=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    ),
    "granite": Format(
        "Call with <|tool_call|>. " + _template(""),
        lambda calls: f"<|tool_call|>[{', '.join(_objects(calls))}]",
        special=("<|tool_call|>",),
    ),
    "harmony": Format(
        _template(
            "{% if loop.first %}{{ m.thinking }} to=functions.{{ f.name }}<|channel|>commentary"
            "<|message|>{{ f.arguments | tojson }}<|call|>{% endif %}",
            guard=_refusing("m.content and m.thinking"),
        ),
        _harmony,
        special=tuple(
            f"<|{name}|>"
            for name in ("start", "channel", "constrain", "message", "end", "call", "return")
        ),
        thought="<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>{}",
        most_calls=1,
        text_before_calls=False,
    ),
    "generic": Format(
        "{% for m in messages %}({{ m.role }}){{ m.content }}{% endfor %}(assistant)", _hermes
    ),
}


@cache
def prompter(name):
    """Mistral's formats get SentencePiece, which adds a space in front of any text."""
    if name.startswith("mistral"):
        base = sentencepiece_vocabulary(legacy=False)
    else:
        base = open_vocabulary(tiny_model("llama"))
    tokenizer = Tokenizer.from_str(base.tokenizer.to_str())
    tokenizer.add_special_tokens(list(FORMATS[name].special))
    settings = ChatSettings(FORMATS[name].template)
    return Prompter(Vocabulary(tokenizer), TextGeneration(), 100_000, settings=settings)


def prompt(name, messages=QUESTION, **fields):
    body = {"messages": messages, "tools": TOOLS, **fields}
    return prompter(name).read(body, Caller(), chat=True)[0]


def parse(form, pieces, *, cut=False, shaped=False):
    parser = ReplyParser(form, shaped=shaped)
    fragments = [fragment for piece in pieces for fragment in parser.push(piece)]
    return merged(fragments + parser.finish(cut=cut))


def meaning(fragments):
    """The reasoning, the text, and each call's name and arguments."""

    def texts(kind):
        return [fragment.text for fragment in fragments if fragment.kind is kind]

    calls = list(zip(texts(Kind.CALL), map(json.loads, texts(Kind.ARGUMENTS)), strict=True))
    return "".join(texts(Kind.REASONING)), "".join(texts(Kind.TEXT)), calls
