"""The tasks of models that pool a text's hidden states: embedding it, or scoring it for a query."""

from shunter.embeddings.embedder import Embedder
from shunter.embeddings.inputs import EmbeddingInput, RerankInput
from shunter.embeddings.job import Job
from shunter.embeddings.reranker import Reranker

__all__ = ["Embedder", "EmbeddingInput", "Job", "RerankInput", "Reranker"]
