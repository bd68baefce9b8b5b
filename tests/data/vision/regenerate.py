"""Rewrites the files in this folder with llama.cpp's converter.

    python -m tests.data.vision.regenerate PATH_TO_LLAMA_CPP

They hold `tests.vision.tiny.MODELS` in bfloat16, which loses nothing.
"""

import runpy
import sys
from pathlib import Path

from tests.vision.tiny import MODELS, converted, tiny_vision_model


def main(llama_cpp):
    sys.path[:0] = [str(llama_cpp), str(llama_cpp / "gguf-py")]
    from conversion.base import TextModel

    # The converter knows splitting rules by the hashes of published tokenizers only.
    TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
    for name in MODELS:
        text_options = ["--no-mtp"] if name.startswith("minicpm") else []
        for output, options in zip(converted(name), (text_options, ["--mmproj"]), strict=True):
            folder = tiny_vision_model(name)
            sys.argv = ["", str(folder), "--outtype=bf16", f"--outfile={output}", *options]
            runpy.run_path(str(llama_cpp / "convert_hf_to_gguf.py"), run_name="__main__")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
