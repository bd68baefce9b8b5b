"""The example family of the architecture page."""

import re
from pathlib import Path
from unittest import mock

from shunter import models

PAGE = Path(__file__).parents[2] / "docs" / "architecture.md"


def documented_family(folder):
    """A context in which its file, written to `folder`, is a module of `shunter.models`."""
    (source,) = re.findall(r'```python\n("""Gemma.*?)```', PAGE.read_text(), re.DOTALL)
    assert source.count("\n") < 100
    (folder / "gemma.py").write_text(source)
    return mock.patch.object(models, "__path__", [*models.__path__, str(folder)])
