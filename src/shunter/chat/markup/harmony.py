"""Replies that are a series of messages, each with a header that says what it is.

<|channel|>analysis<|message|>THOUGHT<|end|>
<|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{...}<|call|>
<|start|>assistant<|channel|>final<|message|>TEXT<|return|>
"""

import re
from collections.abc import Collection
from dataclasses import dataclass

from shunter.chat.markup.form import Opening, ReplyForm
from shunter.chat.markup.fragments import Kind, Transcript
from shunter.chat.markup.grammar import ANY, Grammar, either, literal
from shunter.chat.markup.scanner import Scanner, Steps
from shunter.chat.tools import Tool

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"

_ENDS = (END, CALL, RETURN)
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")


@dataclass(frozen=True, slots=True)
class Harmony:
    markers: Collection[str] = (START, CHANNEL, CONSTRAIN, MESSAGE, *_ENDS)
    terminators: Collection[str] = (CALL, RETURN)
    end_of_thought: str = f"{END}{START}assistant"

    def opening(self, prompt: str, *, continued: bool) -> Opening:
        return Opening.ANSWERING if continued else Opening.MAY_THINK

    def empty_thought(self, prompt: str) -> str:
        return f"{CHANNEL}analysis{MESSAGE}{self.end_of_thought}"

    def read(self, scanner: Scanner, out: Transcript, form: ReplyForm) -> Steps[None]:
        if form.opening is Opening.ANSWERING:
            yield from scanner.until(_ENDS, out.write)
        while True:
            header, opened = yield from scanner.text_until(MESSAGE)
            if not opened:
                break
            recipient = _RECIPIENT.search(header)
            if recipient and form.use.tools:
                out.begin_call(recipient[1])
            else:
                thought = recipient or f"{CHANNEL}analysis" in header
                out.begin(Kind.REASONING if thought else Kind.TEXT)
            yield from scanner.until(_ENDS, out.write)
        # A model that forgets its headers has still answered.
        if header.strip() and "<|" not in header and not scanner.cut:
            out.begin(Kind.TEXT)
            out.write(header)

    def rule(self, grammar: Grammar, form: ReplyForm, answer: str | None) -> str:
        if form.opening is Opening.ANSWERING and not form.use.required:
            return answer or ANY
        start, channel, message = map(grammar.marker, (START, CHANNEL, MESSAGE))
        rest = f'{grammar.through(END)} {start} "assistant"'
        endings = [_call_rule(grammar, tool) for tool in form.use.tools.values()]
        if not form.use.required:
            endings.append(f'{channel} "final" {message} {answer or ANY}')
        if form.opening is Opening.ANSWERING:
            return f"{rest} {either(endings)}"
        return f'({channel} "analysis" {message} {rest})? {either(endings)}'


def _call_rule(grammar: Grammar, tool: Tool) -> str:
    """The recipient can come before the channel or after it."""
    channel, constrain, message = map(grammar.marker, (CHANNEL, CONSTRAIN, MESSAGE))
    recipient = f" to=functions.{tool.name}"
    headers = [
        f"{channel} {literal(f'commentary{recipient} ')}",
        f'{literal(recipient)} {channel} "commentary "',
    ]
    return f'{either(headers)} {constrain}? "json" {message} {grammar.arguments(tool)}'
