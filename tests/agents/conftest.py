import sys
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import pytest

from tests.agents import scripted as scripted_module
from tests.agents.formats import FORMATS
from tests.support import server as support
from tests.support.models import tiny_model


@contextmanager
def serve_scripted(model, name, folder):
    template = folder / "template.jinja"
    template.write_text(FORMATS[name].template)
    flags = ["--chat-template", template, "--sse-keep-alive", "0.002"]
    with ExitStack() as stack:
        with patch.object(support, "SHUNTER", [sys.executable, "-P", scripted_module.__file__]):
            server = stack.enter_context(support.serve(model, *flags))
        yield server


@pytest.fixture(scope="package")
def scripted(tmp_path_factory):
    """A random model with a window of 1,024 tokens, which thinks and calls as Qwen3 does."""
    with serve_scripted(tiny_model("llama"), "hermes", tmp_path_factory.mktemp("t")) as server:
        yield server
