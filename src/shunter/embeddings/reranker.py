"""Scores documents for a query."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from shunter import arithmetic
from shunter.chat import Caller, Tokenizer, cache_scope
from shunter.checkpoints import Vocabulary
from shunter.embeddings.inputs import RerankInput
from shunter.embeddings.job import Job, Room
from shunter.embeddings.pairs import FramedPairs, PairFormat, PromptedPairs
from shunter.embeddings.pooling import Head
from shunter.errors import blaming
from shunter.models.model import Reranking
from shunter.plan import Floats
from shunter.runtime import Runtime


class Reranker:
    """Safe to share between threads."""

    def __init__(self, runtime: Runtime, vocabulary: Vocabulary, tokenizer: Tokenizer) -> None:
        task = runtime.model.task
        assert isinstance(task, Reranking)
        self._pooling = task.pooling
        self._window = runtime.engine.context
        self._head = Head(task.head)
        self._format: PairFormat
        if task.prompted:
            self._format = PromptedPairs(vocabulary, tokenizer, task.prompts, task.template)
        else:
            self._format = FramedPairs(vocabulary, tokenizer, task.prompts)

    def prepare(self, request: RerankInput, caller: Caller, most_tokens: int | None = None) -> Job:
        finish = partial(self._scores, request.raw_scores)
        job = Job(self._pooling, finish, cache_scope(request, caller), most_tokens)
        room, most = Room.of(request, self._window), request.max_tokens_per_doc
        room = replace(room, cuts=room.cuts or most is not None)
        pair_with = self._format(request.query, request.instruction, room, most)
        for index, document in enumerate(request.documents):
            with blaming(f"Document {index}, with the query"):
                pair = pair_with(document)
                job.add(pair.tokens, cut=pair.cut, second_text=pair.second_text)
        return job

    def _scores(self, raw: bool, pooled: Sequence[Floats]) -> arithmetic.Doubles:
        """In float32, the sigmoids of large logits would tie."""
        logits = self._head(pooled)[:, 0].astype(np.float64) if pooled else np.empty(0)
        return logits if raw else 1 / (1 + arithmetic.exp_each(-logits))
