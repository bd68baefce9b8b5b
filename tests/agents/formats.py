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


def _template(call, *, result="{{ m.content }}", guard="", ending="", thought="(thought){}"):
    return (
        "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
        "{% for m in messages %}" + guard + "({{ m.role }})"
        "{% if m.reasoning_content %}" + thought.format("{{ m.reasoning_content }}") + "{% endif %}"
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


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def _each(call, before="", between="", after=""):
    """`call` is given a call's number, name and arguments."""
    return lambda calls: before + between.join(call(n, *c) for n, c in enumerate(calls)) + after


def _elements(element, arguments):
    """`element` is given a key, the value's text and whether that is a string."""
    return "".join(
        element(key, value if isinstance(value, str) else _json(value), isinstance(value, str))
        for key, value in arguments.items()
    )


def _glm(_, name, arguments):
    pairs = _elements(
        lambda k, v, _: f"<arg_key>{k}</arg_key>\n<arg_value>{v}</arg_value>\n", arguments
    )
    return f"<tool_call>{name}\n{pairs}</tool_call>"


def _dsml(_, name, arguments):
    def parameter(key, text, is_string):
        start = f'<｜DSML｜parameter name="{key}" string="{_json(is_string)}">'
        return f"{start}{text}</｜DSML｜parameter>\n"

    return f'<｜DSML｜invoke name="{name}">\n{_elements(parameter, arguments)}</｜DSML｜invoke>\n'


def _kimi_k3(number, name, arguments):
    def argument(key, text, is_string):
        start = f'<|open|>argument key="{key}" type="{"string" if is_string else "number"}"<|sep|>'
        return f"{start}{text}<|close|>argument<|sep|>"

    start = f'<|open|>call tool="{name}" index="{number + 1}"<|sep|>'
    return f"{start}{_elements(argument, arguments)}<|close|>call<|sep|>"


def _minicpm(_, name, arguments):
    def param(key, text, _):
        return f'<param name="{key}">{f"<![CDATA[{text}]]>" if "<" in text else text}</param>'

    return f'<function name="{name}">{_elements(param, arguments)}</function>'


def gemma_value(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma_value(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(gemma_value, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else _json(value)


def _python(_, name, arguments):
    return f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"


def _between(before, call, after):
    return (
        "{% if loop.first %}"
        + before
        + "{% endif %}"
        + call
        + "{% if loop.last %}"
        + after
        + "{% endif %}"
    )


def _for_each_argument(text):
    return "{% for key, value in f.arguments.items() %}" + text + "{% endfor %}"


@dataclass(frozen=True)
class Format:
    template: str
    calls: Callable
    special: tuple[str, ...] = ()
    thought: str = ""
    answer: str = "{}"
    most_calls: int = 3
    text_before_calls: bool = True
    end_of_string: str = ""
    """Where that is text, which a random walk would never come upon."""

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
        end_of_string="\n</parameter>",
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
    "glm": Format(
        _template(
            "<tool_call>{{ f.name }}"
            + _for_each_argument("<arg_key>{{ key }}</arg_key><arg_value>{{ value }}</arg_value>")
            + "</tool_call>"
        ),
        _each(_glm, between="\n"),
        special=("<|observation|>", "<think>", "</think>"),
        thought="\n<think>{}</think>\n",
        end_of_string="</arg_value>",
    ),
    "gemma": Format(
        _template(
            "<|tool_call>call:{{ f.name }}{{ '{' }}"
            + _for_each_argument(
                '{{ key }}:{% if value is string %}<|"|>{{ value }}<|"|>{% else %}{{ value }}'
                "{% endif %}{{ '' if loop.last else ',' }}"
            )
            + "}<tool_call|>"
        ),
        _each(lambda _, name, value: f"<|tool_call>call:{name}{gemma_value(value)}<tool_call|>"),
        special=("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
        thought="<|channel>thought\n{}\n<channel|>",
    ),
    "lfm2": Format(
        _template(""),
        _each(_python, "<|tool_call_start|>[", ", ", "]<|tool_call_end|>"),
        special=("<|tool_call_start|>", "<|tool_call_end|>"),
    ),
    # It lists no tools, and takes arguments only as text.
    "deepseek": Format(
        _template(
            _between(
                "<｜tool▁calls▁begin｜>",
                "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name }}\n```json\n"
                "{{ '' + f.arguments }}\n```<｜tool▁call▁end｜>",
                "<｜tool▁calls▁end｜>",
            )
        ).replace("tools or []", "[]"),
        _each(
            lambda _, name, value: (
                f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n"
                f"```json\n{_json(value)}\n```<｜tool▁call▁end｜>"
            ),
            "<｜tool▁calls▁begin｜>",
            "\n",
            "<｜tool▁calls▁end｜>",
        ),
        special=tuple(
            f"<｜tool▁{name}｜>"
            for name in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
        ),
    ),
    "dsml": Format(
        _template(
            _between(
                "<｜DSML｜tool_calls>",
                '<｜DSML｜invoke name="{{ f.name }}">'
                + _for_each_argument(
                    '<｜DSML｜parameter name="{{ key }}" string="{{ value is string | tojson }}">'
                    "{{ value }}</｜DSML｜parameter>"
                )
                + "</｜DSML｜invoke>",
                "</｜DSML｜tool_calls>",
            )
        ),
        _each(_dsml, "<｜DSML｜tool_calls>\n", "", "</｜DSML｜tool_calls>"),
        special=("｜DSML｜",),
        end_of_string="</",
    ),
    "kimi-k2": Format(
        _template(
            _between(
                "<|tool_calls_section_begin|>",
                "<|tool_call_begin|>{{ call.id }}<|tool_call_argument_begin|>"
                "{{ f.arguments | tojson }}<|tool_call_end|>",
                "<|tool_calls_section_end|>",
            ),
            result="{{ m.tool_call_id }} gave {{ m.content }}",
            thought="<think>{}</think>",
        ),
        _each(
            lambda n, name, value: (
                f"<|tool_call_begin|>functions.{name}:{n}"
                f"<|tool_call_argument_begin|>{_json(value)}<|tool_call_end|>"
            ),
            "<|tool_calls_section_begin|>",
            after="<|tool_calls_section_end|>",
        ),
        special=("<|tool_calls_section_begin|>", "<|tool_call_begin|>", "<|tool_call_end|>"),
        thought="<think>{}</think>",
    ),
    "kimi-k3": Format(
        _template(
            _between(
                "<|open|>tools<|sep|>",
                '<|open|>call tool="{{ f.name }}" index="{{ loop.index }}"<|sep|>'
                + _for_each_argument(
                    '<|open|>argument key="{{ key }}" type="'
                    "{{ 'string' if value is string else 'number' }}"
                    '"<|sep|>{{ value }}<|close|>argument<|sep|>'
                )
                + "<|close|>call<|sep|>",
                "<|close|>tools<|sep|>",
            ),
            thought="<|open|>think<|sep|>{}<|close|>think<|sep|>",
            ending="<|open|>think<|sep|>",
        ),
        _each(
            _kimi_k3,
            "<|close|>response<|sep|><|open|>tools<|sep|>",
            after="<|close|>tools<|sep|><|close|>message<|sep|>",
        ),
        special=("<|open|>", "<|close|>", "<|sep|>"),
        thought="{}<|close|>think<|sep|><|open|>response<|sep|>",
        answer="{}<|close|>response<|sep|><|close|>message<|sep|>",
    ),
    "minicpm": Format(
        _template(
            '<function name="{{ f.name }}">'
            + _for_each_argument('<param name="{{ key }}">{{ value }}</param>')
            + "</function>"
        ),
        _each(_minicpm, between="\n"),
        special=("<function", "</function>", "<param", "</param>"),
        end_of_string="]]>",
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


def call(id_, arguments):
    return {"id": id_, "type": "function", "function": {"name": "weather", "arguments": arguments}}


def round_(*labels, **fields):
    calls = [call(f"call_{label}", f'{{"city": "city-{label}."}}') for label in labels]
    results = [
        {"role": "tool", "tool_call_id": f"call_{label}", "content": f"result-{label}."}
        for label in labels
    ]
    return [{"role": "assistant", "content": None, "tool_calls": calls, **fields}, *results]


def rendered(name, messages=QUESTION, **fields):
    tokens = prompt(name, messages, **fields).tokens
    return prompter(name).tokenizer.decode(tokens, skip_special_tokens=False)


def with_template(template, *special):
    vocabulary = open_vocabulary(tiny_model("llama"))
    vocabulary.tokenizer.add_special_tokens(list(special))
    return Prompter(vocabulary, TextGeneration(), 999, settings=ChatSettings(template))
