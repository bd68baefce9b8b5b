"""Builds llguidance's matchers. Run as a program, it is the process in which they are tried first.

It then reads two lines of JSON for each grammar, and answers with one. It imports nothing of
Shunter's, so that it starts quickly and stays small.
"""

import json
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import TypeVar

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

T = TypeVar("T")

_LIMITS = LLParserLimits(max_items_in_row=8192, verbose_errors=False)
_STACK_BYTES = 512 << 20
"""The library recurses along references, and an overflow would end the process, not the request."""
_HEAP_BYTES = 512 << 20
_STACK_SETTING = threading.Lock()
_LONGEST_REASON = 300


def build(tokenizer: LLTokenizer, source: str) -> LLMatcher:
    return _on_deep_stack(lambda: _build(tokenizer, source))


def _build(tokenizer: LLTokenizer, source: str) -> LLMatcher:
    matcher = LLMatcher(tokenizer, source, log_level=0, limits=_LIMITS)
    matcher.compute_bitmask()  # Some faults show only now, and they should be a 400 too.
    return matcher


def _on_deep_stack(work: Callable[[], T]) -> T:
    """The stack is only address space until it is used, and it goes with its thread."""
    with ThreadPoolExecutor(1, "shunter-grammar") as thread:
        with _STACK_SETTING:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                result = thread.submit(work)
            finally:
                threading.stack_size(usual)
        return result.result()


def fault(matcher: LLMatcher) -> str:
    """In one line. Empty if there is none."""
    reason = " ".join(matcher.get_error().partition("<backtrace>")[0].split())
    if "grammar.symbols.len()" in reason:
        return "as a grammar it has over 65,000 symbols, which is about 9,000 properties"
    if reason.startswith("oneOf constraints"):
        return "oneOf needs members that differ in type, or in a constant property. Use anyOf"
    return reason[:_LONGEST_REASON]


class _Bytes:
    """A vocabulary with a model's special tokens in their places, and single bytes for text."""

    bos_token_id = None

    def __init__(self, size: int, special: dict[str, int]) -> None:
        self._size = size
        self.tokens = [b""] * size + [bytes([byte]) for byte in range(256)] + [b"<end>"]
        for spelling, token in special.items():
            self.tokens[token] = spelling.encode()
        self.eos_token_id = size + 256
        self.special_token_ids = [*special.values(), self.eos_token_id]

    def __call__(self, text: bytes) -> list[int]:
        return [self._size + byte for byte in text]


@lru_cache(maxsize=8)
def _stand_in(vocabulary: str) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Bytes(*json.loads(vocabulary))))


def _serve() -> None:
    for vocabulary in sys.stdin:
        tokenizer = _stand_in(vocabulary)
        began = time.thread_time()  # While a timer runs, the process's clock moves in ticks.
        seconds, source = json.loads(sys.stdin.readline())
        signal.setitimer(signal.ITIMER_PROF, seconds)  # Its signal ends the process.
        reason = fault(_build(tokenizer, source))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps([time.thread_time() - began, reason]), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":  # macOS enforces no such limit.
        resource.setrlimit(resource.RLIMIT_DATA, (_STACK_BYTES + _HEAP_BYTES,) * 2)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    _on_deep_stack(_serve)
