"""The formats of calls and thoughts that are known, as data.

Each is named for where it first appeared, but none is chosen by a model's name.
"""

from collections.abc import Mapping
from dataclasses import replace

from shunter.chat.markup.elements import Elements
from shunter.chat.markup.json_calls import JsonCalls
from shunter.chat.markup.literals import Gemma, Python
from shunter.chat.markup.named_calls import NamedCalls
from shunter.chat.markup.tagged import CallFormat, Thought

_ID = ', "id": "{id}"'

HERMES = JsonCalls(("<tool_call>",), closer="</tool_call>")
GRANITE = JsonCalls(("<|tool_call|>", "<tool_call>"), listed=True, stray="</tool_call>")
"""The small models often spell their markers as Hermes does."""
MISTRAL_LIST = JsonCalls(("[TOOL_CALLS]",), listed=True, after_arguments=_ID)
LFM2 = NamedCalls(
    opener="<|tool_call_start|>[",
    after_name="(",
    notation=Python(),
    after_arguments=")",
    separator=", ",
    closer="]<|tool_call_end|>",
    grouped=True,
)
KIMI_K2 = NamedCalls(
    opener="<|tool_calls_section_begin|>",
    before_name="<|tool_call_begin|>functions.",
    aside=":{index}",
    after_name="<|tool_call_argument_begin|>",
    after_arguments="<|tool_call_end|>",
    closer="<|tool_calls_section_end|>",
    grouped=True,
    shortcuts=("<|tool_call_begin|>functions.",),
    ends_thought=True,
)
_DEEPSEEK = NamedCalls(
    opener="<｜tool▁calls▁begin｜>",
    before_name="<｜tool▁call▁begin｜>",
    after_name="<｜tool▁sep｜>",
    after_arguments="<｜tool▁call▁end｜>",
    closer="<｜tool▁calls▁end｜>",
    grouped=True,
)


def _xml(tag: str, padding: str) -> NamedCalls:
    return NamedCalls(
        opener=f"<{tag}>",
        before_name="\n<function=",
        after_name=">\n",
        notation=Elements("<parameter=", ">", "</parameter>", padding=padding),
        after_arguments="</function>",
        closer=f"\n</{tag}>",
        separator="\n",
        shortcuts=("<function=",),
        ends_thought=True,
    )


def _invocations(tag: str, prefix: str, attributes: str = "") -> NamedCalls:
    return NamedCalls(
        opener=f"<{tag}>",
        before_name=f'\n<{prefix}invoke name="',
        after_name='">\n',
        notation=Elements(
            f'<{prefix}parameter name="',
            f'"{attributes}>',
            f"</{prefix}parameter>",
            type_name=lambda name: "true" if name == "string" else "false",
        ),
        after_arguments=f"</{prefix}invoke>",
        closer=f"\n</{tag}>",
        grouped=True,
        ends_thought=True,
    )


def _keys_and_values(suffix: str = "") -> Elements:
    key, value = f"arg_key{suffix}", f"arg_value{suffix}"
    return Elements(f"<{key}>", f"</{key}>\n<{value}>", f"</{value}>")


def _hunyuan(suffix: str) -> NamedCalls:
    return NamedCalls(
        opener=f"<tool_calls{suffix}>",
        before_name=f"\n<tool_call{suffix}>",
        after_name=f"<tool_sep{suffix}>\n",
        notation=_keys_and_values(suffix),
        after_arguments=f"</tool_call{suffix}>",
        closer=f"\n</tool_calls{suffix}>",
        grouped=True,
    )


CALLS: Mapping[str, CallFormat] = {
    "Hermes": HERMES,
    "Granite": GRANITE,
    "Mistral's list": MISTRAL_LIST,
    "Llama": JsonCalls(("<|python_tag|>",), bare=True, key="parameters"),
    "Nemotron": JsonCalls(("<TOOLCALL>",), closer="</TOOLCALL>", listed=True),
    "Apriel": JsonCalls(
        ("<tool_calls>",),
        closer="</tool_calls>",
        listed=True,
        after_arguments=_ID,
        ends_thought=True,
    ),
    "MiniMax M1": JsonCalls(("<tool_calls>",), closer="</tool_calls>", grouped=True),
    "FireFunction": JsonCalls(("functools[",), listed=True),
    "GigaChat": JsonCalls(("<|function_call|>",)),
    "Command A": JsonCalls(
        ("<|START_ACTION|>",),
        closer="<|END_ACTION|>",
        listed=True,
        name_key="tool_name",
        key="parameters",
        before_name='"tool_call_id": "{index}", ',
    ),
    "Command R": JsonCalls(
        ("Action: ```json", "Action:\n```json"),
        closer="```",
        listed=True,
        name_key="tool_name",
        key="parameters",
        indented=True,
    ),
    "Mistral": NamedCalls(opener="[TOOL_CALLS]", aside="[CALL_ID]{id}", after_name="[ARGS]"),
    "Functionary": NamedCalls(
        opener="<function=", after_name=">", closer="</function>", commonplace=True
    ),
    "Apertus": NamedCalls(
        opener="<|tools_prefix|>[",
        before_name='{"',
        after_name='": ',
        after_arguments="}",
        separator=", ",
        closer="]<|tools_suffix|>",
        grouped=True,
    ),
    "Solar": NamedCalls(
        opener="<|tool_calls|>",
        before_name="<|tool_call:begin|>{id}<|tool_call:name|>",
        after_name="<|tool_call:args|>",
        after_arguments="<|tool_call:end|>",
        grouped=True,
        terminators=("<|calls|>",),
    ),
    "DeepSeek V3": replace(
        _DEEPSEEK,
        before_name="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
        after_name="\n```json\n",
        after_arguments="\n```<｜tool▁call▁end｜>",
        separator="\n",
    ),
    "DeepSeek V3.1": _DEEPSEEK,
    "DeepSeek V3.2": _invocations("｜DSML｜function_calls", "｜DSML｜", ' string="{type}"'),
    "DeepSeek V4": _invocations("｜DSML｜tool_calls", "｜DSML｜", ' string="{type}"'),
    "MiniMax M2": _invocations("minimax:tool_call", ""),
    "Kimi K2": KIMI_K2,
    "Kimi K3": NamedCalls(
        opener="<|open|>tools<|sep|>",
        before_name='<|open|>call tool="',
        after_name='" index="{index}"<|sep|>',
        notation=Elements(
            '<|open|>argument key="',
            '" type="{type}"<|sep|>',
            "<|close|>argument<|sep|>",
            separator="",
        ),
        after_arguments="<|close|>call<|sep|>",
        closer="<|close|>tools<|sep|>",
        grouped=True,
    ),
    "XML": _xml("tool_call", padding="\n"),
    "Seed": _xml("seed:tool_call", padding=""),
    "GLM": NamedCalls(
        opener="<tool_call>",
        after_name="\n",
        notation=_keys_and_values(),
        closer="</tool_call>",
        separator="\n",
        terminators=("<|observation|>",),
    ),
    "Hunyuan": _hunyuan(""),
    "Hy3": _hunyuan(":opensource"),
    "MiniCPM": NamedCalls(
        opener='<function name="',
        after_name='">',
        notation=Elements('<param name="', '">', "</param>", separator="", cdata=True),
        closer="</function>",
        separator="\n",
        commonplace=True,
    ),
    "Gemma 4": NamedCalls(
        opener="<|tool_call>",
        before_name="call:",
        after_name="{",
        notation=Gemma(),
        after_arguments="}",
        closer="<tool_call|>",
        terminators=("<|tool_response>",),
    ),
    "LFM2": LFM2,
}

HINTS = {
    "<|tool_call|>": "Granite",
    "<|tool_call_start|>": "LFM2",
    '<tool_call>\n{"name"': "Hermes",
}
"""For templates that list tools and show no call: what gives the format away in their prompt or
vocabulary."""

THOUGHTS = (
    Thought("<think>", "</think>"),
    Thought("[THINK]", "[/THINK]"),
    Thought("<seed:think>", "</seed:think>"),
    Thought("<mm:think>", "</mm:think>"),
    Thought("<|inner_prefix|>", "<|inner_suffix|>"),
    Thought("<|channel>thought", "<channel|>", ("<|channel>thought\n<channel|>", "<channel|>")),
    Thought(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        ("<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>"),
    ),
    Thought(
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        ("<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|START_TEXT|>", "<|END_TEXT|>"),
    ),
    Thought(
        "<|think|>",
        "<|end|><|begin|>assistant",
        ("<|content|>", "<|end|>", "<|begin|>assistant"),
        is_message=True,
    ),
    Thought(
        " to=self<|message|>",
        "<|eom|><|start|>assistant",
        (" to=user<|message|>",),
        is_message=True,
    ),
    Thought(
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        ("<|channel|>final<|message|>",),
        is_message=True,
    ),
    Thought("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", ("[END FINAL RESPONSE]",)),
)
