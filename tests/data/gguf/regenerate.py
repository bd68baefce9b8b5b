"""Rewrites the files in this folder with llama.cpp's converter.

    python -m tests.data.gguf.regenerate PATH_TO_LLAMA_CPP

Each holds one of `tests.support.models.CONFIGS` in bfloat16, which loses nothing.
"""

import runpy
import sys
from pathlib import Path

from tests.support.models import GGUF_FILES, tiny_model


def main(llama_cpp):
    sys.path[:0] = [str(llama_cpp), str(llama_cpp / "gguf-py")]
    from conversion.base import TextModel

    # The converter knows splitting rules by the hashes of published tokenizers only.
    TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
    for file, (name, *options) in GGUF_FILES.items():
        output = Path(__file__).with_name(f"{file}.gguf")
        sys.argv = ["", str(tiny_model(name)), "--outtype=bf16", f"--outfile={output}", *options]
        runpy.run_path(str(llama_cpp / "convert_hf_to_gguf.py"), run_name="__main__")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
