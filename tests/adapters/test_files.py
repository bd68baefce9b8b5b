"""What is taken for an adapter, and what is refused."""

import json
import shlex
import shutil

import gguf
import numpy as np
import pytest

from shunter.checkpoints import open_vocabulary
from shunter.checkpoints.adapters import locate_adapter
from shunter.checkpoints.safetensors import read_safetensors
from shunter.cli.adapters import named_adapters
from shunter.errors import LoadError, ShunterError
from shunter.plan import Tensor
from shunter.settings import BackendChoice, Quantization
from tests.adapters.support import CONVERTED, adapted_logits, everywhere, trained
from tests.checkpoints.conftest import hub  # noqa: F401
from tests.cli.support import parse
from tests.support.models import tiny_gguf, tiny_model
from tests.support.writing import write_safetensors

LLAMA = "llama-biased"
MODEL = "base_model.model.model"
QUERY = f"{MODEL}.layers.0.self_attn.q_proj"


def edited(parent, config=None, tensors=lambda stored: {}):
    """A copy of `everywhere()`. A tensor of None is removed."""
    source = everywhere().folder
    folder = shutil.copytree(source, parent / "edited")
    values = json.loads((source / "adapter_config.json").read_text()) | (config or {})
    (folder / "adapter_config.json").write_text(json.dumps(values))
    stored = read_safetensors(source / "adapter_model.safetensors")
    arrays = {name: tensor.floats() for name, tensor in stored.items()}
    kept = [Tensor.of(a, name) for name, a in (arrays | tensors(arrays)).items() if a is not None]
    write_safetensors(folder / "adapter_model.safetensors", kept)
    return folder


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_dora": True}, "use_dora is set"),
        ({"lora_bias": True}, "lora_bias is set"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save is set"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices is set"),
        ({"bias": "all"}, r"\.bias is not a factor"),
        ({"init_lora_weights": "olora"}, "'olora', which also changes the model's own weights"),
    ],
    ids=str,
)
def test_what_peft_trains_beside_a_plain_lora_is_refused_by_name(options, cause):
    with pytest.raises(LoadError, match=f"^adapter tuned: .*{cause}"):
        adapted_logits(tiny_model(LLAMA), trained(tiny_model(LLAMA), **options).folder)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"peft_type": "IA3"}, 'peft_type is "IA3"'),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens is set"),
        ({"use_a_later_variant": True}, "use_a_later_variant is set"),
        ({"r": 8}, "has rank 6, but adapter_config.json gives it 8"),
        ({"lora_alpha": None}, "lora_alpha is missing"),
        ({"alpha_pattern": {"(": 1}}, "is not a regular expression"),
    ],
    ids=str,
)
def test_a_config_that_cannot_be_followed_is_refused(tmp_path, config, cause):
    with pytest.raises(LoadError, match=cause):
        adapted_logits(tiny_model(LLAMA), edited(tmp_path, config))


def test_what_unsloth_notes_of_its_training_changes_nothing(tmp_path):
    folder = edited(tmp_path, {"unsloth_training_method": "qlora", "unsloth_load_in_4bit": True})
    assert np.array_equal(*(adapted_logits(tiny_model(LLAMA), a) for a in (folder, CONVERTED)))


@pytest.mark.parametrize("changed", [False, True])
def test_a_chat_template_that_is_not_the_models_is_warned_of(tmp_path, caplog, changed):
    template = open_vocabulary(tiny_model(LLAMA)).chat_template
    folder = edited(tmp_path)
    (folder / "chat_template.jinja").write_text(f"{'Siding:' * changed}{template}\n")
    adapted_logits(tiny_model(LLAMA), folder)
    assert ("chats need it as --chat-template" in caplog.text) == changed


def pair(module, b):
    return {f"{module}.lora_A.weight": np.ones((6, 64)), f"{module}.lora_B.weight": b}


def retrained_token(stored):
    name = f"{MODEL}.embed_tokens.base_layer.weight"
    return {name: np.concatenate([stored[name][:-1], 1.1 * stored[name][-1:]])}


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        (lambda _: {f"{QUERY}.lora_B.weight": None}, "has no B beside it"),
        (lambda _: pair(QUERY, np.ones((64, 5))), "not two matrices of one rank"),
        (lambda _: pair(QUERY, np.ones((80, 6))), "made for another model"),
        (lambda _: pair(QUERY, np.full((64, 6), np.nan)), "not finite"),
        (lambda _: pair(f"{MODEL}.layers.9.mlp.up_proj", np.ones((64, 6))), "has no place"),
        (lambda _: pair("layers.0.self_attn.q_proj", np.ones((64, 6))), "twice"),
        (lambda _: pair(f"{MODEL}.norm", np.ones((64, 6))), "has no place"),
        (lambda _: {f"{QUERY}.base_layer.weight": np.ones((64, 64))}, "replaces weights"),
        (retrained_token, "embed_tokens.base_layer.weight replaces weights"),
    ],
)
def test_a_tensor_that_would_go_unused_or_do_harm_is_refused(tmp_path, tensors, cause):
    with pytest.raises(LoadError, match=cause):
        adapted_logits(tiny_model(LLAMA), edited(tmp_path, tensors=tensors))


def test_factors_that_training_never_reached_need_no_place(tmp_path):
    folder = edited(tmp_path, tensors=lambda _: pair(f"{MODEL}.tower.q_proj", np.zeros((9, 6))))
    assert np.array_equal(*(adapted_logits(tiny_model(LLAMA), a) for a in (folder, CONVERTED)))


def test_factors_beyond_the_range_of_float16_survive_beside_quantised_weights(tmp_path):
    def rescaled(stored):
        a, b = f"{QUERY}.lora_A.weight", f"{QUERY}.lora_B.weight"
        return {a: stored[a] * 2.0**30, b: stored[b] * 2.0**-30}

    folders = everywhere().folder, edited(tmp_path, tensors=rescaled)
    model, int8 = tiny_model(LLAMA), Quantization.INT8
    assert np.array_equal(*(adapted_logits(model, each, quantization=int8) for each in folders))


def test_an_adapter_is_refused_where_the_converter_has_moved_its_rows():
    folder = trained(tiny_model("qwen3.5"), target_modules=["in_proj_z"]).folder
    with pytest.raises(LoadError, match=r"rearranges layers\.0\.linear_attn\.in_proj_z"):
        adapted_logits(tiny_gguf("qwen3.5"), folder)
    with pytest.raises(LoadError, match="made for a llama model, not a qwen2"):
        adapted_logits(tiny_gguf("qwen2"), CONVERTED)


@pytest.mark.parametrize(
    ("stored", "name", "architecture", "module"),
    [
        (tiny_model, "granite-4", "granitehybrid", "blk.0.attn_q"),
        (tiny_gguf, "granite-4-h", "granitehybrid", "blk.1.attn_k"),
        (tiny_gguf, "gpt2", "gpt2", "blk.0.attn_output"),  # Being square, it would fit.
    ],
)
def test_factors_that_the_converter_can_get_wrong_unseen_are_refused(
    tmp_path, stored, name, architecture, module
):
    writer = gguf.GGUFWriter(path := tmp_path / "adapter.gguf", architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_tensor(f"{module}.weight.lora_a", np.ones((4, 64), np.float32))
    writer.add_tensor(f"{module}.weight.lora_b", np.ones((64, 4), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with pytest.raises(LoadError, match=f"can get {module} .* serve the adapter's PEFT folder"):
        adapted_logits(stored(name), path)


def test_the_torch_back_end_refuses_adapters():
    with pytest.raises(LoadError, match="the torch back end applies no adapters"):
        adapted_logits(tiny_model(LLAMA), CONVERTED, backend=BackendChoice.TORCH)


def test_a_pickle_or_a_model_is_not_opened_as_an_adapter(tmp_path):
    folder = edited(tmp_path)
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    for path, cause in {
        folder: "a pickle, which Shunter never opens",
        tiny_model(LLAMA): "is not an adapter",
        tiny_gguf(LLAMA): "is not an adapter",
        tmp_path / "absent": "does not exist",
    }.items():
        with pytest.raises(LoadError, match=cause):
            adapted_logits(tiny_model(LLAMA), path)


def test_only_an_adapters_own_files_come_from_the_hub_and_only_once(hub):  # noqa: F811
    folder = everywhere().folder
    beside = {"optimizer.pt": b"", "gguf/f16.gguf": b"GGUF", "chat_template.jinja": b"Siding"}
    hub.publish("owner/tuned", folder, **beside)
    found = locate_adapter("owner/tuned")
    assert hub.downloads == {
        "adapter_config.json",
        "adapter_model.safetensors",
        "chat_template.jinja",
    }
    assert np.array_equal(*(adapted_logits(tiny_model(LLAMA), each) for each in (found, folder)))
    assert locate_adapter("owner/tuned/gguf") == found / "gguf/f16.gguf"
    asked = hub.requests
    assert locate_adapter("https://huggingface.co/owner/tuned/tree/main") == found
    assert hub.requests == asked


@pytest.mark.parametrize(
    "line",
    [
        ["--lora-modules", "a=x", "b=y=z"],
        ["--lora-modules", "a=x", "--lora-modules", "b=y=z"],
        ["--lora-modules=a=x", '{"name": "b", "path": "y=z", "base_model_name": "m"}'],
    ],
)
def test_the_flag_is_taken_as_vllm_takes_it(line):
    settings = parse(shlex.join([*line, "model", "--port=1"]))
    assert (settings.model, settings.lora_modules) == ("model", {"a": "x", "b": "y=z"})


@pytest.mark.parametrize("values", [["x"], ["=x"], ["a="], ["a=x", "a=y"], ["{"], ['{"name": 1}']])
def test_a_flag_that_names_no_adapter_or_one_twice_is_an_error(values):
    with pytest.raises(ShunterError, match="--lora-modules"):
        named_adapters(values)
