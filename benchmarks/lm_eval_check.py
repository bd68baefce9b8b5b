"""Scores a small task with lm-eval, through Shunter and through transformers, and compares.

pip install 'lm-eval[api]' accelerate
python -m benchmarks.lm_eval_check
"""

import sys
from typing import Any

import datasets
import lm_eval

from benchmarks.harness import serve
from tests.support.models import SMOLLM2

TOLERANCE = 1e-3

QUESTIONS = [
    ("The capital of France is", ["Paris", "a small dog", "Berlin"]),
    ("Water freezes at", ["0 degrees Celsius", "100 degrees Celsius", "noon"]),
    ("A triangle has", ["three sides", "four sides", "no sides at all"]),
    ("Q: What colour is the sky?\nA:", ["Blue.", "Green.", "Café au lait ☕"]),
    ("def add(a, b):\n    return", ["a + b", "a - b", "None"]),
    ("One, two, three, four,", ["five, six", "nine, two", "<|im_end|>"]),
]


def task() -> dict[str, Any]:
    rows = [{"question": question, "choices": choices} for question, choices in QUESTIONS]
    return {
        "task": "small_facts",
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(rows)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }


def scores(kind: str, **arguments: object) -> list[tuple[float, bool]]:
    """Each choice's log-likelihood, and whether it is the greedy continuation."""
    results = lm_eval.simple_evaluate(
        kind, arguments, tasks=[task()], batch_size=3, device="cpu", bootstrap_iters=0
    )
    return [
        pair for sample in results["samples"]["small_facts"] for pair in sample["filtered_resps"]
    ]


def main() -> None:
    theirs = scores("hf", pretrained=SMOLLM2, dtype="float32")
    with serve(SMOLLM2, "--dtype", "float32") as server:
        for tokenizer in ("remote", "huggingface"):
            url = f"{server.url}/v1/completions"
            ours = scores(
                "local-completions", model=SMOLLM2, base_url=url, tokenizer_backend=tokenizer
            )
            pairs = list(zip(ours, theirs, strict=True))
            error = max(abs(a[0] - b[0]) for a, b in pairs)
            agreed = sum(a[1] == b[1] for a, b in pairs)
            print(
                f"{tokenizer} tokenizer: {len(pairs)} log-likelihoods differ by at most "
                f"{error:.1e}; {agreed} greedy flags agree, {sum(a[1] for a in ours)} of them set"
            )
            if error > TOLERANCE or agreed < len(pairs):
                sys.exit("Shunter and transformers disagree")


if __name__ == "__main__":
    main()
