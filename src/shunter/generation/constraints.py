"""Compiles what a request demands of its answer into token masks, with llguidance."""

import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from shunter.backends.step import TokenMask
from shunter.chat import Codec
from shunter.chat.markup import Grammar, ReplyForm
from shunter.chat.tools import Tool
from shunter.errors import RequestError
from shunter.generation.shapes import Shape

MAX_GRAMMAR_BYTES = 1 << 20
"""A request's schemas, patterns and tools together, as a grammar."""

_LIMITS = LLParserLimits(max_items_in_row=8192, verbose_errors=False)
_STACK_BYTES = 512 * MAX_GRAMMAR_BYTES
"""The library recurses along references, and an overflow would end the process, not the request."""
_STACK_SETTING = threading.Lock()
_LONGEST_REASON = 300
_ANCHOR = "\x02"


class GrammarConstraint:
    """One sequence's place in a grammar. The library releases the GIL while it makes a mask."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> "GrammarConstraint":
        return GrammarConstraint(self._matcher.deep_copy())

    def mask(self) -> TokenMask:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.int32)
        self._check()
        return mask

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = " ".join(self._matcher.get_error().partition("<backtrace>")[0].split())
            raise ValueError(reason[:_LONGEST_REASON])


class Compiler:
    """Safe to share between threads."""

    def __init__(self, codec: Codec, size: int, stop_tokens: Collection[int]) -> None:
        self._special = {spelling: id_ for id_, spelling in codec.spellings.special.items()}
        self._vocabulary = _Vocabulary(codec, size, stop_tokens)

    def compile(self, form: ReplyForm | None, shape: Shape | None, param: str) -> GrammarConstraint:
        """A tool that is not strict takes any arguments if its own schema cannot be enforced."""
        try:
            return self._compile(form, shape)
        except ValueError as error:
            reason = str(error)
        if form and form.use.tools:
            tools = {name: self._enforceable(form, tool) for name, tool in form.use.tools.items()}
            try:
                return self._compile(replace(form, use=replace(form.use, tools=tools)), shape)
            except ValueError as error:
                reason = str(error)
        raise RequestError(f"{param} cannot be enforced: {reason}", param=param)

    def _enforceable(self, form: ReplyForm, tool: Tool) -> Tool:
        try:
            self._compile(replace(form, use=replace(form.use, tools={tool.name: tool})), None)
        except ValueError as error:
            if tool.strict:
                message = f"The schema of the strict tool {tool.name} cannot be enforced: {error}"
                raise RequestError(message, param="tools") from None
            return tool.model_copy(update={"parameters": {"type": "object"}})
        return tool

    def _compile(self, form: ReplyForm | None, shape: Shape | None) -> GrammarConstraint:
        grammar = Grammar(self._special)
        answer = shape.rule(grammar) if shape else None
        source = grammar.source(form.markup.rule(grammar, form, answer) if form else answer or "")
        if len(source) > MAX_GRAMMAR_BYTES:
            raise RequestError(f"Schemas and tools together exceed {MAX_GRAMMAR_BYTES >> 20} MiB")
        tokenizer = self._vocabulary.tokenizer()
        matcher = _on_deep_stack(lambda: LLMatcher(tokenizer, source, log_level=0, limits=_LIMITS))
        constraint = GrammarConstraint(matcher)
        constraint.mask()  # Some faults show only now, and they should be a 400 too.
        return constraint


def _on_deep_stack(build: Callable[[], LLMatcher]) -> LLMatcher:
    """The stack is only address space until it is used, and it goes with its thread."""
    with ThreadPoolExecutor(1, "shunter-grammar") as thread:
        with _STACK_SETTING:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                matcher = thread.submit(build)
            finally:
                threading.stack_size(usual)
        return matcher.result()


class _Vocabulary:
    """Our own spellings in the shape that the library asks for, so both read a token alike."""

    bos_token_id = None

    def __init__(self, codec: Codec, size: int, stop_tokens: Collection[int]) -> None:
        self._codec = codec
        self._size = size
        self._stop_tokens = sorted(stop_tokens)
        self._lock = threading.Lock()
        self._tokenizer: LLTokenizer | None = None
        self._anchor = len(codec.encode(_ANCHOR))

    def tokenizer(self) -> LLTokenizer:
        """Built when first needed: it takes about a second."""
        with self._lock:
            if self._tokenizer is None:
                self.tokens = [self._codec.spellings[token] for token in range(self._size)]
                self.special_token_ids = [
                    t for t in self._codec.spellings.special if t < self._size
                ]
                self.eos_token_id = self._stop_tokens[0]
                self._tokenizer = LLTokenizer(TokenizerWrapper(self), eos_token=self._stop_tokens)
            return self._tokenizer

    def __call__(self, text: bytes) -> list[int]:
        """The tokens of text that the grammar forces. They must spell exactly that text.

        The anchor takes the space that SentencePiece puts in front.
        """
        tokens = self._codec.encode_plain(_ANCHOR + text.decode())[self._anchor :]
        if self._tokenizer and b"".join(map(self._codec.spellings.__getitem__, tokens)) != text:
            return self._tokenizer.greedy_tokenize(text.decode())
        return tokens
