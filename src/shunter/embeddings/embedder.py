"""Makes vectors of texts."""

import logging
from collections.abc import Sequence
from functools import partial

import numpy as np

from shunter.chat import Caller, Tokenizer, cache_scope
from shunter.choices import Pooling
from shunter.embeddings.inputs import EmbeddingInput
from shunter.embeddings.job import Job, Room
from shunter.embeddings.pooling import Head, normalised
from shunter.engine.validation import check_ids
from shunter.errors import RequestError, blaming
from shunter.models.model import Embedding
from shunter.plan import Floats
from shunter.runtime import Runtime

log = logging.getLogger(__name__)

_QUERY, _DOCUMENT = ("query", "search_query"), ("document", "passage", "corpus", "search_document")
"""What publishers call the two prompts."""


class Embedder:
    """Safe to share between threads."""

    def __init__(self, runtime: Runtime, tokenizer: Tokenizer) -> None:
        assert isinstance(runtime.model.task, Embedding)
        self._task = runtime.model.task
        self._engine = runtime.engine
        self._tokenizer = tokenizer
        self._head = Head(self._task.head)
        if Pooling.LAST in self._task.pooling and not tokenizer.frame[1]:
            log.warning(
                "A vector is that of a text's last token, and the tokenizer adds no end token. If "
                "the model's card asks for one, as Qwen3-Embedding's does, use a newer file"
            )

    def prepare(
        self, request: EmbeddingInput, caller: Caller, most_tokens: int | None = None
    ) -> Job:
        task, width = self._task, self._task.head.hidden.width
        if (dimensions := request.dimensions or task.dimensions) > width:
            raise RequestError(f"This model's vectors have {width} dimensions", param="dimensions")
        unit = task.normalises if request.normalize is None else request.normalize
        finish = partial(self._vectors, dimensions, unit)
        job = Job(task.pooling, finish, cache_scope(request, caller), most_tokens)
        room, prompt = Room.of(request, self._engine.context), self._prompt(request)
        start, end = self._tokenizer.frame if request.add_special_tokens is not False else ([], [])
        if prompt and not task.pools_prompt:
            job.skipped = len(start) + len(self._tokenizer.encode(prompt))

        for index, item in enumerate(request.input):
            with blaming(f"Input {index}"):
                if isinstance(item, str):
                    text = room.read(self._tokenizer, prompt + item)
                else:
                    text = self._unframed(item, request, prompt)
                kept = room.beside(len(start) + len(end), len(text), "input")
                if not (tokens := start + text[:kept] + end):
                    raise RequestError("The text has no tokens", param="input")
                job.add(tokens, cut=kept < len(text))
        return job

    def _prompt(self, request: EmbeddingInput) -> str:
        named = self._task.prompts.named
        if (name := request.prompt_name) is not None:
            if request.input_type:
                raise RequestError("Give prompt_name or input_type, not both", param="input_type")
            if name not in named:
                known = ", ".join(map(repr, named)) or "none"
                raise RequestError(f"This model's prompts are: {known}", param="prompt_name")
            return named[name]
        if not request.input_type:
            return self._task.prompts.default
        # sentence-transformers saves empty prompts for queries and documents with every model.
        if not any(named.get(name) for name in _QUERY + _DOCUMENT):
            raise RequestError(
                "This model's files name no prompts for queries or documents: leave input_type "
                "out, and begin each text with any prefix that the model's card asks for",
                param="input_type",
            )
        names = _QUERY if request.input_type in _QUERY else _DOCUMENT
        found = [named[name] for name in names if name in named] or [self._task.prompts.default]
        return next(filter(None, found), "")

    def _unframed(self, ids: list[int], request: EmbeddingInput, prompt: str) -> list[int]:
        """Ids from another tokenizer would give a vector too. A missing frame gives them away."""
        if request.add_special_tokens is None:
            start, end = self._tokenizer.frame
            inner = ids[len(start) : len(ids) - len(end)]
            if start + inner + end != ids:
                raise RequestError(
                    "These ids lack the model's start and end tokens, so they may be another "
                    "tokenizer's: set add_special_tokens, or send text, as LangChain does with "
                    "check_embedding_ctx_length=False",
                    param="input",
                )
            ids = inner
        check_ids(ids, self._engine.vocab_size, "input")
        return self._tokenizer.encode(prompt) + ids

    def _vectors(self, dimensions: int, unit: bool, pooled: Sequence[Floats]) -> Floats:
        vectors = np.ascontiguousarray(self._head(pooled)[:, :dimensions])
        return np.stack([normalised(vector) for vector in vectors]) if unit else vectors
