"""Rewrites tools, earlier calls and their results into shapes that a template can show."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, groupby, pairwise
from typing import Any

from shunter.chat.markup.json_calls import JsonCalls
from shunter.chat.messages import Message, Verbatim
from shunter.chat.tools import NO_PARAMETERS

_TOOL_PROMPT = """\
You can call these tools:

{tools}

To call one, reply in exactly this form. Its result will come back in <tool_response> tags.

<tool_call>
{{"name": "TOOL_NAME", "arguments": {{"PARAMETER": "VALUE"}}}}
</tool_call>

If you need no tool, just answer."""


def with_parameters(tools: Any) -> Any:
    """A tool that takes no arguments gets a schema that says so."""
    match tools:
        case [*listed]:
            return list(map(with_parameters, listed))
        case {"function": {**function}} if "parameters" not in function:
            return {**tools, "function": {**function, "parameters": NO_PARAMETERS}}
    return tools


def with_tool_prompt(messages: Sequence[Message], tools: Any) -> list[Message]:
    listed = tools if isinstance(tools, list) else [tools]
    text = _TOOL_PROMPT.format(tools="\n".join(json.dumps(t, ensure_ascii=False) for t in listed))
    first, *rest = messages
    if first.role == "system":
        return [replace(first, content=f"{first.content}\n\n{text}"), *rest]
    return [Message("system", text), *messages]


def calls_as_text(
    messages: Sequence[Message], calls: JsonCalls, escape: Callable[[str], str]
) -> list[Message]:
    """The markup can hold special tokens. The caller's text, as ever, cannot."""

    def spelt(message: Message) -> Message:
        spellings = calls.spell([call["function"] for call in _calls(message)])
        lines = [escape(message.content)] if message.content else []
        lines += [before + escape(call) + after for before, call, after in spellings]
        extras = {name: value for name, value in message.extras.items() if name != "tool_calls"}
        return replace(message, content=Verbatim("\n".join(lines)), extras=extras)

    return [spelt(m) if _calls(m) else m for m in messages]


def results_as_user_text(messages: Sequence[Message]) -> list[Message]:
    """Results share one message with the user's text next to them, so that roles alternate."""
    restated: list[Message] = []
    for _, group in groupby(messages, lambda message: message.role in ("tool", "user")):
        run = list(group)
        if any(message.role == "tool" for message in run):
            parts = (
                ("<tool_response>", *m.parts, "</tool_response>") if m.role == "tool" else m.parts
                for m in run
            )
            run = [Message("user", "").with_parts(chain(*parts), separator="\n")]
        restated += run
    return restated


def with_short_ids(messages: Sequence[Message]) -> list[Message]:
    """Mistral's templates insist on nine letters or digits."""

    def short(id_: str) -> str:
        return hashlib.sha256(id_.encode()).hexdigest()[:9]

    def renamed(message: Message) -> Message:
        if message.role == "tool":
            return _with(message, tool_call_id=short(message.extras.get("tool_call_id", "")))
        calls = [{**call, "id": short(call["id"])} for call in _calls(message)]
        return _with(message, tool_calls=calls) if calls else message

    return list(map(renamed, messages))


def one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """Each call after a message's first moves to a message of its own, just before its result."""
    restated: list[Message] = []
    for message, results in _rounds(messages):
        calls = _calls(message)
        order = {call["id"]: index for index, call in enumerate(calls)}
        results.sort(key=lambda result: order.get(result.extras.get("tool_call_id"), len(calls)))
        restated += [_with(message, tool_calls=calls[:1]) if calls else message, *results[:1]]
        for index, call in enumerate(calls[1:], 1):
            restated.append(Message("assistant", "", {"tool_calls": [call]}))
            restated += results[index : index + 1]
        restated += results[max(1, len(calls)) :]
    return restated


def results_answered(messages: Sequence[Message]) -> list[Message]:
    """A blank answer goes between a result and a user's message."""
    restated = list(messages[:1])
    for previous, message in pairwise(messages):
        if (previous.role, message.role) == ("tool", "user"):
            restated.append(Message("assistant", " "))
        restated.append(message)
    return restated


def reasoning_as_thinking(messages: Sequence[Message]) -> list[Message]:
    """Harmony shows one thought before a call, and takes the message's text as such a thought."""

    def restated(message: Message) -> Message:
        thinking = f"{message.extras['reasoning']}\n\n{message.content}".strip()
        return _with(replace(message, content=""), thinking=thinking)

    return [restated(m) if _calls(m) and "reasoning" in m.extras else m for m in messages]


def _rounds(messages: Sequence[Message]) -> list[tuple[Message, list[Message]]]:
    """Each message with the results that follow it."""
    rounds: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if message.role == "tool" and rounds:
            rounds[-1][1].append(message)
        else:
            rounds.append((message, []))
    return rounds


def _calls(message: Message) -> list[Mapping[str, Any]]:
    return list(message.extras.get("tool_calls", ()))


def _with(message: Message, **extras: Any) -> Message:
    return replace(message, extras={**message.extras, **extras})
