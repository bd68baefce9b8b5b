"""MonarchSLM at its real size, on random weights: one user streaming over HTTP.

    python -m benchmarks.monarch [SERVE FLAGS...]

Inside the window a token must read every weight once, so memory sets the limit. Past it a token
takes a whole pass over the window, so arithmetic does. Both limits are measured in the same run.
"""

import random
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import serve
from shunter.backends.cpu import CpuBackend
from shunter.backends.cpu.formats import Formats
from shunter.bench.limits import Demands, Machine
from shunter.bench.targets import ServerTarget
from shunter.checkpoints import CATALOGUE, dummy_checkpoint, open_checkpoint
from shunter.models import build_model
from shunter.plan import Plan, PositionMix, Tensor
from shunter.settings import Quantization, Settings
from tests.support.writing import write_checkpoint, write_safetensors

REPEATS = 7


def write_model(folder: Path) -> None:
    """In safetensors, since only Julia writes JLD2. The format has no bearing on speed."""
    checkpoint = dummy_checkpoint(CATALOGUE["monarchslm"].config)
    assert build_model(checkpoint).parameter_count == 4_983_040
    write_checkpoint(checkpoint, folder)
    widened = [Tensor.of(each.floats(), name) for name, each in checkpoint.tensors.items()]
    write_safetensors(folder / "model.safetensors", widened)


def tokens_per_second(target: ServerTarget, prompt_words: int, tokens: int) -> tuple[float, int]:
    """From sending the request to its last token: the median, and the longest prompt."""
    rng = random.Random(0)
    replies = [target.complete(rng, prompt_words, tokens) for _ in range(REPEATS)]
    rates = [tokens / (reply.last_token - reply.sent) for reply in replies]
    return statistics.median(rates), max(reply.prompt_tokens for reply in replies)


def multiply_adds_per_window(plan: Plan, demands: Demands, window: int) -> int:
    """The last block's MLP and the head see one row only, and are left out."""
    mixed_columns = sum(op.width for op in plan.ops if isinstance(op, PositionMix))
    mixing = mixed_columns * window * (window + 1) // 2
    return window * demands.multiply_adds_per_prompt_token + mixing


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        write_model(folder := Path(name))
        model = build_model(open_checkpoint(folder))
        # Random weights can fall into loops, which drafts would guess.
        with serve(folder, "--speculative", "off", *sys.argv[1:]) as server:
            target = ServerTarget(server.url)
            inside, prompt = tokens_per_second(target, prompt_words=4, tokens=200)
            assert prompt + 200 <= model.context_length
            past, _ = tokens_per_second(target, prompt_words=model.context_length, tokens=40)

    backend = CpuBackend(Settings("monarchslm"))
    machine, demands = Machine(backend), Demands(model.plan, Formats(model.plan, Quantization.NONE))
    memory = machine.bytes_per_second() / demands.bytes_per_decoded_token
    work = multiply_adds_per_window(model.plan, demands, model.context_length)
    arithmetic = machine.multiply_adds_per_second(quantised=False) / work
    print(backend.description)
    print("| | Tokens/s | Limit | Share |\n|---|---|---|---|")
    print(f"| Inside the window | {inside:,.0f} | {memory:,.0f} (memory) | {inside / memory:.0%} |")
    print(f"| Past it | {past:.1f} | {arithmetic:.1f} (arithmetic) | {past / arithmetic:.0%} |")


if __name__ == "__main__":
    main()
