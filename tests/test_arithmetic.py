"""The bits that the version of the arithmetic stands for, on every machine.

`python -m tests.test_arithmetic` records the cases that are new, or all of a new version's.
"""

import hashlib
import json
import math
import re
from array import array
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from shunter import arithmetic, runtime
from shunter.backends.step import BLOCK_SIZE, Readout, Segment
from shunter.engine import Request
from shunter.plan import StateKind
from shunter.sampling import Sampling
from shunter.settings import BackendChoice, KvPrecision, Precision, Quantization, Settings
from shunter.vision import ImageUrl
from tests.support.models import DATA, GGUF_FILES, tiny_gguf
from tests.support.server import TINY
from tests.vision.drawings import data_url, saved
from tests.vision.tiny import converted

ROOT = Path(__file__).parents[1]
RECORD = DATA / "arithmetic.json"
TOWERS = ("gemma3", "gemma4-e", "gemma4-unified", "idefics3", "minicpm", "qwen3.5")
CASES = {
    **{name: (tiny_gguf(name), {}) for name in GGUF_FILES},
    **{
        f"{name} vision": (converted(name)[0], {"mmproj": str(converted(name)[1])})
        for name in TOWERS
    },
    "monarch": (DATA / "monarch/tiny-monarch", {}),
    "token-routed": (TINY, {}),
    "float32": (TINY, {"dtype": Precision.FLOAT32}),
    "int8": (TINY, {"quantization": Quantization.INT8}),
    "int4": (TINY, {"quantization": Quantization.INT4}),
    "int8 kv": (tiny_gguf("gpt-oss"), {"kv_cache_dtype": KvPrecision.INT8}),
    "adapter": (
        tiny_gguf("llama-biased"),
        {"lora_modules": {"a": str(tiny_gguf("llama-biased-lora"))}},
    ),
}
TOKENS = [4 + index * index % 29 for index in range(140)]
SAMPLING = Sampling(temperature=0.9, top_p=0.95, typical_p=0.95, repetition_penalty=1.1, logprobs=3)


def answer_bits(started):
    prompt = TOKENS[: started.engine.context - 8]
    adapter = started.adapters.find(min(started.adapters.entries, default=None))
    request = Request(prompt, 8, SAMPLING, adapter=adapter, score_prompt=True)
    (update,) = started.engine.complete([request])
    scores = [*update.prompt_logprobs, *update.logprobs]
    assert len(scores) == len(prompt) + 7
    return json.dumps([update.tokens, scores]).encode()


def state_bits(started):
    plan, program, first = started.model.plan, started.program, array("i", [0])
    segment = Segment(array("i", TOKENS), 0, BLOCK_SIZE, 1, first, window_blocks=first)
    segment.readout = Readout.HIDDEN
    program.run([segment])
    kinds = {op.state for op in plan.mixers}
    return b"".join(program.read_state(kind, 0) for kind in StateKind if kind in kinds)


def tower_bits(started):
    """Of an image of one colour, which every release of Pillow resizes alike."""
    url = data_url(saved(Image.new("RGB", (90, 60), (200, 90, 30))))
    (image,) = started.image_reader.open([ImageUrl(url, tiled=False)], b"")
    pieces = started.tower.encode(image)
    try:
        while True:
            next(pieces)
    except StopIteration as done:
        return done.value.tobytes()


def measure(case):
    model, settings = CASES[case]
    started = runtime.start(Settings(str(model), backend=BackendChoice.CPU, **settings))
    with closing(started.engine):
        bits = tower_bits(started) if started.tower else state_bits(started)
        return hashlib.sha256(bits + answer_bits(started)).hexdigest()[:16]


@pytest.mark.parametrize("case", CASES)
def test_the_bits_are_those_of_the_version(case):
    recorded = json.loads(RECORD.read_text())
    assert recorded["version"] == arithmetic.VERSION, "Run python -m tests.test_arithmetic"
    assert measure(case) == recorded["digests"][case], "Undo the change or raise arithmetic.VERSION"


@pytest.mark.parametrize(
    ("files", "functions"),
    [
        ("csrc/**/*.[ch]*", r"std::"),
        ("src/shunter/models/**/*.py", r"(np|math)\."),
        ("src/shunter/vision/*.py", r"(np|math)\."),
    ],
)
def test_no_answer_takes_its_last_bits_from_a_maths_library(files, functions):
    inexact = r"(exp|log|pow|erf|a?sin|a?cos|a?tan|interp|linalg)(er|h|2|10|m1|1p)?f?\b"
    users = {
        path.name for path in ROOT.glob(files) if re.search(functions + inexact, path.read_text())
    }
    # These choose experts to keep in memory, make guesses, and belong to a decision model.
    assert users <= {"slots.cpp", "gemma4_assistant.py", "vela_heads.py"}


@pytest.mark.parametrize("power", [0.5, -0.5])
def test_the_root_of_a_width_is_the_same_float32_whatever_the_last_bits_of_pow(power):
    """Which is why a family may write `width**0.5`."""
    roots = np.arange(1.0, 1 << 20) ** power
    low, high = (np.float32(roots + ulps * np.spacing(roots)) for ulps in (-4, 4))
    assert np.array_equal(low, high)


def test_exp_and_log_agree_with_the_c_library_and_pass_on_what_is_not_finite():
    values = np.float32([[-90, -1e-3, 0], [0.7, 11.5, 88]])
    powers = arithmetic.exp_each(values)
    np.testing.assert_allclose(powers, np.exp(np.float64(values)), rtol=1e-15)
    np.testing.assert_allclose(arithmetic.log_each(powers), np.log(powers), rtol=1e-15)
    assert (arithmetic.exp(3e38), arithmetic.exp(-math.inf)) == (math.inf, 0)
    assert math.isnan(arithmetic.exp(math.nan)) and math.isnan(arithmetic.log(-1))


if __name__ == "__main__":
    recorded = json.loads(RECORD.read_text())
    kept = recorded["digests"] if recorded["version"] == arithmetic.VERSION else {}
    digests = {case: kept.get(case) or measure(case) for case in CASES}
    RECORD.write_text(
        json.dumps({"version": arithmetic.VERSION, "digests": digests}, indent=2) + "\n"
    )
