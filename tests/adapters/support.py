"""Adapters that PEFT makes and saves, and the logits that it gives with them."""

import atexit
import shutil
import tempfile
import warnings
import zlib
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import peft
import torch
from transformers import AutoModelForCausalLM

from shunter import runtime
from shunter.backends.step import Readout
from shunter.engine import Request
from shunter.settings import Precision, Settings
from tests.models.reference import PROMPT
from tests.support.models import tiny_gguf, tiny_model

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
CONVERTED = tiny_gguf("llama-biased-lora")
"""What llama.cpp's converter makes of `everywhere()`."""


class Trained(NamedTuple):
    folder: Path
    logits: np.ndarray


def trained(model, *, seed=0, size=0.1, prompt=PROMPT, dtype=torch.float32, **options):
    """Each factor is noise that depends on its name, and that bfloat16 holds exactly."""
    if isinstance(model, str | Path):
        model = AutoModelForCausalLM.from_pretrained(
            model, dtype=torch.float32, attn_implementation="eager"
        )
    options = {"r": 6, "lora_alpha": 9, "target_modules": PROJECTIONS} | options
    folder = Path(tempfile.mkdtemp(prefix="shunter-adapter-"))
    atexit.register(shutil.rmtree, folder)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        network = peft.get_peft_model(model, peft.LoraConfig(**options)).eval()
        for name, factor in network.named_parameters():
            if factor.requires_grad:
                noise = np.random.default_rng([seed, zlib.crc32(name.encode())])
                factor.copy_(torch.tensor(noise.normal(0, size, factor.shape)).bfloat16())
        logits = network(torch.tensor([prompt])).logits[0].numpy()
        network.to(dtype).save_pretrained(folder)
    return Trained(folder, logits)


@cache
def everywhere(seed=0):
    """An adapter of every matrix of a Llama that has biases."""
    modules = [*PROJECTIONS, "embed_tokens", "lm_head"]
    return trained(tiny_model("llama-biased"), seed=seed, target_modules=modules)


@contextmanager
def adapted(model, adapters, **settings):
    """A runtime that computes in float32 unless told otherwise."""
    settings = {"dtype": Precision.FLOAT32, "max_model_len": 512, **settings}
    modules = {name: str(path) for name, path in adapters.items()}
    started = runtime.start(Settings(str(model), lora_modules=modules, **settings))
    with closing(started.engine):
        yield started


def reading(started, name, prompt=PROMPT):
    """A request for the logits at every position."""
    return Request(prompt, 0, readout=Readout.LOGITS, adapter=started.adapters.find(name))


def adapted_logits(model, adapter, prompt=PROMPT, **settings):
    with adapted(model, {"tuned": adapter}, **settings) as started:
        (update,) = started.engine.complete([reading(started, "tuned", prompt)])
    assert update.error is None
    return update.rows
