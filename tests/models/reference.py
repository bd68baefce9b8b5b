"""What transformers computes, as the independent reference."""

from functools import cache

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from tests.support.models import VOCAB_SIZE

PROMPT = tuple(np.random.default_rng(0).integers(VOCAB_SIZE, size=70).tolist())


@cache
def transformers_logits(model, prompt=PROMPT):
    network, loading = AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(loading.values()), loading
    with torch.no_grad():
        return network(torch.tensor([prompt])).logits[0].numpy()
