import pytest

from shunter.backends.selection import choose_backend
from shunter.settings import BackendChoice, Precision, Settings
from tests.torch_backend.plans import LIMITS, token_routed


@pytest.fixture(scope="session")
def backend():
    """Makes a back end by name. "torch" is on the GPU if there is one."""

    def make(name, dtype="float32"):
        settings = Settings("", backend=BackendChoice(name), dtype=Precision(dtype), threads=1)
        return choose_backend(settings, token_routed(), LIMITS)

    return make
