"""Loads a model, and hands each call to the worker for that model's task."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, Self, TypeVar, Unpack, overload

from pydantic import TypeAdapter

from shunter import runtime
from shunter.arithmetic import Doubles
from shunter.chat import Caller, ChatSettings, Tokenizer
from shunter.embeddings import Embedder, EmbeddingInput, Job, Reranker, RerankInput
from shunter.engine.readouts import read_each
from shunter.errors import RequestError
from shunter.llm.arguments import (
    ChatFields,
    Conversation,
    EmbeddingFields,
    Params,
    RawPrompt,
    RerankFields,
    SamplingParams,
    checked,
    is_list,
    known,
    wrong_type,
)
from shunter.llm.completer import Completer
from shunter.llm.results import Chunk, Result
from shunter.models.model import Embedding, Pooled
from shunter.plan import Array, Floats
from shunter.progress import showing
from shunter.runtime import Runtime
from shunter.settings import Settings, no_effect, overrule
from shunter.validation import validate

T = TypeVar("T")


class LLM:
    """Gives the same answers as `shunter serve`. Calls from several threads share batches.

    with LLM("smollm2-135m", quantization="int8") as llm:
        print(llm.chat([{"role": "user", "content": "Hello"}]).text)
    """

    def __init__(
        self, model: str | os.PathLike[str], *, chat_template: str | None = None, **settings: Any
    ) -> None:
        """`settings` are the fields of `Settings`, such as `quantization` and `max_model_len`."""
        if not isinstance(chat_template, str | None):
            raise wrong_type("chat_template", "a template's source", chat_template)
        for name in "draft_model", "cache_dir":
            if isinstance(settings.get(name), os.PathLike):
                settings[name] = os.fspath(settings[name])
        if isinstance(modules := settings.get("lora_modules"), Mapping):
            settings["lora_modules"] = {name: os.fspath(path) for name, path in modules.items()}
        if settings.pop("lora_dir", None):
            no_effect("lora_dir", "only `shunter serve` loads adapters as it runs")
        # Each call bounds its own share of the queue, and a refusal would lose a list's results.
        settings.setdefault("max_queue", sys.maxsize)
        # `Settings` refuses unknown names, and pydantic turns strings into its enumerations.
        fields = asdict(Settings(os.fspath(model), **settings))
        self._runtime = runtime.start(TypeAdapter(Settings).validate_python(fields))
        try:
            self._worker = _worker(self._runtime, ChatSettings(chat_template))
        except BaseException:
            self.close()
            raise

    def generate(
        self, prompts: str | Sequence[RawPrompt], params: Params = None, *, progress: bool = False
    ) -> list[Result]:
        """Continues each prompt, which is text or token ids. They run as one batch."""
        if not is_list(prompts := [prompts] if isinstance(prompts, str) else prompts):
            raise wrong_type("prompts", "a text, or a list of texts or of lists of ids", prompts)
        return self._completer.complete(self._completer.read_raw, prompts, params, progress)

    @overload
    def chat(
        self,
        messages: Conversation,
        params: SamplingParams | None = None,
        *,
        progress: bool = False,
        **fields: Unpack[ChatFields],
    ) -> Result: ...

    @overload
    def chat(
        self,
        messages: Sequence[Conversation],
        params: Params = None,
        *,
        progress: bool = False,
        **fields: Unpack[ChatFields],
    ) -> list[Result]: ...

    def chat(
        self,
        messages: Sequence[Any],
        params: Params = None,
        *,
        progress: bool = False,
        **fields: Unpack[ChatFields],
    ) -> Result | list[Result]:
        """Answers a conversation, or a list of them. One that does not fit loses old turns.

        With `context_management=True` any message can be cut too, and with False nothing goes.
        """
        many = is_list(messages) and any(map(is_list, messages[:1]))
        read = partial(self._completer.read_chat, fields=fields)
        results = self._completer.complete(read, messages if many else [messages], params, progress)
        return results if many else results[0]

    def stream(
        self,
        prompt: RawPrompt | Conversation,
        params: SamplingParams | None = None,
        **fields: Unpack[ChatFields],
    ) -> Iterator[Chunk]:
        """Continues one prompt or answers one conversation, token by token.

        The work begins at the first chunk, and stops when the iterator is closed or dropped.
        """
        if is_list(prompt) and all(isinstance(message, Mapping) for message in prompt):
            item = self._completer.read_chat(prompt, checked(params), fields)
        elif fields:
            raise TypeError(f"{next(iter(fields))} is for a conversation, not a raw prompt")
        else:
            item = self._completer.read_raw(prompt, checked(params))
        return self._completer.stream(item)

    def embed(
        self,
        texts: str | Sequence[RawPrompt],
        *,
        progress: bool = False,
        **fields: Unpack[EmbeddingFields],
    ) -> Floats:
        """A row for each text or list of ids."""
        body = {"input": texts, **known(fields, EmbeddingFields, "An embedding")}
        job = self._as(Embedder, "embed").prepare(validate(EmbeddingInput, body), Caller())
        return self._read(job, progress)

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        progress: bool = False,
        **fields: Unpack[RerankFields],
    ) -> Doubles:
        """Each document's relevance from 0 to 1, in the order given."""
        body = {"query": query, "documents": documents, **known(fields, RerankFields, "A ranking")}
        job = self._as(Reranker, "rerank").prepare(validate(RerankInput, body), Caller())
        return self._read(job, progress)

    def close(self) -> None:
        self._runtime.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _completer(self) -> Completer:
        return self._as(Completer, "generate")

    def _as(self, kind: type[T], task: str) -> T:
        if not isinstance(self._worker, kind):
            raise RequestError(f'This model does not {task}. If it can, load it with task="{task}"')
        return self._worker

    def _read(self, job: Job, progress: bool) -> Array:
        pooled = []
        with showing("Texts", len(job.requests), wanted=progress) as advance:
            for row in read_each(self._runtime.engine, job.requests, job.pool):
                pooled.append(row)
                advance()
        return job.finish(pooled)


def _worker(loaded: Runtime, chat: ChatSettings) -> Completer | Embedder | Reranker:
    if not isinstance(loaded.model.task, Pooled):
        return Completer(loaded, chat)
    overrule(chat, "this model generates no text")
    vocabulary = loaded.checkpoint.vocabulary()
    if isinstance(loaded.model.task, Embedding):
        return Embedder(loaded, Tokenizer(vocabulary))
    return Reranker(loaded, vocabulary, Tokenizer(vocabulary))
