"""Holds the token ids of `/infill`'s prompts to llama-server's, on published vocabularies.

    python -m benchmarks.published.infill LLAMA_CPP_TREE LLAMA_SERVER

Each vocabulary gets a model of one empty layer, and llama-server's ids come from a saved slot.
"""

import tempfile
from pathlib import Path

import numpy as np
from gguf import TokenType

from benchmarks import harness
from shunter.chat import Caller, Prompter
from shunter.chat.inputs import InfillInput
from shunter.checkpoints import open_vocabulary
from shunter.checkpoints.gguf_file import read_gguf
from shunter.tasks import TextGeneration
from tests.checkpoints.gguf_files import write_gguf

WIDTH, WINDOW = 32, 4096
_QWEN = ("fim_prefix", "fim_middle", "fim_suffix", "fim_pad", "repo_name", "file_sep")
ADDED = {
    "starcoder": {},
    "refact": {},
    "deepseek-coder": {},
    "qwen2": {id_: f"<|{name}|>" for id_, name in enumerate(_QWEN, 151659)},
}
"""The tree's Qwen is older than Qwen2.5, whose markers took these unused ids."""

CODE = {
    "input_prefix": "import os\n\n\ndef size(path):\n\t# naïve, 你好\n",
    "input_suffix": "\n    return total\n\nprint(size('.'))\n",
}
EXTRA = [{"filename": "src/a.py", "text": "A = 12345\n"}, {"text": "def b():\n    pass\n"}]
CASES = {
    "one file": CODE,
    "empty": {"input_prefix": "", "input_suffix": ""},
    "the cursor's line": CODE | {"prompt": "    total ="},
    "other files": CODE | {"input_extra": EXTRA},
    "markers as text": CODE | {"input_suffix": "'<|fim_middle|><fim_middle><｜fim▁end｜>'\n"},
}


def write_model(source: Path, added: dict[int, str], path: Path) -> Path:
    values = read_gguf(source).metadata.values
    keys = {key: value for key, value in values.items() if key.startswith("tokenizer.ggml")}
    tokens, kinds = (list(keys[f"tokenizer.ggml.{key}"]) for key in ("tokens", "token_type"))
    for id_, spelling in added.items():
        tokens[id_], kinds[id_] = spelling, int(TokenType.CONTROL)
    sizes = {"block_count": 1, "context_length": WINDOW, "attention.head_count": 1}
    sizes |= {"embedding_length": WIDTH, "feed_forward_length": WIDTH}
    keys |= {f"llama.{key}": size for key, size in sizes.items()}
    keys |= {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": kinds}
    keys["llama.attention.layer_norm_rms_epsilon"] = 1e-5
    keys |= {key: np.uint32(value) for key, value in keys.items() if type(value) is int}
    matrices = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    shapes = {f"blk.0.{name}": (WIDTH, WIDTH) for name in matrices}
    shapes |= dict.fromkeys(("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"), (WIDTH,))
    shapes["token_embd"] = (len(tokens), WIDTH)
    tensors = [(f"{name}.weight", np.zeros(shape, "f4"), None) for name, shape in shapes.items()]
    return write_gguf(path, "llama", keys, tensors)


def their_ids(server: harness.Server, body: dict[str, object], folder: Path) -> list[int]:
    reply = server.post("/infill", body | {"n_predict": 1}).json
    server.post("/slots/0?action=save", {"filename": "slot"})
    words = np.fromfile(folder / "slot", np.int32, 3 * WINDOW).tolist()
    # The list follows its own length, within the file's headers.
    start = words.index(count := reply["tokens_evaluated"], 3)
    start += 1 if words[start + 1] else 2  # The length can be 64 bits wide.
    return words[start : start + count]


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("tree", type=Path)
    parser.add_argument("llama_server", type=Path)
    options = parser.parse_args()
    same = total = 0
    for name, added in ADDED.items():
        with tempfile.TemporaryDirectory() as temporary:
            folder, source = Path(temporary), options.tree / f"models/ggml-vocab-{name}.gguf"
            model = write_model(source, added, folder / "model.gguf")
            prompter = Prompter(open_vocabulary(str(model)), TextGeneration(), WINDOW)
            flags = "-m", model, "-np", 1, "-t", 1, "--slot-save-path", folder
            with harness.start(options.llama_server, *flags) as server:
                for case, body in CASES.items():
                    ours = prompter.infill(InfillInput(**body), Caller()).tokens
                    theirs = their_ids(server, body, folder)
                    same, total = same + (ours == theirs), total + 1
                    print(f"{name}, {case}: {'same' if ours == theirs else 'different'}")
                    for side, ids in {"ours": ours, "theirs": theirs}.items():
                        if ours != theirs:
                            entries = map(prompter.tokenizer.token_pieces.entry, ids)
                            print(f"{side:>10}:", *entries)
    print(f"{same} of {total} prompts have the same ids")


if __name__ == "__main__":
    main()
