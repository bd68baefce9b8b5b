import json

import pytest

from tests.support.models import SMOLLM2
from tests.support.server import TINY, serve


@pytest.fixture(scope="package")
def expected():
    return json.loads((TINY / "expected.json").read_text())


@pytest.fixture(scope="package")
def tiny():
    flags = ["--served-model-name", "tiny", "--dtype", "float32", "--sse-keep-alive", "0.005"]
    with serve(TINY, *flags) as server:
        yield server


@pytest.fixture(scope="package")
def smol():
    with serve(SMOLLM2, "--dtype", "float32") as server:
        yield server
