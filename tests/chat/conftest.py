import json

import pytest

from shunter.chat import Prompter
from shunter.checkpoints import open_vocabulary
from shunter.tasks import TextGeneration
from tests.support.models import DATA, SMOLLM2
from tests.support.text import TOKEN_ROUTED


@pytest.fixture(scope="session")
def expected():
    return json.loads((DATA / "token-routed/tiny-tr-hash/expected.json").read_text())


@pytest.fixture(scope="session")
def tiny_vocabulary():
    return open_vocabulary(DATA / "token-routed/tiny-tr-hash")


@pytest.fixture(scope="session")
def tiny(tiny_vocabulary):
    return Prompter(tiny_vocabulary, TOKEN_ROUTED, 2048)


@pytest.fixture(scope="session")
def smol_vocabulary():
    return open_vocabulary(SMOLLM2)


@pytest.fixture(scope="session")
def smol(smol_vocabulary):
    return Prompter(smol_vocabulary, TextGeneration(), 8192)
