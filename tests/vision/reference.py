"""What transformers makes of a conversation with images."""

import base64
import io
from functools import cache
from types import SimpleNamespace

import torch
import transformers
from PIL import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.minicpmv4_6.image_processing_pil_minicpmv4_6 import (
    MiniCPMV4_6ImageProcessorPil,
)

from tests.vision.tiny import MINICPM_TOKENS


class _MiniCpmProcessor(transformers.MiniCPMV4_6Processor):
    """Takes a stand-in for its video processor, which would need torchvision."""

    def check_argument_for_proper_class(self, argument_name, argument):
        pass


@cache
def processor(source):
    config = transformers.AutoConfig.from_pretrained(source)
    if config.model_type == "idefics3":
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        vision = config.vision_config
        tokens = (vision.image_size // vision.patch_size // config.scale_factor) ** 2
        images = Idefics3ImageProcessorPil.from_pretrained(source)
        return transformers.Idefics3Processor(images, tokenizer, tokens, tokenizer.chat_template)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        source, extra_special_tokens=MINICPM_TOKENS
    )
    images = MiniCPMV4_6ImageProcessorPil.from_pretrained(source)
    videos = SimpleNamespace(slice_mode=False, downsample_mode="16x")
    return _MiniCpmProcessor(images, videos, tokenizer, tokenizer.chat_template)


@cache
def model(source):
    loaded, report = transformers.AutoModelForImageTextToText.from_pretrained(
        source, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return loaded


def inputs(source, messages):
    """The images of one conversation must agree in `detail`."""
    images, details = [], set()

    def convert(part):
        if part["type"] == "text":
            return part
        data = base64.b64decode(part["image_url"]["url"].partition(",")[2])
        images.append(Image.open(io.BytesIO(data)))
        details.add(part["image_url"]["detail"])
        return {"type": "image"}

    messages = [
        m if isinstance(m["content"], str) else {**m, "content": list(map(convert, m["content"]))}
        for m in messages
    ]
    process = processor(source)
    text = process.tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )
    (detail,) = details
    switch = "slice_mode" if isinstance(process, _MiniCpmProcessor) else "do_image_splitting"
    return process(text=[text], images=[images], return_tensors="pt", **{switch: detail != "low"})


@torch.inference_mode()
def logits(source, messages):
    """The prompt's tokens, and the logits at each."""
    given = inputs(source, messages)
    return given["input_ids"][0].tolist(), model(source)(**given).logits[0].numpy()


@torch.inference_mode()
def greedy(source, messages, max_tokens):
    """The prompt's tokens, and the answer's."""
    given = inputs(source, messages)
    tokens = model(source).generate(**given, do_sample=False, max_new_tokens=max_tokens)[0].tolist()
    length = given["input_ids"].shape[1]
    return tokens[:length], tokens[length:]
