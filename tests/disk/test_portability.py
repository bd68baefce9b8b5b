"""A folder that this processor's kernels wrote, read by others.

`make test-arm` names another Python and instruction set, for NEON under qemu.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.disk.support import KINDS, ask, bits, entries, opened, text

PROMPT = text(200)


def answers(folder):
    found = {}
    for model in (*KINDS, "sparse"):
        with opened(model, folder) as engine:
            update = ask(engine, PROMPT)
        found[model] = [update.cached_tokens, json.dumps(bits(update))]
    return found


def test_a_copied_folder_gives_hits_and_the_same_bits_on_another_instruction_set(tmp_path):
    here = answers(tmp_path / "here")
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    python, isa = os.environ.get("OTHER_PYTHON", sys.executable), os.environ.get("OTHER_ISA")
    there = subprocess.check_output(
        [python, "-m", "tests.disk.test_portability", tmp_path / "there"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"SHUNTER_ISA": isa or "portable"},
    )
    assert json.loads(there) == {model: [192, answer] for model, (_, answer) in here.items()}


def test_names_and_contents_are_those_of_format_1(tmp_path):
    """With the arithmetic's version 1. If this fails otherwise, raise `store.FORMAT`."""
    with opened("dense", tmp_path) as engine:
        ask(engine, PROMPT[:40], scope=b"scope")
    found = {
        file.stem: hashlib.sha256(file.read_bytes()).hexdigest()[:8] for file in entries(tmp_path)
    }
    assert found == {
        "204c6cdaae57684fe5d3b0badfb94e6c": "e0570b6f",
        "f11f2e796916222de3e65ab425e47ae3": "637cb9f4",
    }


if __name__ == "__main__":
    print(json.dumps(answers(sys.argv[1])))
