"""A checkpoint that would not compute what its authors meant is refused, by name."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shunter.checkpoints import Checkpoint, Config, open_checkpoint
from shunter.errors import LoadError
from shunter.models import build_model
from shunter.plan import Tensor
from tests.support.models import CONFIGS, DATA, edited, tiny_model

NORM = "model.layers.1.input_layernorm.weight"


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({NORM: None}, f"tensor {NORM} is missing"),
        ({NORM: Tensor.of(np.ones(63))}, rf"{NORM} has shape \[63\]; expected \[64\]"),
        ({NORM: Tensor.of(np.ones(64, int))}, f"{NORM} holds I32"),
        ({"model.extra": Tensor.of(np.ones(1))}, "tensor model.extra has no place"),
    ],
)
def test_wrong_tensor_is_named(tensors, message, tmp_path):
    with pytest.raises(LoadError, match=message):
        build_model(open_checkpoint(edited(tiny_model("llama"), tmp_path, tensors=tensors)))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("llama", {"model_type": "bloom"}, "model_type is 'bloom'.* llama, "),
        ("llama", {"hidden_size": None}, "hidden_size is missing"),
        ("llama", {"hidden_size": "64"}, 'hidden_size must be an integer .*, not "64"'),
        ("llama", {"hidden_act": "relu2"}, 'hidden_act is "relu2"'),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads does not divide"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers must be"),
        ("llama", {"num_hidden_layers": 1}, r"layers\.1\..* \(and 8 more\) has no place"),
        ("llama", {"rope_scaling": {"type": "su"}}, 'rope_scaling.type is "su"'),
        ("llama", {"rope_scaling": {"type": "longrope", "short_factor": [1]}}, "8 positive"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "rope_scaling.factor is missing"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, 'quant_method is "awq"'),
        ("llama", {"transformers_weights": "other.safetensors"}, "transformers_weights is"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 0.5}}}, "per_layer_config is"),
        ("qwen3", {"is_causal": False}, "is_causal is false"),
        ("qwen3", {"rope_parameters": {"full_attention": {}}}, "rope_parameters.full_attention"),
        ("mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok must be .* 1 to 4"),
        ("gpt2", {"n_head": 3}, "n_head must divide 32 columns"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention is true"),
        ("phi3", {"rope_scaling": {"type": "yarn"}}, 'rope_scaling.type is "yarn"'),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers has 1 entries for 4 layers"),
        ("smollm3", {"use_sliding_window": True}, "use_sliding_window is true"),
        ("gpt-oss", {"swiglu_limit": 10.0}, "swiglu_limit"),
        ("qwen3.5", {"layer_types": ["mamba"] * 3}, "layer_types holds 'mamba'"),
    ],
)
def test_wrong_setting_is_named(name, settings, message, tmp_path):
    with pytest.raises(LoadError, match=message):
        build_model(open_checkpoint(edited(tiny_model(name), tmp_path, settings)))


ODD_VALUES = [None, True, -1, 0, 1, 3, 2**31 - 1, 10**400, 0.5, 1e-300, 1e308, "", [], [None], {}]


@pytest.mark.parametrize("name", [*CONFIGS, "tiny-tr-hash", "tiny-tr-moe"])
@given(data=st.data())
def test_any_setting_loads_or_is_refused_in_one_line(name, data):
    good = open_checkpoint(tiny_model(name) if name in CONFIGS else DATA / "token-routed" / name)
    values = json.loads(json.dumps(good.config.values))
    sections = [values, *(value for value in values.values() if isinstance(value, dict))]
    section = data.draw(st.sampled_from(sections))
    section[data.draw(st.sampled_from(sorted(section)))] = data.draw(st.sampled_from(ODD_VALUES))
    try:
        model = build_model(
            Checkpoint(good.path, Config(values), good.tensors, (), good.vocabulary)
        )
    except LoadError as error:
        assert "\n" not in str(error)
    else:
        assert all(np.isfinite(tensor.floats()).all() for tensor in model.plan.tensors)
