"""Rewrites the files in `gguf/` and `vision/` with llama.cpp's converter.

    python -m tests.data.regenerate PATH_TO_LLAMA_CPP [NAME ...]

They hold the tiny random models in bfloat16, which loses nothing. Each NAME is a key of
`GGUF_FILES` or of `encoders.MODELS`, deepseek-v4 or lora. With none, every file is rewritten.
"""

import json
import runpy
import sys
import tempfile
from pathlib import Path

from tests.adapters import support as adapters
from tests.models.documented import documented_family
from tests.support import encoders, narrow_floats
from tests.support.drafts import DRAFTER_FILES
from tests.support.models import GEMMA, GGUF_FILES, tiny_gguf, tiny_model, write_model
from tests.vision.tiny import MODELS, converted, tiny_vision_model


def conversions(files):
    """Each model's folder, the file to write, and the converter's options."""
    for file in files or [*GGUF_FILES, "deepseek-v4", "lora", *DRAFTER_FILES, *encoders.CONVERTED]:
        if file in encoders.CONVERTED:
            yield encoders.tiny_encoder(file), tiny_gguf(file), encoders.MODELS[file].converter
            continue
        if file == "lora":
            base = ["--base", str(tiny_model("llama-biased"))]
            yield adapters.everywhere().folder, adapters.CONVERTED, base
            continue
        if file in DRAFTER_FILES:
            folder, *options = DRAFTER_FILES[file]
            yield folder(), tiny_gguf(file), options
            continue
        if file == "deepseek-v4":  # The converter takes its experts only in FP4.
            with tempfile.TemporaryDirectory() as parent:
                yield narrow_floats.deepseek_v4(Path(parent), fp8=False)[0], tiny_gguf(file), []
            continue
        name, *options = GGUF_FILES[file]
        yield tiny_model(name), tiny_gguf(file), options
    if files:
        return
    with tempfile.TemporaryDirectory() as parent, documented_family(Path(parent)):
        yield write_model(GEMMA, Path(parent, "gemma")), tiny_gguf("gemma"), []
    for name in MODELS:
        text, projector = converted(name)
        hybrid = name.startswith(("minicpm", "qwen"))
        yield tiny_vision_model(name), text, ["--no-mtp"] if hybrid else []
        yield tiny_vision_model(name), projector, ["--mmproj"]


def reading_config_as_stored(initialise):
    def wrapper(self, folder, *arguments, **options):
        hparams = json.loads((folder / "config.json").read_text())
        initialise(self, folder, *arguments, hparams=hparams, **options)

    return wrapper


def main(llama_cpp, files):
    sys.path[:0] = [str(llama_cpp), str(llama_cpp / "gguf-py")]
    # The converter needs its own tree's `gguf`, and Shunter has imported the released one.
    for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
        del sys.modules[name]
    from conversion.bailingmoe3 import BailingMoeV3Model
    from conversion.base import TextModel
    from conversion.gemma import Gemma3Model, Gemma4Model, GemmaModel
    from conversion.glm import Glm4MoeLiteModel
    from conversion.nemotron import NemotronHModel
    from conversion.phi import Phi3MiniModel

    # The converter knows splitting rules by the hashes of published tokenizers only.
    TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
    # For these it expects SentencePiece or GLM's special tokens, which the tiny models lack.
    for family in (GemmaModel, Gemma3Model, Gemma4Model, Phi3MiniModel, Glm4MoeLiteModel):
        family.set_vocab = TextModel.set_vocab
    # With the defaults that transformers adds to its config, a dense Nemotron-H would pass for MoE.
    # And transformers renames some of Ling's keys, under which the converter then misses them.
    for family in NemotronHModel, BailingMoeV3Model:
        family.__init__ = reading_config_as_stored(family.__init__)
    for folder, output, options in conversions(files):
        sys.argv = ["", str(folder), "--outtype=bf16", f"--outfile={output}", *options]
        script = "convert_lora_to_gguf.py" if "--base" in options else "convert_hf_to_gguf.py"
        runpy.run_path(str(llama_cpp / script), run_name="__main__")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
