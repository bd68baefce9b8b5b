"""The two ways in which a query and a document become one sequence."""

import json
import re
from collections.abc import Callable
from typing import NamedTuple, Protocol, cast

from shunter.chat import Tokenizer
from shunter.chat.messages import Framing, Message, Role
from shunter.chat.template import ChatTemplate
from shunter.checkpoints import Vocabulary
from shunter.embeddings.job import Room
from shunter.errors import LoadError, RequestError, unsupported
from shunter.models.model import Prompts

_QWEN_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_QWEN_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    f"<|im_start|>user\n<Instruct>: {_QWEN_INSTRUCTION}\n<Query>: {{query}}\n"
    "<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
"""What Qwen3-Reranker was trained on, spelt as GGUF files store it. Its first folders lack it."""

_PROBES = "probe-instruction", "probe-query", "probe-document"


class Pair(NamedTuple):
    tokens: list[int]
    cut: bool
    second_text: int | None = None


class PairFormat(Protocol):
    def __call__(
        self, query: str, instruction: str | None, room: Room, most: int | None
    ) -> Callable[[str], Pair]:
        """For one query, and documents of which `most` tokens are kept."""


class FramedPairs:
    """A cross-encoder's: both texts among the tokenizer's own special tokens."""

    def __init__(self, vocabulary: Vocabulary, tokenizer: Tokenizer, prompts: Prompts) -> None:
        self._tokenizer, self._prompts = tokenizer, prompts
        probe = vocabulary.tokenizer.encode("a", "b")
        first, second = ([i for i, n in enumerate(probe.sequence_ids) if n == s] for s in (0, 1))
        self._start, self._end = probe.ids[: first[0]], probe.ids[second[-1] + 1 :]
        self._between = probe.ids[first[-1] + 1 : second[0]]
        self._typed = 1 in probe.type_ids
        self._second_from = probe.type_ids.index(1) - len(first) if self._typed else 0

    def __call__(
        self, query: str, instruction: str | None, room: Room, most: int | None
    ) -> Callable[[str], Pair]:
        if instruction is not None and not any(self._prompts.named.values()):
            raise unsupported("instruction", "this model takes none")
        prompt = self._prompts.default if instruction is None else instruction
        first = room.read(self._tokenizer, self._tokenizer.escape(prompt + query))
        fixed = len(self._start) + len(self._between) + len(self._end)

        def pair(document: str) -> Pair:
            whole = room.read(self._tokenizer, self._tokenizer.escape(document), len(first))
            second = whole[:most]
            kept = room.beside(fixed, len(first) + len(second), "documents")
            a, b = _longest_first(len(first), len(second), kept)
            tokens = self._start + first[:a] + self._between + second[:b] + self._end
            cut = kept < len(first) + len(whole)
            return Pair(tokens, cut, self._second_from + a if self._typed else None)

        return pair


class PromptedPairs:
    """A language model's: a prompt that asks about both texts. Only the document is ever cut."""

    def __init__(
        self, vocabulary: Vocabulary, tokenizer: Tokenizer, prompts: Prompts, stored: str | None
    ) -> None:
        self._tokenizer, self._default = tokenizer, prompts.default or None
        sources = [stored and _as_jinja(stored), vocabulary.chat_template]
        if {"<|im_start|>", "<think>"} <= tokenizer.token_pieces.added.keys():
            sources.append(_as_jinja(_QWEN_TEMPLATE))
        for source in filter(None, sources):
            self._template = ChatTemplate(source, vocabulary.special_tokens, tokenizer.escape)
            shown = self._probe()
            if _PROBES[1] in shown and _PROBES[2] in shown:
                self._instructed = _PROBES[0] in shown
                return
        raise LoadError(
            "This model cannot rerank: its chat template shows no messages with the roles query "
            "and document, and it is not Qwen3-Reranker"
        )

    def __call__(
        self, query: str, instruction: str | None, room: Room, most: int | None
    ) -> Callable[[str], Pair]:
        if instruction is not None and not self._instructed:
            raise unsupported("instruction", "this model takes none")
        instruction = self._default if instruction is None else instruction
        opening, _, closing = self._render(instruction, query, _PROBES[2]).rpartition(_PROBES[2])
        # A space before the document belongs to its first token.
        start = len(self._tokenizer.encode(opening.rstrip(" "), limit=room.tokens))
        end = self._tokenizer.encode(closing)
        if start + len(end) >= room.tokens:
            message = f"The query leaves no room for a document in {room.tokens:,} tokens"
            raise RequestError(message, param="query", code="context_length_exceeded")

        def pair(document: str) -> Pair:
            tokens = room.read(self._tokenizer, self._render(instruction, query, document))
            length = len(tokens) - start - len(end)
            kept = room.beside(start + len(end), min(length, most or length), "documents")
            return Pair(tokens[: start + kept] + end if kept < length else tokens, kept < length)

        return pair

    def _probe(self) -> str:
        try:
            return self._render(*_PROBES)
        except RequestError:
            return ""

    def _render(self, instruction: str | None, query: str, document: str) -> str:
        """With the roles that sentence-transformers gives them."""
        texts = {"system": instruction, "query": query, "document": document}
        messages = [Message(cast(Role, r), text) for r, text in texts.items() if text is not None]
        return self._template.render(messages, Framing(add_generation_prompt=False))


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """transformers' rule: the shorter text keeps up to half of the room, the longer the rest."""
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)


def _as_jinja(template: str) -> str:
    """For one with `{query}` and `{document}` in it. Qwen's instruction can be replaced too."""
    slots = {
        "{query}": "messages[-2].content",
        "{document}": "messages[-1].content",
        _QWEN_INSTRUCTION: f"messages[0].content if messages[2] else {_QWEN_INSTRUCTION!r}",
    }
    pieces = re.split(f"({'|'.join(map(re.escape, slots))})", template)
    quoted = (slots.get(piece) or json.dumps(piece, ensure_ascii=False) for piece in pieces)
    return "".join(f"{{{{ {each} }}}}" for each in quoted)
