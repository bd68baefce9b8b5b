import pytest

from tests.agents.formats import FORMATS
from tests.agents.scripted import serve_scripted
from tests.support.models import tiny_model


@pytest.fixture(scope="package")
def scripted(tmp_path_factory):
    """A random model with a window of 1,024 tokens, which thinks and calls as Qwen3 does."""
    model, folder = tiny_model("llama"), tmp_path_factory.mktemp("scripted")
    template = FORMATS["hermes"].template
    with serve_scripted(model, template, folder, "--sse-keep-alive", "0.002") as server:
        yield server
