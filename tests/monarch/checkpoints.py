"""Checkpoints that Julia wrote, and what the original model computes from them."""

import json
import shutil

from safetensors.numpy import load_file

from tests.support.models import DATA

FOLDER = DATA / "monarch"
NAMES = ("tiny-monarch", "tiny-monarch-char", "tiny-monarch-f16")


def expected(name):
    return json.loads((FOLDER / name / "expected.json").read_text())


def expected_logits(name):
    return load_file(FOLDER / name / "expected.safetensors")


def copy(name, parent):
    return shutil.copytree(
        FOLDER / name, parent / name, ignore=shutil.ignore_patterns("expected.*")
    )
