"""Rewrites a conversation and its tools into shapes that a template can show."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, count, groupby
from typing import Any

from shunter.chat.markup.tagged import CallFormat, Escape
from shunter.chat.messages import Message, Verbatim, leading_system, with_one_system

Restatement = Callable[[Sequence[Message]], list[Message]]

_TOOL_PROMPT = """\
You can call these tools:

{tools}

To call one, reply in exactly this form.{results}

{example}

If you need no tool, just answer."""
_BLANK = " "
"""Of a message that only keeps the roles in order. Some templates refuse an empty one."""


def tool_prompt(tools: Any, example: str, *, tagged_results: bool) -> str:
    listed = tools if isinstance(tools, list) else [tools]
    return _TOOL_PROMPT.format(
        tools="\n".join(json.dumps(tool, ensure_ascii=False) for tool in listed),
        results=" Its result will come back in <tool_response> tags." if tagged_results else "",
        example=example,
    )


def with_system_text(messages: Sequence[Message], text: str) -> list[Message]:
    first, *rest = messages
    if first.role == "system":
        return [replace(first, content=f"{first.content}\n\n{text}"), *rest]
    return [Message("system", text), *messages]


def calls_as_text(messages: Sequence[Message], calls: CallFormat, escape: Escape) -> list[Message]:
    """The markup can hold special tokens. The caller's text, as ever, cannot."""

    def spelt(message: Message) -> Message:
        lines = [escape(message.content)] if message.content else []
        lines.append(calls.spell([call["function"] for call in _calls(message)], escape))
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
        return _with_each_call(message, lambda call: {**call, "id": short(call["id"])})

    return list(map(renamed, messages))


def with_named_ids(messages: Sequence[Message]) -> list[Message]:
    """Kimi's calls have nothing but their id to name the tool: `functions.NAME:NUMBER`."""
    ids: dict[object, str] = {}
    numbers = count()

    def named(call: Mapping[str, Any]) -> Mapping[str, Any]:
        ids[call["id"]] = f"functions.{call['function']['name']}:{next(numbers)}"
        return {**call, "id": ids[call["id"]]}

    def renamed(message: Message) -> Message:
        if id_ := ids.get(message.extras.get("tool_call_id")):
            return _with(message, tool_call_id=id_)
        return _with_each_call(message, named)

    return list(map(renamed, messages))


def arguments_as_text(messages: Sequence[Message]) -> list[Message]:
    """Some templates take arguments only as the API has them, in a string."""

    def restated(call: Mapping[str, Any]) -> Mapping[str, Any]:
        text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return {**call, "function": {**call["function"], "arguments": text}}

    return [_with_each_call(message, restated) for message in messages]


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


def alternating(messages: Sequence[Message]) -> list[Message]:
    """The user begins, and each of the user's messages has one answer, after any rounds of calls.

    Neighbouring texts of one role are joined. Where that is not enough, a blank message is added.
    """
    messages = with_one_system(messages)
    system = leading_system(messages)
    dialogue: list[Message] = []
    for key, group in groupby(messages[len(system) :], _joinable):
        run = list(group)
        if key and len(run) > 1:
            run = [run[-1].with_parts(chain(*(m.parts for m in run)), separator="\n\n")]
        for message in run:
            answered = not dialogue or _is_answer(dialogue[-1])
            if answered != (message.role == "user"):
                dialogue.append(Message("user" if answered else "assistant", _BLANK))
            empty = _is_answer(message) and not message.content
            dialogue.append(replace(message, content=_BLANK) if empty else message)
    return system + (dialogue or [Message("user", _BLANK)])


def text_before_calls(messages: Sequence[Message]) -> list[Message]:
    """The text of a message that also has calls becomes a message of its own."""
    restated = []
    for message in messages:
        if _calls(message) and message.content.strip():
            restated += [Message("assistant", message.content), replace(message, content="")]
        else:
            restated.append(message)
    return restated


def system_in_last_question(messages: Sequence[Message]) -> list[Message]:
    """Of `alternating` messages. That is where Mistral's templates put it, when they show it."""
    first, *rest = messages
    if first.role != "system":
        return [first, *rest]
    last = max(index for index, message in enumerate(rest) if message.role == "user")
    rest[last] = rest[last].after(first.content)
    return rest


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


def _is_answer(message: Message) -> bool:
    return message.role == "assistant" and not _calls(message)


def _joinable(message: Message) -> str | None:
    """Its role, if it is only text and images. Joining would escape the markup of spelt calls."""
    is_text = message.role == "user" or _is_answer(message)
    return message.role if is_text and not isinstance(message.content, Verbatim) else None


def _calls(message: Message) -> list[Mapping[str, Any]]:
    return list(message.extras.get("tool_calls", ()))


def _with_each_call(
    message: Message, change: Callable[[Mapping[str, Any]], Mapping[str, Any]]
) -> Message:
    calls = list(map(change, _calls(message)))
    return _with(message, tool_calls=calls) if calls else message


def _with(message: Message, **extras: Any) -> Message:
    return replace(message, extras={**message.extras, **extras})
