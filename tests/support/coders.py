"""A tiny model that can fill in the middle."""

import json
import shutil

from tests.support.models import VOCAB_SIZE, tiny_model

NAMES = ("fim_prefix", "fim_suffix", "fim_middle", "fim_pad")
PRE, SUF, MID, PAD = range(VOCAB_SIZE - len(NAMES), VOCAB_SIZE)


def tiny_coder(folder, name="llama"):
    """Its last tokens become markers, which are not special, as Qwen's are not."""
    folder = shutil.copytree(tiny_model(name), folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    bpe, like = tokenizer["model"], tokenizer["added_tokens"][0] | {"special": False}
    bpe["vocab"] = {token: id_ for token, id_ in bpe["vocab"].items() if id_ < PRE}
    del bpe["merges"][-len(NAMES) :]
    for id_, name in enumerate(NAMES, PRE):
        tokenizer["added_tokens"].append(like | {"id": id_, "content": f"<|{name}|>"})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder
