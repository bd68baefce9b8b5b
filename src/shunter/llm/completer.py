"""Reads `LLM`'s prompts and conversations, and runs them as a list or as a stream."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from contextvars import Context
from itertools import groupby
from typing import Any, NamedTuple

from shunter.chat import Caller, ChatSettings, Prompt
from shunter.chat.inputs import ChatInput
from shunter.chat.markup.allowance import Allowance, request_allowance
from shunter.errors import RequestError, blaming, unsupported
from shunter.generation import Generation, Generator, RawRequest, run_together
from shunter.llm.arguments import ChatFields, Params, SamplingParams, known, one_for_each
from shunter.llm.results import Chunk, Result, chunks_of, result_of
from shunter.progress import showing
from shunter.protocols import dialect_of
from shunter.runtime import Runtime


class Item(NamedTuple):
    prompt: Prompt
    params: SamplingParams
    custom_tools: Collection[str] = ()


class Completer:
    """Safe to share between threads."""

    def __init__(self, runtime: Runtime, chat: ChatSettings) -> None:
        self.generator = Generator(runtime, chat)
        self._engine = runtime.engine
        self._dialect = dialect_of(runtime.model.card)

    def read_raw(self, prompt: object, params: SamplingParams) -> Item:
        body = {name: getattr(params, name) for name in ("max_tokens", "suffix", "echo")}
        request = self._dialect.validate(RawRequest, body | {"prompt": prompt})
        prompts = self.generator.prompter.raw(request, Caller())
        if len(prompts) > 1:
            raise RequestError("A prompt must be one text or one list of ids", param="prompt")
        return Item(prompts[0], params)

    def read_chat(self, messages: object, params: SamplingParams, fields: ChatFields) -> Item:
        known(fields, ChatFields, "A chat")
        if params.suffix:
            raise unsupported("suffix", "a conversation has no middle")
        body = {"messages": messages, "max_tokens": params.max_tokens, **fields}
        request = self._dialect.validate(ChatInput, body)
        return Item(self.generator.prompter.chat(request, Caller()), params, request.custom_tools)

    def stream(self, item: Item) -> Iterator[Chunk]:
        return chunks_of(self._generation(item), item.custom_tools)

    def complete(
        self,
        read: Callable[[object, SamplingParams], Item],
        given: Sequence[Any],
        params: Params,
        progress: bool,
    ) -> list[Result]:
        """All are checked before any runs, so that a fault in the last wastes no work."""
        items = []
        for index, own in enumerate(one_for_each(params, len(given))):
            with _blaming(index, len(given)):
                items.append(read(given[index], own))
        if len(items) > 1:  # They are made twice, as their grammars are too large to keep.
            deque(self._generations(items), maxlen=0)
        indices: dict[Generation, int] = {}

        def generations() -> Iterator[Generation]:
            for index, generation in self._generations(items):
                indices[generation] = index
                yield generation

        results: dict[int, Result] = {}
        finished = run_together(generations(), self._engine.full_load)
        with closing(finished), showing("Prompts", len(items), wanted=progress) as advance:
            for generation in finished:
                index = indices.pop(generation)
                results[index] = result_of(generation, items[index].custom_tools)
                advance()
        return [results[index] for index in range(len(items))]

    def _generations(self, items: Sequence[Item]) -> Iterator[tuple[int, Generation]]:
        """With their indices. Sorted, prompts that share a prefix meet while it is cached."""
        order = sorted(range(len(items)), key=lambda index: items[index].prompt.tokens)
        for _, run in groupby(order, key=lambda index: items[index].params):
            context = Context()  # Those that share an allowance compile their grammar once.
            context.run(request_allowance.set, Allowance())
            for index in run:
                with _blaming(index, len(items)):
                    generation = context.run(self._generation, items[index])
                yield index, generation

    def _generation(self, item: Item) -> Generation:
        generation = self.generator.continuing([item.prompt], item.params)
        self._engine.check(generation.choices[0].request)
        return generation


def _blaming(index: int, count: int) -> AbstractContextManager[None]:
    return blaming(f"Prompt {index}") if count > 1 else nullcontext()
