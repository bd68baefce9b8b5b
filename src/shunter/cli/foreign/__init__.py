"""Flags of the servers that Shunter replaces, which have no setting here. None passes silently.

Another server's name for one of our flags is just one more spelling, in `options`.
"""

from collections.abc import Mapping

from shunter.cli.foreign import llama_server, small_servers, vllm
from shunter.cli.foreign.rules import Means, Refused, Rule, Takes, Verdict

FLAGS: Mapping[str, tuple[Takes, Rule]] = {
    name: (takes, rule)
    for rule in (*small_servers.RULES, *vllm.RULES, *llama_server.RULES)
    for name, takes in rule.flags()
}

VALUES: Mapping[str, Mapping[str, Verdict]] = {
    "--pooling": {
        "rank": Means("--reranking"),
        "none": Refused("an embedder gives one vector for a text, and none for each token"),
    },
    "--dtype": {"half": Means("--dtype=float16"), "float": Means("--dtype=float32")},
    "--task": {"embedding": Means("--task=embed"), "score": Means("--task=rerank")},
    "--n-predict": {"-2": Means("--n-predict=-1")},
}
"""Other servers' values for flags that are ours too."""

LISTS = ("--served-model-name", "--allowed-media-domains", "--api-key", "--cuda-graph-sizes")
"""vLLM takes any number of words after each."""
