# A chat model, an embedder and a reranker on one port. Keys are flags of `shunter serve`.

idle-seconds: 900

models:
  chat:
    model: HuggingFaceTB/SmolLM2-1.7B-Instruct
    quantization: int8
  embed: sentence-transformers/all-MiniLM-L6-v2
  rerank: cross-encoder/ms-marco-MiniLM-L6-v2
