"""The usual layout of a reply: perhaps a thought between tags, then text and calls."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from shunter.chat.markup.form import Opening, ReplyForm
from shunter.chat.markup.fragments import Kind, Transcript
from shunter.chat.markup.grammar import SPACE, Grammar, either
from shunter.chat.markup.scanner import Scanner, Steps, discard
from shunter.chat.tools import Tool, ToolUse

Escape = Callable[[str], str]
"""Makes a caller's text plain, whatever special tokens it spells."""

_BLANK = r"/[ \n]{0,4}/"


class Tags(NamedTuple):
    start: str
    end: str


class Thought(NamedTuple):
    start: str
    end: str
    fillers: tuple[str, ...] = ()
    """The layout's other markers, which stand around the text and mean nothing to a reader."""
    is_message: bool = False
    """It is a message of its own, so it ends as any other does."""


class CallFormat(Protocol):
    @property
    def openers(self) -> tuple[str, ...]:
        """Each announces calls. The first is the one that the model was taught."""

    @property
    def shortcuts(self) -> tuple[str, ...]:
        """How calls begin when the model forgets the opener. No grammar lets it."""

    @property
    def inner_markers(self) -> tuple[str, ...]: ...

    @property
    def bare(self) -> bool:
        """A reply that begins with a brace can be a call, with no opener."""

    @property
    def ends_thought(self) -> bool:
        """The model can go from its thought to a call without closing the thought."""

    @property
    def terminators(self) -> tuple[str, ...]:
        """Tokens that end a reply after its calls."""

    def read(
        self, scanner: Scanner, out: Transcript, tools: Mapping[str, Tool], *, announced: bool
    ) -> Steps[None]:
        """Reads what follows one opener. It gives up as soon as that cannot be a call.

        Calls that no opener has `announced` must name one of the tools.
        """

    def rule(self, grammar: Grammar, use: ToolUse) -> str:
        """All that follows the first opener."""

    def spell(self, calls: Sequence[Mapping[str, Any]], escape: Escape) -> str:
        """As the model writes them."""


@dataclass(frozen=True, slots=True)
class Tagged:
    calls: CallFormat
    thought: Thought | None = None
    answer: Tags | None = None
    """Around the text that follows a thought."""

    @property
    def terminators(self) -> Collection[str]:
        return self.calls.terminators

    @property
    def markers(self) -> Collection[str]:
        tags = (*(self.thought[:2] if self.thought else ()), *(self.answer or ()), *self._fillers)
        return (*self._starts_of_calls, *self.calls.inner_markers, *tags)

    @property
    def _starts_of_calls(self) -> tuple[str, ...]:
        return self.calls.openers + self.calls.shortcuts

    @property
    def _fillers(self) -> tuple[str, ...]:
        return self.thought.fillers if self.thought else ()

    @property
    def end_of_thought(self) -> str:
        return self.thought.end if self.thought else ""

    def opening(self, prompt: str, *, continued: bool) -> Opening:
        if not self.thought:
            return Opening.ANSWERING
        start, end, fillers, is_message = self.thought
        if prompt.rstrip().endswith(start + end if is_message else (end, *fillers)):
            return Opening.ANSWERING
        if prompt.rstrip().endswith(start):
            return Opening.THINKING
        return Opening.ANSWERING if continued else Opening.MAY_THINK

    def empty_thought(self, prompt: str) -> str:
        opening = self.opening(prompt, continued=False)
        if not self.thought or opening is Opening.ANSWERING:
            return ""
        start, end, _, is_message = self.thought
        gap = "" if is_message else "\n"
        return (start + gap if opening is Opening.MAY_THINK else "") + gap + end + 2 * gap

    def read(self, scanner: Scanner, out: Transcript, form: ReplyForm) -> Steps[None]:
        yield from scanner.space(out.write)
        closers = tuple(filler.lstrip() for filler in self._fillers)
        if self.thought and form.opening is not Opening.ANSWERING:
            opened = yield from scanner.accept(self.thought.start.lstrip())
            if opened or form.opening is Opening.THINKING:
                yield from self._read_thought(scanner, out, form, self.thought.end)
                yield from scanner.space(out.write)
                if self.answer and (yield from scanner.accept(self.answer.start)):
                    closers += (self.answer.end,)
                    yield from scanner.space(out.write)
        while (yield from scanner.accept(*closers)):
            out.begin(Kind.TEXT)
            yield from scanner.space(out.write)

        tools = form.use.tools
        openers = self._looked_for(form)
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
        if self._fillers:
            body = f"{self._filling(grammar)}? {body} {self._filling(grammar)}?"
        if not self.thought or form.opening is Opening.ANSWERING:
            return body
        thought = f"{grammar.through(self.thought.end)} {SPACE}"
        if form.opening is Opening.THINKING:
            return f"{thought} {body}"
        return f"({grammar.through(self.thought.start, _BLANK)} {thought})? {body}"

    def _filling(self, grammar: Grammar) -> str:
        """Without an empty thought, which the lexer could not tell from the start of another."""
        start = self.thought.start if self.thought else ""
        markers = (grammar.marker(f) for f in self._fillers if not f.startswith(start))
        return grammar.rule(f"{either(markers)}{{1,3}}")

    def _looked_for(self, form: ReplyForm) -> tuple[str, ...]:
        if not form.use.tools:
            return ()
        return self._starts_of_calls if form.is_free else self.calls.openers

    def _read_thought(
        self, scanner: Scanner, out: Transcript, form: ReplyForm, end: str
    ) -> Steps[None]:
        """Calls in it are drafts, unless the reply ends with them: those are left to be read."""
        out.begin(Kind.REASONING)
        thought, calls = Scanner(), list[str]()
        steps = self._hold_back_calls(thought, out, form, calls)

        def feed(text: str) -> None:
            thought.feed(text)
            next(steps, None)

        yield from scanner.until((end,), feed)
        thought.end(cut=scanner.cut)
        next(steps, None)
        if calls:
            out.kind = Kind.TEXT  # Or a thinking budget would close the thought again meanwhile.
            yield from scanner.space(discard)
            if (yield from scanner.peek()) or scanner.cut:
                out.kind = Kind.REASONING
                out.write("".join(calls))
            else:
                scanner.put_back("".join(calls))
        out.begin(Kind.TEXT)

    def _hold_back_calls(
        self, thought: Scanner, out: Transcript, form: ReplyForm, held: list[str]
    ) -> Steps[None]:
        """Writes a thought, except for the text of the calls that it ends with."""

        def write(text: str) -> None:
            if held and not text.strip():
                held.append(text)
            else:
                out.write("".join(held) + text)
                held.clear()

        # To a grammar, all that comes before the end is thought, so it checks no call there.
        openers = self._looked_for(form) if self.calls.ends_thought and form.is_free else ()
        while opener := (yield from thought.until(openers, write)):
            draft = Transcript()
            text = yield from self._try_calls(thought, draft, form.use.tools, opener)
            (held.append if draft.calls else write)(text)

    def _read_calls(
        self, scanner: Scanner, out: Transcript, tools: Mapping[str, Tool], opener: str
    ) -> Steps[None]:
        """What turns out not to be a call is text, opener and all."""
        before = out.calls
        text = yield from self._try_calls(scanner, out, tools, opener)
        if scanner.cut:
            return
        if out.calls > before:
            out.begin(Kind.TEXT)
        else:
            out.write(text)

    def _try_calls(
        self, scanner: Scanner, out: Transcript, tools: Mapping[str, Tool], opener: str
    ) -> Steps[str]:
        """Returns the text that this took, from the opener on."""
        if opener in self.calls.shortcuts:
            scanner.put_back(opener)
            opener = ""
        scanner.record()
        yield from self.calls.read(scanner, out, tools, announced=bool(opener))
        return opener + scanner.recorded()

    def _body(self, grammar: Grammar, form: ReplyForm, answer: str | None) -> str:
        use, openers = form.use, self.calls.openers
        # Free text must not pass for the start of a thought or of a bare call.
        starts = [self.thought.start.lstrip()] if self.thought else []
        if not use.tools:
            return answer or grammar.text(without=self._starts_of_calls, not_opening=starts)
        calls = grammar.rule(self.calls.rule(grammar, use))
        opener = either(grammar.through(marker, _BLANK) for marker in openers)
        at_once = f"{opener}{'?' if self.calls.bare else ''} {calls}"
        if use.required:
            return at_once
        if answer:
            return either([answer, at_once])
        text = grammar.text(
            without=self._starts_of_calls, not_opening=starts + ["{"] * self.calls.bare
        )
        after_text = either(grammar.through(marker, text) for marker in openers)
        if self._fillers:
            after_text = either([after_text, f"{text} {self._filling(grammar)} {opener}"])
        return either([text, f"{after_text} {calls}", *[calls] * self.calls.bare])
