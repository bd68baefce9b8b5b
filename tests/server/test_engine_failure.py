"""No request can break the engine, so this server runs in process, where its back end can be."""

from contextlib import closing

from starlette.testclient import TestClient

from shunter import runtime
from shunter.generation import Generator
from shunter.http.settings import ServerSettings
from shunter.server.app import create_server
from shunter.server.service import TextService
from shunter.settings import Settings
from tests.support.server import TINY


def test_a_failed_engine_fails_requests_and_health_at_once(monkeypatch):
    def broken(self, segments):
        raise OSError("the device is gone")

    loaded = runtime.start(Settings(str(TINY)))
    monkeypatch.setattr(type(loaded.program), "run", broken)
    with closing(loaded.engine):
        client = TestClient(
            create_server(TextService(loaded, Generator(loaded)), ServerSettings()),
            base_url="http://localhost",
        )
        assert client.get("/health").status_code == 200
        for _ in ("running when it fails", "sent afterwards"):
            reply = client.post("/v1/completions", json={"prompt": "d"})
            assert (reply.status_code, reply.json()["error"]["type"]) == (500, "server_error")
            assert "the device is gone" in reply.json()["error"]["message"]
        health = client.get("/health")
        assert (health.status_code, health.json()["status"]) == (503, "failed")
