"""OpenAI's embeddings, and reranking in the shape that Cohere, Jina and vLLM share."""

import base64
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal, NotRequired

import orjson
from pydantic import AliasChoices, Field, model_validator
from typing_extensions import TypedDict

from shunter.embeddings import EmbeddingInput, RerankInput
from shunter.embeddings.inputs import Texts
from shunter.errors import RequestError, unsupported
from shunter.plan import Array
from shunter.protocols.writer import Served
from shunter.validation import Input

MAX_TEXTS = 10_000
MAX_TOKENS = 1 << 22
"""Of one request. A query counts once for each of its documents."""

_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "embd_normalize": (),
    "embed_dtype": ("float32",),
    "embedding_type": ("float",),
    "embedding_types": (["float"],),
    "endianness": ("little", "native"),
    "late_chunking": (False,),
    "max_chunks_per_doc": (1,),
    "max_tokens_per_query": (0,),
    "messages": (),
    "output_dtype": ("float",),
    "rank_fields": (["text"],),
    "task": (),
    "truncation_direction": ("right", "Right"),
    "use_activation": (True,),
}
"""Other servers' fields that would change the answer, and the values that do not."""


class _Request(Input):
    model: str | None = None

    also_unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _within_limits(cls, fields: Any) -> Any:
        for name, neutral in {**_UNSUPPORTED, **cls.also_unsupported}.items():
            if fields.get(name) not in (None, *neutral):
                raise unsupported(name)
        for name in "input", "content", "documents":
            texts = fields.get(name)
            if isinstance(texts, list) and len(texts) > MAX_TEXTS and type(texts[0]) is not int:
                raise RequestError(f"{name} has more than {MAX_TEXTS:,} texts", param=name)
        return fields


class Usage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class Vector(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: Sequence[float] | str


class EmbeddingReply(TypedDict):
    object: Literal["list"]
    model: str
    system_fingerprint: str
    data: Iterable[Vector]
    usage: Usage


class EmbeddingRequest(EmbeddingInput, _Request):
    also_unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {"instruction": ("",)}

    encoding_format: Literal["float", "base64"] = "float"
    """Base64 holds little-endian float32."""

    @model_validator(mode="before")
    @classmethod
    def _not_llama_servers(cls, fields: Any) -> Any:
        if "content" in fields and "input" not in fields:
            raise unsupported("content", "send it to /embedding, or call it input")
        return fields

    def reply(self, vectors: Array, tokens: int, served: Served) -> EmbeddingReply:
        data = (
            Vector(object="embedding", index=index, embedding=self._spelt(vector))
            for index, vector in enumerate(vectors)
        )
        return EmbeddingReply(
            object="list",
            model=served.name,
            system_fingerprint=served.fingerprint,
            data=data,
            usage=Usage(prompt_tokens=tokens, total_tokens=tokens),
        )

    def _spelt(self, vector: Array) -> Any:
        if self.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return _floats(vector)


class LlamaVector(TypedDict):
    index: int
    embedding: list[Sequence[float]]
    """It holds one vector."""


class LlamaEmbeddingRequest(EmbeddingInput, _Request):
    """llama-server's own, which gets a bare list."""

    also_unsupported = EmbeddingRequest.also_unsupported

    input: Texts = Field(validation_alias=AliasChoices("content", "input"))
    """One text or list of token ids, or a list of those. Also `input`."""
    encoding_format: Literal["float"] = "float"

    def reply(self, vectors: Array, tokens: int, served: Served) -> Iterator[LlamaVector]:
        return (LlamaVector(index=i, embedding=[_floats(each)]) for i, each in enumerate(vectors))


def _floats(vector: Array) -> Any:
    """With the fewest digits that tell float32 values apart."""
    return orjson.Fragment(orjson.dumps(vector, option=orjson.OPT_SERIALIZE_NUMPY))


class Document(TypedDict):
    text: str


class Ranked(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[Document]


class RerankReply(TypedDict):
    id: str
    model: str
    system_fingerprint: str
    results: Iterable[Ranked]
    usage: Usage


class RerankRequest(RerankInput, _Request):
    also_unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {"normalize": (True,)}

    top_n: int = Field(default=0, ge=0, validation_alias=AliasChoices("top_n", "top_k"))
    """How many of the best documents to list, or 0 for all."""
    return_documents: bool = True

    def reply(self, scores: Array, tokens: int, served: Served) -> RerankReply:
        best = (-scores).argsort(kind="stable")[: self.top_n or None].tolist()
        return RerankReply(
            id=f"rerank-{secrets.token_hex(12)}",
            model=served.name,
            system_fingerprint=served.fingerprint,
            results=(self._ranked(index, float(scores[index])) for index in best),
            usage=Usage(prompt_tokens=tokens, total_tokens=tokens),
        )

    def _ranked(self, index: int, score: float) -> Ranked:
        ranked = Ranked(index=index, relevance_score=score)
        if self.return_documents:
            ranked["document"] = Document(text=self.documents[index])
        return ranked
