"""Tiny random vision models. Making one needs neither torch nor a network."""

import atexit
import json
import shutil
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

from shunter.checkpoints import Config, dummy_checkpoint
from shunter.models import build_model
from tests.support.models import CONFIGS, DATA, VOCAB_SIZE
from tests.support.writing import write_checkpoint

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

MINICPM_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "image_start_token": "<image>",
    "image_end_token": "</image>",
    "slice_start_token": "<slice>",
    "slice_end_token": "</slice>",
    "image_id_start_token": "<image_id>",
    "image_id_end_token": "</image_id>",
}
_IDEFICS_TOKENS = [
    "<image>",
    "<fake_token_around_image>",
    "<end_of_utterance>",
    "<global-img>",
    *(f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)),
]
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: "
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ 'IMAGE\n' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}</s>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
# Neither the heads nor the patches fill a whole number of vectors, as in the real MiniCPM-V.
_ENCODER = {
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "layer_norm_eps": 1e-3,
}
_PIXELS = {"image_mean": [0.25, 0.5, 0.375], "image_std": [0.5, 0.25, 0.75]}


def _text(name, added_tokens):
    size = VOCAB_SIZE + len(added_tokens)
    return {**CONFIGS[name], "vocab_size": size, "max_position_embeddings": 4096}


def _minicpm(mode):
    return {
        "model_type": "minicpmv4_6",
        "architectures": ["MiniCPMV4_6ForConditionalGeneration"],
        "text_config": {**_text("qwen3.5", MINICPM_TOKENS), "architectures": None},
        "vision_config": {**_ENCODER, "patch_size": 3, "image_size": 3 * 14},
        "insert_layer_id": 1,
        "downsample_mode": mode,
        "tie_word_embeddings": True,
        "image_processor": {
            **_PIXELS,
            "patch_size": 3,
            "scale_resolution": 60,
            "downsample_mode": mode,
        },
    }


MODELS = {
    "minicpm": _minicpm("16x"),
    "minicpm-4x": _minicpm("4x"),
    "idefics3": {
        "model_type": "idefics3",
        "architectures": ["Idefics3ForConditionalGeneration"],
        "text_config": {**_text("llama", _IDEFICS_TOKENS), "pad_token_id": 1},
        "vision_config": {**_ENCODER, "patch_size": 4, "image_size": 48},
        "scale_factor": 3,
        "tie_word_embeddings": True,
        "image_processor": {
            **_PIXELS,
            "max_image_size": {"longest_edge": 48},
            "size": {"longest_edge": 130},
        },
    },
}


@cache
def tiny_vision_model(name):
    """The folder of one of `MODELS`. It is shared, so copy it before changing it."""
    root = Path(tempfile.mkdtemp(prefix="shunter-"))
    atexit.register(shutil.rmtree, root)
    config = {**MODELS[name], "image_token_id": VOCAB_SIZE}
    # A release holds the window merger even if its mode does not use it.
    checkpoint = dummy_checkpoint(MODELS[name.removesuffix("-4x")])
    build_model(checkpoint)

    tokens = _IDEFICS_TOKENS if name == "idefics3" else list(MINICPM_TOKENS.values())
    vocabulary = dummy_checkpoint(CONFIGS["llama"]).vocabulary()
    vocabulary.tokenizer.add_special_tokens(tokens)
    vocabulary = replace(vocabulary, chat_template=_TEMPLATE.replace("IMAGE", tokens[0]))
    (folder := root / name).mkdir()
    (folder / "preprocessor_config.json").write_text(json.dumps(config.pop("image_processor")))
    checkpoint = replace(checkpoint, config=Config(config), vocabulary=lambda: vocabulary)
    write_checkpoint(checkpoint, folder)
    return folder


def converted(name):
    """The GGUF file and the projector that llama.cpp's converter made of one of `MODELS`."""
    text = name.removesuffix("-4x")
    return DATA / "vision" / f"{text}.gguf", DATA / "vision" / f"mmproj-{name}.gguf"
