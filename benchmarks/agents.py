"""What a schema costs each token, and whether tokens get slower as a marked-up reply grows.

python -m benchmarks.agents [MODEL]
"""

import random
import shutil
import sys
import tempfile
from bisect import bisect_left
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks.harness import Server, print_ratios, serve, stream, take_turns
from shunter.checkpoints import open_vocabulary
from shunter.checkpoints.sources import locate
from tests.agents.formats import FORMATS, QUESTION, TOOLS
from tests.agents.scripted import serve_scripted
from tests.support.models import CONFIGS, SMOLLM2, write_model
from tests.support.text import prose

SCHEMA_ROUNDS, GROWTH_ROUNDS = 9, 4
SHORT_REPLY, LONG_REPLY, STRETCH = 64, 4000, 1000

CITY = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "population": {"type": "integer"},
        "size": {"enum": ["small", "large"]},
        "history": {"type": "string"},
    },
    "required": ["name", "population", "size", "history"],
    "additionalProperties": False,
}
CITIES = {"type": "array", "items": CITY, "minItems": 50}

Arrivals = list[tuple[int, float]]
"""For each event, the tokens generated so far and the time."""


def arrivals(server: Server, **fields: Any) -> Arrivals:
    body = {"stream_options": {"continuous_usage_stats": True}, **fields}
    events = stream(server, "/v1/chat/completions", body)
    return [(count, at) for at, data in events if (count := data["usage"]["completion_tokens"])]


def milliseconds_a_token(first: tuple[int, float], last: tuple[int, float]) -> float:
    return 1000 * (last[1] - first[1]) / (last[0] - first[0])


def measure_schema(model: str) -> None:
    """Speculation is off, so that both replies take one step for each token."""
    question = [{"role": "user", "content": "Describe fifty cities as JSON."}]
    common = {"messages": question, "max_tokens": SHORT_REPLY, "temperature": 0}
    with serve(model, "--quantization", "int8", "--speculative", "off") as server:

        def pace(**fields: Any) -> float:
            first, *_, last = arrivals(server, **common, **fields)
            return milliseconds_a_token(first, last)

        sides = {
            "plain": lambda _: pace(ignore_eos=True),
            "with a schema": lambda _: pace(guided_json=CITIES),
        }
        print_ratios(take_turns(sides, SCHEMA_ROUNDS), "ms a token")


def measure_growth(folder: Path) -> None:
    """A tiny random model with a sliding window has no attention cost that could hide any other."""
    size = open_vocabulary(SMOLLM2).tokenizer.get_vocab_size()
    config = CONFIGS["mistral"] | {"vocab_size": size, "max_position_embeddings": 8192}
    model = write_model(config, folder / "model")
    shutil.copy(locate(SMOLLM2, weights=False) / "tokenizer.json", model)
    hermes, text = FORMATS["hermes"], prose(random.Random(0), LONG_REPLY)
    scripts = {
        "reasoning": hermes.reply(text, calls=[("clock", {})]),
        "arguments": hermes.reply("Hm.", calls=[("weather", {"city": text})]),
    }
    common = {"messages": QUESTION, "tools": TOOLS, "tool_choice": "required"}
    with serve_scripted(model, hermes.template, folder) as server:
        for name, script in scripts.items():
            fields = {"max_tokens": LONG_REPLY, "chat_template_kwargs": {"script": script}}
            rounds = [stretches(arrivals(server, **common, **fields)) for _ in range(GROWTH_ROUNDS)]
            # A busy host only ever adds time, and real growth would show in every round.
            paces = [min(stretch) for stretch in zip(*rounds, strict=True)]
            listed = ", ".join(f"{pace:.3f}" for pace in paces)
            print(f"{name}, ms a token by thousands: {listed}; ratio {paces[-1] / paces[0]:.2f}")


def stretches(seen: Arrivals) -> list[float]:
    marks = [seen[bisect_left(seen, (count,))] for count in range(0, LONG_REPLY + 1, STRETCH)]
    return [milliseconds_a_token(first, last) for first, last in pairwise(marks)]


if __name__ == "__main__":
    measure_schema(sys.argv[1] if len(sys.argv) > 1 else SMOLLM2)
    with tempfile.TemporaryDirectory() as temporary:
        measure_growth(Path(temporary))
