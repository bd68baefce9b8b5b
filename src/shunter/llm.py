"""A model in this process, without HTTP."""

import os
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from contextvars import Context
from dataclasses import asdict
from functools import partial
from itertools import groupby
from typing import Any, Literal, NamedTuple, Self, TypedDict, TypeGuard, TypeVar, Unpack, overload

from pydantic import ConfigDict, TypeAdapter

from shunter import runtime
from shunter.arithmetic import Doubles
from shunter.chat import Caller, ChatSettings, Prompt, Tokenizer
from shunter.chat.inputs import ChatInput, RawInput
from shunter.chat.markup.allowance import Allowance, request_allowance
from shunter.embeddings import Embedder, EmbeddingInput, Job, Reranker, RerankInput
from shunter.engine.readouts import read_each
from shunter.errors import RequestError, blaming, unsupported
from shunter.generation import Generation, GenerationOptions, Generator, run_together
from shunter.models.model import Embedding, Pooled
from shunter.plan import Array, Floats
from shunter.progress import showing
from shunter.protocols import dialect_of
from shunter.results import Chunk, Result, chunks_of, result_of
from shunter.runtime import Runtime
from shunter.settings import Settings, no_effect, overrule
from shunter.validation import validate

T = TypeVar("T")


class SamplingParams(GenerationOptions):
    """The HTTP API's fields, with the same defaults. A misspelt one is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    max_tokens: int | None = None
    suffix: str | None = None
    """What follows the answer to a raw prompt, for a code model to fill in the middle."""


Params = SamplingParams | Sequence[SamplingParams] | None
"""One for all the prompts, or one for each."""
RawPrompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]


class ChatFields(TypedDict, total=False):
    """As in the HTTP API."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any]
    parallel_tool_calls: bool
    chat_template_kwargs: Mapping[str, Any] | None
    context_management: bool | Literal["auto"]


class EmbeddingFields(TypedDict, total=False):
    dimensions: int | None
    normalize: bool | None
    prompt_name: str | None
    input_type: Literal["query", "document"] | None
    add_special_tokens: bool | None
    truncate: bool
    truncate_prompt_tokens: int | None


class RerankFields(TypedDict, total=False):
    instruction: str | None
    raw_scores: bool
    truncate: bool
    truncate_prompt_tokens: int | None
    max_tokens_per_doc: int | None


class _Job(NamedTuple):
    prompt: Prompt
    params: SamplingParams
    custom_tools: Collection[str] = ()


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
            raise _wrong_type("chat_template", "a template's source", chat_template)
        for name in "draft_model", "cache_dir":
            if isinstance(settings.get(name), os.PathLike):
                settings[name] = os.fspath(settings[name])
        if isinstance(modules := settings.get("lora_modules"), Mapping):
            settings["lora_modules"] = {name: os.fspath(path) for name, path in modules.items()}
        if settings.pop("lora_dir", None):
            no_effect("lora_dir", "only `shunter serve` loads adapters as it runs")
        # `Settings` refuses unknown names, and pydantic turns strings into its enumerations.
        fields = asdict(Settings(os.fspath(model), **settings))
        self._runtime = runtime.start(TypeAdapter(Settings).validate_python(fields))
        self._dialect = dialect_of(self._runtime.model.card)
        try:
            self._worker = _worker(self._runtime, ChatSettings(chat_template))
        except BaseException:
            self.close()
            raise

    def generate(
        self, prompts: str | Sequence[RawPrompt], params: Params = None, *, progress: bool = False
    ) -> list[Result]:
        """Continues each prompt, which is text or token ids. They run as one batch."""
        if not _is_list(prompts := [prompts] if isinstance(prompts, str) else prompts):
            raise _wrong_type("prompts", "a text, or a list of texts or of lists of ids", prompts)
        return self._run(_jobs(self._raw_job, prompts, params), progress)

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
        many = _is_list(messages) and any(map(_is_list, messages[:1]))
        read = partial(self._chat_job, fields=fields)
        jobs = _jobs(read, messages if many else [messages], params)
        results = self._run(jobs, progress)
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
        if _is_list(prompt) and all(isinstance(message, Mapping) for message in prompt):
            job = self._chat_job(prompt, _checked(params), fields)
        elif fields:
            raise TypeError(f"{next(iter(fields))} is for a conversation, not a raw prompt")
        else:
            job = self._raw_job(prompt, _checked(params))
        return chunks_of(self._generator.continuing([job.prompt], job.params), job.custom_tools)

    def embed(
        self,
        texts: str | Sequence[RawPrompt],
        *,
        progress: bool = False,
        **fields: Unpack[EmbeddingFields],
    ) -> Floats:
        """A row for each text or list of ids."""
        body = {"input": texts, **_known(fields, EmbeddingFields, "An embedding")}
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
        body = {"query": query, "documents": documents, **_known(fields, RerankFields, "A ranking")}
        job = self._as(Reranker, "rerank").prepare(validate(RerankInput, body), Caller())
        return self._read(job, progress)

    def close(self) -> None:
        self._runtime.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _generator(self) -> Generator:
        return self._as(Generator, "generate")

    def _as(self, kind: type[T], task: str) -> T:
        if not isinstance(self._worker, kind):
            raise RequestError(f'This model does not {task}. If it can, load it with task="{task}"')
        return self._worker

    def _read(self, job: Job, progress: bool) -> Array:
        pooled = []
        with (
            showing("Texts", len(job.requests))
            if progress
            else nullcontext(lambda: None) as advance
        ):
            for row in read_each(self._runtime.engine, job.requests, job.pool):
                pooled.append(row)
                advance()
        return job.finish(pooled)

    def _raw_job(self, prompt: object, params: SamplingParams) -> _Job:
        body = {"prompt": prompt, "max_tokens": params.max_tokens, "suffix": params.suffix}
        prompts = self._generator.prompter.raw(self._dialect.validate(RawInput, body), Caller())
        if len(prompts) > 1:
            raise RequestError("A prompt must be one text or one list of ids", param="prompt")
        return _Job(prompts[0], params)

    def _chat_job(self, messages: object, params: SamplingParams, fields: ChatFields) -> _Job:
        _known(fields, ChatFields, "A chat")
        if params.suffix:
            raise unsupported("suffix", "a conversation has no middle")
        body = {"messages": messages, "max_tokens": params.max_tokens, **fields}
        request = self._dialect.validate(ChatInput, body)
        return _Job(self._generator.prompter.chat(request, Caller()), params, request.custom_tools)

    def _generations(self, jobs: Sequence[_Job]) -> Iterator[tuple[int, Generation]]:
        """With their jobs' indices. Sorted, prompts that share a prefix meet while it is cached."""
        order = sorted(range(len(jobs)), key=lambda index: jobs[index].prompt.tokens)
        for _, run in groupby(order, key=lambda index: jobs[index].params):
            context = Context()  # Those that share an allowance compile their grammar once.
            context.run(request_allowance.set, Allowance())
            for index in run:
                job = jobs[index]
                with _blaming(index, len(jobs)):
                    generation = context.run(self._generator.continuing, [job.prompt], job.params)
                yield index, generation

    def _run(self, jobs: Sequence[_Job], progress: bool) -> list[Result]:
        if len(jobs) > 1:  # A bad schema must waste no work, but grammars are too large to keep.
            deque(self._generations(jobs), maxlen=0)
        indices: dict[Generation, int] = {}

        def generations() -> Iterator[Generation]:
            for index, generation in self._generations(jobs):
                indices[generation] = index
                yield generation

        results: dict[int, Result] = {}
        finished = run_together(generations(), self._runtime.engine.full_load)
        shown = showing("Prompts", len(jobs)) if progress else nullcontext(lambda: None)
        with closing(finished), shown as advance:
            for generation in finished:
                index = indices.pop(generation)
                results[index] = result_of(generation, jobs[index].custom_tools)
                advance()
        return [results[index] for index in range(len(jobs))]


def _worker(loaded: Runtime, chat: ChatSettings) -> Generator | Embedder | Reranker:
    if not isinstance(loaded.model.task, Pooled):
        return Generator(loaded, chat)
    overrule(chat, "this model generates no text")
    vocabulary = loaded.checkpoint.vocabulary()
    if isinstance(loaded.model.task, Embedding):
        return Embedder(loaded, Tokenizer(vocabulary))
    return Reranker(loaded, vocabulary, Tokenizer(vocabulary))


def _known(fields: Mapping[str, object], kind: type, call: str) -> Mapping[str, object]:
    for name in fields.keys() - kind.__annotations__.keys():
        raise TypeError(f"{call} has no argument {name!r}")
    return fields


def _jobs(
    read: Callable[[object, SamplingParams], _Job], items: Sequence[Any], params: Params
) -> list[_Job]:
    """All are read before any runs, so that a fault in the last wastes no work."""
    if not _is_list(params):
        each = [_checked(params)] * len(items)
    elif len(each := [_checked(one) for one in params]) != len(items):
        raise ValueError(f"params must have {len(items)} items, one for each, not {len(each)}")
    jobs = []
    for index, item in enumerate(items):
        with _blaming(index, len(items)):
            jobs.append(read(item, each[index]))
    return jobs


def _blaming(index: int, count: int) -> AbstractContextManager[None]:
    return blaming(f"Prompt {index}") if count > 1 else nullcontext()


def _is_list(value: object) -> TypeGuard[Sequence[Any]]:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _checked(params: object) -> SamplingParams:
    if params is None:
        return SamplingParams()
    if not isinstance(params, SamplingParams):
        raise _wrong_type("params", "a SamplingParams", params)
    # `model_copy` checks nothing, and a list or a dict can have been changed since.
    return validate(type(params), {name: getattr(params, name) for name in params.model_fields_set})


def _wrong_type(name: str, wanted: str, value: object) -> TypeError:
    return TypeError(f"{name} must be {wanted}, not {type(value).__name__}")
