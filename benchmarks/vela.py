"""Vela at its real sizes, on random weights, beside the same backbone in transformers.

    python -m benchmarks.vela 0.3b [--tokens 32 512 2048] [--repeats 3] [--profile]

Shunter is timed from the query to the reply. transformers is given the same tokens, and timed on
the backbone alone, in float32. It reads the decoder's questions in two ways: `plain`, as one
sequence each, and `forked`, from copies of the shared prefix's cache.
"""

import asyncio
import copy
import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import harness
from shunter import runtime
from shunter.backends.step import Readout
from shunter.bench.targets import WORDS
from shunter.checkpoints import Checkpoint, dummy_checkpoint, open_vocabulary
from shunter.decisions import Decider
from shunter.decisions.prompt_format import Row
from shunter.engine import Request
from shunter.models import build_model
from shunter.plan import DType, Tensor
from shunter.settings import BackendChoice, Quantization, Settings

DATA = Path(__file__).parents[1] / "tests" / "data" / "vela"

# The tests' packages, grown to the published dimensions. They keep their small tokenizers.
PACKAGES = {"0.3b": DATA / "tiny-unified", "0.8b": DATA / "tiny-decoder"}
DIMENSIONS: dict[str, dict[str, Any]] = {
    "0.3b": {
        "max_length": 8192,
        "window_overlap": 512,
        "proj_dim": 256,
        "encoder_config": {
            "vocab_size": 256_008,
            "hidden_size": 768,
            "intermediate_size": 1152,
            "num_hidden_layers": 22,
            "num_attention_heads": 12,
            "local_attention": 128,
        },
    },
    "0.8b": {
        "max_length": 16_384,
        "head_dim": 256,
        "span_head": {"d": 256, "slots": 64},
        "backbone_config": {
            "vocab_size": 248_320,
            "hidden_size": 1024,
            "intermediate_size": 3584,
            "num_hidden_layers": 24,
            "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 6,
            "num_attention_heads": 8,
            "head_dim": 256,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 16,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
        },
    },
}
PARAMETERS = {"0.3b": 309_114_371, "0.8b": 754_565_954}

QUESTIONS = {
    "refund": {"type": "noul", "instructions": "Is a refund requested?"},
    "unsafe": {"type": "noul", "instructions": "Is the request unsafe?"},
    "team": {"type": "choice", "criteria": dict.fromkeys(("billing", "shipping", "other"))},
    "tone": {"type": "choice", "criteria": dict.fromkeys(("calm", "angry"))},
    "urgency": {"type": "score", "criteria": ["low", "medium", "high"]},
    "topics": {"type": "set", "criteria": dict.fromkeys(("money", "travel", "health"))},
    "pii": {"type": "span", "criteria": dict.fromkeys(("PERSON", "GPE", "EMAIL_ADDRESS"))},
}


def grown_checkpoint(size: str) -> Checkpoint:
    package = PACKAGES[size]
    config = json.loads((package / "config.json").read_text())
    for key, value in DIMENSIONS[size].items():
        config[key] = config[key] | value if isinstance(value, dict) else value
    checkpoint = dummy_checkpoint(config)
    assert build_model(checkpoint).parameter_count == PARAMETERS[size]
    tensors = dict(checkpoint.tensors)
    if size == "0.3b":  # It is published in float32, and the other in bfloat16.
        tensors = {name: widened(tensor) for name, tensor in tensors.items()}
    vocabulary = open_vocabulary(package)
    return replace(checkpoint, path=package, tensors=tensors, vocabulary=lambda: vocabulary)


def widened(tensor: Tensor) -> Tensor:
    return replace(tensor, dtype=DType.F32, assemble=tensor.floats)


def make_query(checkpoint: Checkpoint, tokens: int) -> dict[str, Any]:
    tokenizer = checkpoint.vocabulary().tokenizer
    text = " ".join(np.random.default_rng(tokens).choice(WORDS, tokens))
    end = tokenizer.encode(text, add_special_tokens=False).offsets[tokens - 1][1]
    return {"model": "vela", "state": text[:end], "questions": QUESTIONS}


class Shunter:
    def __init__(self, checkpoint: Checkpoint, quantization: Quantization) -> None:
        settings = Settings("vela", quantization=quantization, backend=BackendChoice.CPU)
        self.runtime = runtime.start(settings, checkpoint)
        self.decider = Decider(self.runtime, "vela")

    def answer(self, query: dict[str, Any]) -> dict[str, Any]:
        self.runtime.engine.purge_cache().result()
        return asyncio.run(self.decider.decide(query)).reply


class Transformers:
    def __init__(self, checkpoint: Checkpoint, threads: int) -> None:
        import torch
        import transformers
        from transformers.initialization import no_init_weights

        transformers.logging.set_verbosity_error()
        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        name = "encoder" if "encoder_config" in checkpoint.config else "backbone"
        config = transformers.AutoConfig.for_model(**checkpoint.config.values[f"{name}_config"])
        with no_init_weights():
            self._model = transformers.AutoModel.from_config(config, dtype=torch.float32).eval()
        for key, parameter in self._model.named_parameters():
            parameter.data = torch.from_numpy(checkpoint.tensors[f"{name}.{key}"].floats())
        self._tensor = torch.tensor

    def plain(self, rows: list[Row]) -> list[Any]:
        return [
            self._model(self._tensor([row.prefix + block.tokens]))[0][0, len(row.prefix) :]
            for row in rows
            for block in row.blocks
        ]

    def forked(self, rows: list[Row]) -> list[Any]:
        states = []
        for row in rows:
            cache = self._model(self._tensor([row.prefix]), use_cache=True).past_key_values
            for block in row.blocks:
                fork = copy.deepcopy(cache)
                states.append(self._model(self._tensor([block.tokens]), past_key_values=fork)[0][0])
        return states


def fastest(repeats: int, work: Callable[..., Any], *arguments: object) -> tuple[float, Any]:
    return min((harness.timed(work, *arguments) for _ in range(repeats)), key=lambda run: run[0])


def probabilities(reply: dict[str, Any]) -> np.ndarray:
    answers = reply["answers"].values()
    return np.concatenate(
        [[a["noul"]] if "noul" in a else list(a["probabilities"].values()) for a in answers]
    )


def disagreement(rows: list[Row], states: list[Any], ours: Shunter) -> float:
    """The largest difference between the two sides' hidden states, on the first block."""
    prefix, block = rows[0].prefix, rows[0].blocks[0]
    request = Request(prefix + block.tokens, 0, readout=Readout.HIDDEN, readout_from=len(prefix))
    return float(np.abs(ours.runtime.engine.complete([request])[0].rows - states[0].numpy()).max())


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("size", choices=PACKAGES)
    parser.add_argument("--tokens", type=int, nargs="+", default=[32, 512, 2048])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--profile", action="store_true", help="Show where Shunter's time goes.")
    parser.add_argument("--baselines", nargs="+", choices=("plain", "forked"))
    options = parser.parse_args()
    baselines = options.baselines or (["plain", "forked"] if options.size == "0.8b" else ["plain"])

    checkpoint = grown_checkpoint(options.size)
    exact, int8 = (Shunter(checkpoint, each) for each in (Quantization.NONE, Quantization.INT8))
    theirs = Transformers(checkpoint, exact.runtime.backend.threads)
    warm_up = make_query(checkpoint, 8) | {"questions": {"refund": QUESTIONS["refund"]}}
    rows = exact.decider.prepare(warm_up).rows
    exact.answer(warm_up)
    int8.answer(warm_up)
    gap = disagreement(rows, theirs.plain(rows), exact)
    print(f"{exact.runtime.backend.description}; hidden states differ by at most {gap:.1e}")

    for tokens in options.tokens:
        query = make_query(checkpoint, tokens)
        if options.profile:
            exact.runtime.program.start_profile()
        seconds, reply = fastest(options.repeats, exact.answer, query)
        print(f"{tokens:,} tokens of state, {reply['usage']['input_tokens']:,} in all")
        print(f"  Shunter              {seconds:6.2f} s")
        for name in baselines:
            rows = exact.decider.prepare(query).rows
            slow, _ = fastest(options.repeats, getattr(theirs, name), rows)
            print(f"  transformers {name:7} {slow:6.2f} s, {slow / seconds:.2f} times as long")
        quick, rough = fastest(options.repeats, int8.answer, query)
        shifts = np.abs(probabilities(reply) - probabilities(rough))
        moved = f"probabilities move by {shifts.mean():.4f}, at most {shifts.max():.4f}"
        print(f"  Shunter int8         {quick:6.2f} s, {moved}", flush=True)
        if options.profile:
            profile = exact.runtime.program.profile().items()
            print(", ".join(f"{op} {spent / options.repeats:.3f}" for op, spent in profile))
    for side in (exact, int8):
        side.runtime.engine.close()


if __name__ == "__main__":
    main()
