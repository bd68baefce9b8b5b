"""Divides the context window between a prompt and its answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from shunter.chat.inputs import ChatInput
from shunter.chat.messages import Message
from shunter.chat.rolling import Encoder, Fitted, RollingContext, newest_turn
from shunter.chat.tokenizer import Tokenizer
from shunter.errors import RequestError

_LARGEST_RESERVE = 1024
"""The most room that an answer gets at the cost of old turns."""
_COUNTED_WINDOWS = 8
"""A prompt that will be refused is not tokenised beyond this many windows."""


@dataclass(frozen=True, slots=True)
class ContextMetrics:
    """What was done to a conversation to make it fit."""

    policy: Literal["rolling_summary", "disabled"]
    compressed: bool
    max_seq_len: int
    reserved_output_tokens: int
    available_prompt_tokens: int
    original_messages: int
    original_tokens: int
    prompt_tokens: int
    retained_messages: int
    summarized_messages: int
    dropped_messages: int
    cut_messages: int
    """Those of the retained messages that lost their middle, or an image."""
    summary_tokens: int
    tokens_saved: int


@dataclass(frozen=True, slots=True)
class Window:
    size: int
    tokenizer: Tokenizer
    managed: bool
    """Whether the server shortens chats at all."""
    i64: bool
    """See `TextGeneration.i64_context`."""

    @property
    def counted(self) -> int:
        """The `limit` to encode with, until it is known that a prompt will be served."""
        return _COUNTED_WINDOWS * self.size

    def fit(
        self,
        request: ChatInput,
        messages: Sequence[Message],
        tokens: list[int],
        limit: int,
        encode: Encoder,
    ) -> tuple[Fitted, ContextMetrics]:
        """`tokens` are those of all the messages, as far as they are `counted`."""
        managed = self.managed and request.context_management is not False
        original, room = len(tokens), self.size - len(tokens)
        # A limit that nobody asked for is no reason to refuse a prompt.
        asked = request.output_limit is not None and not request.limit_is_ceiling
        reserve = limit
        if limit > room and not (self.i64 and limit <= self.size // 2 and (managed or asked)):
            reserve = min(limit, _LARGEST_RESERVE, max(1, self.size // 4))
            if room > 0:
                reserve = min(reserve, room)

        fitted = Fitted(tokens, messages) if reserve <= room else None
        cuts = self.i64 or request.context_management is True
        if managed and not fitted:
            fitted = self._shortened(messages, encode, self.size - reserve, cuts=cuts)
        if not fitted:
            advice = ' With "context_management": true, the messages would be cut to fit.'
            raise self.overflow(original, reserve, "messages", advice * (managed and not cuts))

        if original > self.counted:
            original = len(encode(messages, None))
        length = len(fitted.tokens)
        reserve = min(reserve, self.size - length)
        summarized = fitted.summary.messages if fitted.summary else 0
        return fitted, ContextMetrics(
            policy="rolling_summary" if managed else "disabled",
            compressed=fitted.tokens is not tokens,
            max_seq_len=self.size,
            reserved_output_tokens=reserve,
            available_prompt_tokens=self.size - reserve,
            original_messages=len(messages),
            original_tokens=original,
            prompt_tokens=length,
            retained_messages=fitted.retained,
            summarized_messages=summarized,
            dropped_messages=len(messages) - fitted.retained - summarized,
            cut_messages=fitted.cut,
            summary_tokens=fitted.summary.tokens if fitted.summary else 0,
            tokens_saved=max(0, original - length),
        )

    def overflow(self, prompt: int, output: int, param: str, advice: str = "") -> RequestError:
        over = "over " * (prompt > self.counted)
        prompt = min(prompt, self.counted)
        # Clients recognise this opening, and shorten their history when they see it.
        return RequestError(
            f"This model's maximum context length is {self.size} tokens. The request needs "
            f"{over}{prompt + output}: {over}{prompt} for the {param} and {output} for the answer."
            + advice,
            param=param,
            code="context_length_exceeded",
        )

    def _shortened(
        self, messages: Sequence[Message], encode: Encoder, budget: int, *, cuts: bool
    ) -> Fitted | None:
        if self.i64:  # Its authors' server moves every system message to the top.
            messages = sorted(messages, key=lambda message: message.role != "system")
        rolling = RollingContext(self.tokenizer, encode, budget)
        stepped = None if self.i64 else rolling.drop_steps(messages, self.size)
        if fitted := stepped or rolling.drop_turns(messages):
            return fitted
        if cuts:
            return rolling.cut(messages)
        # What may not be cut can have the room that was kept for the answer.
        kept = newest_turn(messages)
        tokens = encode(kept, self.size)
        return Fitted(tokens, kept) if len(tokens) < self.size else None
