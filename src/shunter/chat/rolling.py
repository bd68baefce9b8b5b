"""Fits a conversation of any length into a budget of tokens, without calling the model."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from shunter.chat.messages import Message, images_of, leading_system
from shunter.chat.summary import Summary, summarize
from shunter.chat.tokenizer import Tokenizer
from shunter.vision import Image

_RECENT_TURNS = 2
_LARGEST_SUMMARY, _SMALLEST_FIRST_SUMMARY = 256, 16
_SUMMARY_STEP = 8
_MOST_CUTS = 64
_SHORTEST_CUT = 4
_CUT_MARGIN = 4
_CUT_MARKER = "\n[…]\n"
_HEAD_SHARE = 0.65
_TEXT_SHARE = 0.25
"""Of the budget, what text can keep at the cost of an image."""
_FIRST_REACH = 1024
_STEP_SHARE, _STEP_TURNS = 1 / 3, 8
"""Old turns go in steps of this share of the dialogue's room, or of this many turns if larger."""
_LARGEST_STEP_SHARE = 3 / 4
_MEAN_FILL = 0.635
"""Of the window, if a prompt fell short of its budget by half a step. It is a little more."""
_MESSAGE_MARKUP = 8
"""About how many tokens a template puts around a message."""

Encoder = Callable[[Sequence[Message], int | None], list[int]]
"""Makes a prompt of messages. It may stop once it has more tokens than the limit."""


@dataclass(frozen=True, slots=True)
class Fitted:
    tokens: list[int]
    shown: Sequence[Message]
    """The summary, and those of the caller's messages that are still there, whole or cut."""
    summary: Summary | None = None
    cut: int = 0

    @property
    def retained(self) -> int:
        return len(self.shown) - bool(self.summary)


class RollingContext:
    """Shortens conversations that do not fit, giving up the least valuable text first."""

    def __init__(self, tokenizer: Tokenizer, encode: Encoder, budget: int) -> None:
        self._tokenizer = tokenizer
        self._encoder = encode
        self._budget = budget
        self._allowance = min(_LARGEST_SUMMARY, max(_SMALLEST_FIRST_SUMMARY, budget // 4))

    def drop_steps(self, messages: Sequence[Message], window: int) -> Fitted | None:
        """Keeps as many steps of old turns as fit beside a summary of full size.

        Steps are counted from the start of the conversation. Its prompt therefore opens in the
        same way, and stays cached, until it has grown by a whole step.
        """
        system, dialogue = _divided(messages)
        room = self._budget - self._allowance - _MESSAGE_MARKUP
        framing = len(self._encode([*system, Message("user", "")], tolerance=0))
        kept = None
        for start in reversed(self._steps(dialogue, room - framing, window)):
            messages = [*system, *_instructions(dialogue[:start]), *dialogue[start:]]
            if len(self._encode(messages, tolerance=0)) > room:
                break
            kept = start
        if kept is None:
            return None
        return self._summarized(system, dialogue[:kept], dialogue[kept:])

    def drop_turns(self, messages: Sequence[Message]) -> Fitted | None:
        """Keeps the system messages and the newest turns, whole, and a summary of what fits."""
        system, dialogue = _divided(messages)
        for start in _turn_starts(dialogue)[-_RECENT_TURNS:]:
            if fitted := self._summarized(system, dialogue[:start], dialogue[start:]):
                return fitted
        return None

    def cut(self, messages: Sequence[Message]) -> Fitted | None:
        """Cuts into the newest turn and the system messages. None if even that is not enough."""
        system, dialogue = _divided(messages)
        # An agent's turn is one request and many rounds of calls. The older rounds go first.
        turn = _turn_starts(dialogue)[-1]
        rounds = [i for i in _seams(dialogue) if i > turn and _follows_result(dialogue, i)]
        older, recent = dialogue[:turn], dialogue[turn:]
        while rounds:
            start, rounds = rounds[len(rounds) // 2], rounds[len(rounds) // 2 + 1 :]
            older = [*dialogue[:turn], *dialogue[turn + 1 : start]]
            recent = [dialogue[turn], *dialogue[start:]]
            if fitted := self._summarized(system, older, recent):
                return fitted
        whole = [*system, *_instructions(older), *recent]
        if fitted := self._cut_down(self._with_fewer_images(whole)):
            cut = sum(a.parts != b.parts for a, b in zip(whole, fitted.shown, strict=True))
            return replace(fitted, cut=cut)
        return None

    def _steps(self, dialogue: Sequence[Message], room: int, window: int) -> list[int]:
        """The turns that begin a step. After each step the whole prompt is read again.

        A message is measured alone, so that no later one changes its length.
        """
        if room <= 0:
            return []
        question, answer = Message("user", "a"), Message("assistant", "a")
        one, three = (
            len(self._encode(probe, tolerance=0))
            for probe in ([question], [question, answer, question])
        )
        markup = max(0, (three - one) / 2 - 1)

        def length(message: Message) -> float:
            text = message.content + str(message.extras.get("tool_calls", ""))
            tokens = self._tokenizer.encode(self._tokenizer.escape(text), limit=room)
            return len(tokens) + sum(image.rows for image in images_of([message])) + markup

        largest = min(_LARGEST_STEP_SHARE * room, 2 * (self._budget - _MEAN_FILL * window))
        steps, size, turns = [], 0.0, 0
        for start, end in pairwise(_turn_starts(dialogue)):
            turn = sum(map(length, dialogue[start:end]))
            enough = _STEP_SHARE * room if turns >= _STEP_TURNS else largest
            if size and size + turn / 2 > enough:
                steps.append(start)
                size = turns = 0
            size, turns = size + turn, turns + 1
        return steps

    def _summarized(
        self, system: list[Message], older: list[Message], recent: list[Message]
    ) -> Fitted | None:
        system = [*system, *_instructions(older)]
        older = [message for message in older if message.role != "system"]
        retained = [*system, *recent]
        bare = self._encode(retained, tolerance=0)
        if len(bare) > self._budget:
            return None
        allowance = self._allowance
        while older and allowance >= _SUMMARY_STEP:
            summary = summarize(older, allowance, self._tokenizer)
            shown = [*system, Message("system", summary.text), *recent]
            tokens = self._encode(shown, allowance)
            if len(tokens) <= self._budget:
                return Fitted(tokens, shown, summary)
            allowance -= max(_SUMMARY_STEP, len(tokens) - self._budget)
        return Fitted(bare, retained)

    def _with_fewer_images(self, messages: list[Message]) -> list[Message]:
        """Drops whole images, oldest first, until a cut of the text would be enough.

        The newest stays: to answer as if no image had been sent would be worse than to refuse.
        """
        images = images_of(messages)
        if len(images) < 2:
            return messages
        texts, most = _texts(messages), int(_TEXT_SHARE * self._budget)
        plain = self._tokenizer.encode(self._tokenizer.escape("\n".join(texts)), limit=most)
        room = self._budget - min(len(plain), most)
        blank = _with_texts(messages, [""] * len(texts))

        def fits(dropped: int) -> bool:
            return len(self._encode(_without(blank, images[:dropped]), tolerance=0)) <= room

        return _without(messages, images[: bisect_left(range(len(images) - 1), True, key=fits)])

    def _cut_down(self, messages: list[Message]) -> Fitted | None:
        """Takes the middle out of the longest text, again and again."""
        # Several oversized texts must be measured whole, to find which is the longest.
        texts = _texts(messages)
        oversized = [i for i, text in enumerate(texts) if self._overflows(text)]
        if len(oversized) == 1:
            texts[oversized[0]] = self._abridged(texts[oversized[0]])
        contents = [self._tokenizer.encode_plain(text) for text in texts] or [[]]
        for _ in range(_MOST_CUTS + 1):
            longest = max(range(len(contents)), key=lambda i: len(contents[i]))
            content = contents[longest]
            messages = _with_texts(messages, texts)
            tokens = self._encode(messages, tolerance=len(content))
            overflow = len(tokens) - self._budget
            if overflow <= 0:
                return Fitted(tokens, messages)
            if len(content) <= _SHORTEST_CUT:
                break
            text = self._cut(content, max(_SHORTEST_CUT, len(content) - overflow - _CUT_MARGIN))
            texts[longest] = text
            contents[longest] = self._tokenizer.encode_plain(text)
        return None

    def _abridged(self, text: str) -> str:
        """Drops, unread, a middle that no cut could keep.

        That lowers the text's length and the overflow alike, so the cut stays the same.
        """
        reach = _FIRST_REACH
        while 4 * reach < len(text):
            # It ends at spaces, if there are any, since no token before one depends on the rest.
            head = max(reach, text.find(" ", reach, 2 * reach))
            tail = text.rfind(" ", -2 * reach, -reach)
            tail = -reach if tail < 0 else tail
            if self._overflows(text[:head]) and self._overflows(text[tail:]):
                return text[:head] + text[tail:]
            reach *= 2
        return text

    def _overflows(self, text: str) -> bool:
        return (
            len(self._tokenizer.encode(self._tokenizer.escape(text), limit=self._budget))
            > self._budget
        )

    def _cut(self, tokens: list[int], length: int) -> str:
        marker = self._tokenizer.encode_plain(_CUT_MARKER)
        kept = max(1, length - len(marker))
        head = max(1, int(_HEAD_SHARE * kept))
        ending = [*marker, *tokens[head - kept :]] if kept > head else []
        return self._tokenizer.decode([*tokens[:head], *ending])

    def _encode(self, messages: Sequence[Message], tolerance: int) -> list[int]:
        """The prompt, unless it overflows by more than `tolerance`: then only enough to show so.

        No step's outcome depends on an overflow beyond its tolerance, and not measuring it keeps
        the whole cost linear.
        """
        return self._encoder(messages, self._budget + tolerance)


def newest_turn(messages: Sequence[Message]) -> list[Message]:
    """After the system messages."""
    system, dialogue = _divided(messages)
    start = _turn_starts(dialogue)[-1]
    return [*system, *_instructions(dialogue[:start]), *dialogue[start:]]


def _divided(messages: Sequence[Message]) -> tuple[list[Message], list[Message]]:
    """The system messages that open a chat, and the dialogue with any later ones."""
    system = leading_system(messages)
    return system, list(messages[len(system) :])


def _instructions(older: Sequence[Message]) -> list[Message]:
    """System messages outlast their turns. Of a reminder that is repeated, the last one does."""
    newest = {m.content: m for m in reversed(older) if m.role == "system"}
    return list(reversed(newest.values()))


def _turn_starts(dialogue: Sequence[Message]) -> list[int]:
    return [0, *(i for i in _seams(dialogue) if dialogue[i].role == "user")]


def _follows_result(dialogue: Sequence[Message], index: int) -> bool:
    """System messages belong to the round before them."""
    spoken = (dialogue[i].role for i in range(index - 1, -1, -1) if dialogue[i].role != "system")
    return dialogue[index].role != "system" and next(spoken) == "tool"


def _texts(messages: Sequence[Message]) -> list[str]:
    return [part for message in messages for part in message.parts if isinstance(part, str)]


def _with_texts(messages: Sequence[Message], texts: Sequence[str]) -> list[Message]:
    new = iter(texts)
    return [
        m.with_parts([next(new) if isinstance(p, str) else p for p in m.parts]) for m in messages
    ]


def _without(messages: Sequence[Message], images: Sequence[Image]) -> list[Message]:
    return [m.with_parts([p for p in m.parts if p not in images], "\n") for m in messages]


def _seams(dialogue: Sequence[Message]) -> list[int]:
    """The places where a dialogue can be divided without parting a call from its result."""
    seams, result_follows = [], False
    for index in range(len(dialogue) - 1, 0, -1):
        message = dialogue[index]
        if message.role in ("assistant", "tool"):
            result_follows = message.role == "tool"
        if not result_follows:
            seams.append(index)
    return seams[::-1]
