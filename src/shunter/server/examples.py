"""A title for each route of the reference, and requests that work as they stand."""

from collections.abc import Mapping
from typing import NamedTuple

from shunter.validation import Json


class Entry(NamedTuple):
    title: str
    examples: Mapping[str, Json] = {}
    """Bodies by their titles, without `model`."""
    needs: str | None = None
    """The capability of the model that the examples should name, among several."""


_QUESTION = "What is the capital of France?"
_MESSAGES = [{"role": "user", "content": _QUESTION}]
_CHAT = {"messages": _MESSAGES, "max_tokens": 16}
_PROMPT = {"prompt": "Once upon a time"}
_CODE = {"input_prefix": "def add(a, b):\n    ", "input_suffix": "\n", "n_predict": 16}
_TEXTS = ["The cat sat on the mat.", "A kitten is resting on a rug."]
_RANKING = {"query": _QUESTION, "documents": ["Rome is in Italy.", "Paris is France's capital."]}
_TICKET = "I am Tom Baker, and I was charged twice."
_FIVE_KINDS = {
    "billing": {"type": "noul", "instructions": "Is this about billing?"},
    "team": {"type": "choice", "criteria": {"sales": None, "support": None}},
    "urgency": {"type": "score", "criteria": ["can wait", "today", "at once"]},
    "topics": {"type": "set", "criteria": {"payment": None, "delivery": None}},
    "names": {"type": "span", "criteria": {"PERSON": "the name of a person"}},
}
_GROUNDING = {
    "state": {"context": "Paris is in France.", "answer": "Paris is in Spain."},
    "questions": {
        "wrong": {"type": "span", "over": "answer", "criteria": {"WRONG": "a false claim"}}
    },
}


def _generating(title: str, body: Json, **others: Json) -> Entry:
    return Entry(title, {"Whole": body, "Streamed": body | {"stream": True}, **others}, "text")


GROUPS: Mapping[str, Mapping[str, Entry]] = {
    "Generation": {
        "/v1/chat/completions": _generating(
            "Chat", _CHAT, Constrained=_CHAT | {"structured_outputs": {"choice": ["Paris", "Rome"]}}
        ),
        "/v1/completions": _generating("Continue a prompt", _PROMPT | {"max_tokens": 16}),
        "/v1/responses": _generating(
            "Chat in the Responses dialect", {"input": _QUESTION, "max_output_tokens": 16}
        ),
        "/v1/messages": _generating("Chat in Anthropic's dialect", _CHAT),
        "/completion": _generating(
            "Continue a prompt in llama-server's dialect", _PROMPT | {"n_predict": 16}
        ),
        "/infill": _generating("Fill in code, with a model that was trained to", _CODE),
        "/v1/batch": Entry(
            "Run several requests",
            {
                "Requests": {"requests": [_PROMPT, {"messages": _MESSAGES}], "max_tokens": 16},
                "Prompts": {"prompts": ["One, two,", "A, B,"], "max_tokens": 16},
                "Conversations": {"conversations": [_MESSAGES], "max_tokens": 16},
            },
            "text",
        ),
    },
    "Decisions": {
        "/v1/systemone": Entry(
            "Ask questions about a text",
            {"Five kinds": {"state": _TICKET, "questions": _FIVE_KINDS}, "Parts": _GROUNDING},
            "decisions",
        ),
    },
    "Embeddings and reranking": {
        "/v1/embeddings": Entry("Embed texts", {"Texts": {"input": _TEXTS}}, "embeddings"),
        "/embedding": Entry(
            "Embed texts in llama-server's dialect", {"Texts": {"content": _TEXTS}}, "embeddings"
        ),
        "/v1/rerank": Entry("Rank documents", {"Documents": _RANKING}, "reranking"),
    },
    "Models": {
        "/v1/models": Entry("List the models"),
        "/v1/models/{id}": Entry("Describe a model"),
        "/props": Entry("Describe a model in llama-server's dialect"),
        "/models/load": Entry("Load a model", {"Model": {}}),
        "/models/unload": Entry("Unload a model", {"Model": {}}),
        "/v1/lora/list": Entry("List the adapters"),
        "/v1/lora/load": Entry(
            "Load an adapter from --lora-dir",
            {"Adapter": {"adapter_id": 7, "path": "my-adapter.gguf"}},
        ),
        "/v1/lora/unload": Entry("Unload an adapter", {"Adapter": {"adapter_id": 7}}),
    },
    "Tokens": {
        "/tokenize": Entry("Tokenize", {"Prompt": _PROMPT}),
        "/detokenize": Entry("Spell tokens", {"Tokens": {"tokens": [10, 11, 12]}}),
        "/v1/tokenize": Entry("Tokenize in vllm-i64's dialect", {"Text": {"text": _QUESTION}}),
        "/tokenizer_info": Entry("Describe the tokenizer"),
        "/apply-template": Entry("Write a chat out", {"Chat": {"messages": _MESSAGES}}, "text"),
        "/v1/messages/count_tokens": Entry(
            "Count a Messages request's tokens", {"Chat": {"messages": _MESSAGES}}, "text"
        ),
        "/v1/chat/completions/render": Entry("Render a chat", {"Chat": _CHAT}, "text"),
        "/v1/completions/render": Entry("Render prompts", {"Prompt": _PROMPT}, "text"),
    },
    "Status and control": {
        "/": Entry("Name the server"),
        "/health": Entry("Check health"),
        "/ready": Entry("Check readiness"),
        "/v1/monitor": Entry("Take a snapshot"),
        "/v1/metrics": Entry("Get latencies and totals"),
        "/metrics": Entry("Get Prometheus metrics"),
        "/v1/experts": Entry("Count a reply's experts", needs="experts"),
        "/v1/cancel/{id}": Entry("Stop a reply"),
        "/v1/cache/stats": Entry("Describe the KV pool"),
        "/v1/cache/purge": Entry("Empty the prefix cache"),
        "/get_server_info": Entry("Describe the engine to a router"),
        "/kv_event_sources": Entry("Find the KV events"),
        "/openapi.json": Entry("Get this document"),
    },
}
