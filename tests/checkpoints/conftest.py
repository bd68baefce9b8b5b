import logging
import threading

import pytest
from huggingface_hub import constants, hf_api

from tests.checkpoints.stand_in_hub import Hub


@pytest.fixture
def hub(monkeypatch, tmp_path, caplog):
    """The stand-in and an empty cache, for this process and its children."""
    server = Hub()
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    template = server.address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", server.address)
    monkeypatch.setattr(hf_api.api, "endpoint", server.address)
    monkeypatch.setenv("HF_ENDPOINT", server.address)
    for name, value in {
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv(name, str(value))
    caplog.set_level(logging.INFO, "shunter")
    yield server
    server.stop()
