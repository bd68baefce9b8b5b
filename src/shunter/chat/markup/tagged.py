"""The usual layout of a reply: perhaps a thought between tags, then text and calls."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from shunter.chat.markup.form import Opening, ReplyForm
from shunter.chat.markup.fragments import Kind, Transcript
from shunter.chat.markup.grammar import SPACE, Grammar, either
from shunter.chat.markup.scanner import Scanner, Steps
from shunter.chat.tools import Tool, ToolUse


class Tags(NamedTuple):
    start: str
    end: str


class CallFormat(Protocol):
    @property
    def openers(self) -> tuple[str, ...]:
        """Each announces calls. The first is the one that the model was taught."""

    @property
    def inner_markers(self) -> tuple[str, ...]: ...

    @property
    def bare(self) -> bool:
        """A reply that begins with a brace can be a call, with no opener."""

    def read(self, scanner: Scanner, out: Transcript, tools: Mapping[str, Tool]) -> Steps[None]:
        """Reads what follows one opener. It gives up as soon as that cannot be a call."""

    def rule(self, grammar: Grammar, use: ToolUse) -> str:
        """All that follows the first opener."""


@dataclass(frozen=True, slots=True)
class Tagged:
    calls: CallFormat
    thought: Tags | None = None
    answer: Tags | None = None
    """Around the text that follows a thought."""
    terminators: Collection[str] = ()

    @property
    def markers(self) -> Collection[str]:
        tags = (*(self.thought or ()), *(self.answer or ()))
        return (*self.calls.openers, *self.calls.inner_markers, *tags)

    @property
    def end_of_thought(self) -> str:
        return self.thought.end if self.thought else ""

    def opening(self, prompt: str, *, continued: bool) -> Opening:
        if not self.thought or prompt.rstrip().endswith(self.thought.end):
            return Opening.ANSWERING
        if prompt.rstrip().endswith(self.thought.start):
            return Opening.THINKING
        return Opening.ANSWERING if continued else Opening.MAY_THINK

    def empty_thought(self, prompt: str) -> str:
        opening = self.opening(prompt, continued=False)
        if not self.thought or opening is Opening.ANSWERING:
            return ""
        start = f"{self.thought.start}\n" if opening is Opening.MAY_THINK else ""
        return f"{start}\n{self.thought.end}\n\n"

    def read(self, scanner: Scanner, out: Transcript, form: ReplyForm) -> Steps[None]:
        yield from scanner.space(out.write)
        closers: tuple[str, ...] = ()
        if self.thought and form.opening is not Opening.ANSWERING:
            opened = yield from scanner.accept(self.thought.start)
            if opened or form.opening is Opening.THINKING:
                out.begin(Kind.REASONING)
                yield from scanner.until((self.thought.end,), out.write)
                out.begin(Kind.TEXT)
                yield from scanner.space(out.write)
                if self.answer and (yield from scanner.accept(self.answer.start)):
                    closers = (self.answer.end,)
                    yield from scanner.space(out.write)

        tools = form.use.tools
        openers = self.calls.openers if tools else ()
        if tools and self.calls.bare and (yield from scanner.peek()) == "{":
            yield from self._read_calls(scanner, out, tools, "")
        elif opener := (yield from scanner.accept(*openers)):
            yield from self._read_calls(scanner, out, tools, opener)
        if form.shaped and not out.calls:
            openers = ()
        while marker := (yield from scanner.until(openers + closers, out.write)):
            if marker in closers:
                out.begin(Kind.TEXT)
            else:
                yield from self._read_calls(scanner, out, tools, marker)

    def rule(self, grammar: Grammar, form: ReplyForm, answer: str | None) -> str:
        body = self._body(grammar, form, answer)
        if not self.thought or form.opening is Opening.ANSWERING:
            return body
        thought = f"{grammar.through(self.thought.end)} {SPACE}"
        if form.opening is Opening.THINKING:
            return f"{thought} {body}"
        return f"({grammar.marker(self.thought.start)} {thought})? {body}"

    def _read_calls(
        self, scanner: Scanner, out: Transcript, tools: Mapping[str, Tool], opener: str
    ) -> Steps[None]:
        """What turns out not to be a call is text, opener and all."""
        before = out.calls
        scanner.record()
        yield from self.calls.read(scanner, out, tools)
        text = scanner.recorded()
        if scanner.cut:
            return
        if out.calls > before:
            out.begin(Kind.TEXT)
        else:
            out.write(opener + text)

    def _body(self, grammar: Grammar, form: ReplyForm, answer: str | None) -> str:
        use, openers = form.use, self.calls.openers
        # Free text must not pass for the start of a thought or of a bare call.
        starts = [self.thought.start] if self.thought else []
        if not use.tools:
            return answer or grammar.text(without=openers, not_opening=starts)
        calls = grammar.rule(self.calls.rule(grammar, use))
        opener = either(map(grammar.marker, openers))
        at_once = f"{opener}{'?' if self.calls.bare else ''} {calls}"
        if use.required:
            return at_once
        if answer:
            return either([answer, at_once])
        text = grammar.text(without=openers, not_opening=starts + ["{"] * self.calls.bare)
        after_text = either(grammar.through(marker, text) for marker in openers)
        return either([text, f"{after_text} {calls}", *[calls] * self.calls.bare])
