import pytest

from tests.vision.loaded import load
from tests.vision.tiny import tiny_vision_model


@pytest.fixture(scope="package")
def tiny():
    """Tiles of 16 tokens. A square image has ten of them, or one at low detail."""
    with load(tiny_vision_model("idefics3")) as loaded:
        yield loaded
