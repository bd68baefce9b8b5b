"""Names and downloads, with the real client against a stand-in for the hub on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_api

from shunter.checkpoints import open_checkpoint, open_vocabulary
from shunter.checkpoints.pins import open_pinned
from shunter.errors import LoadError
from tests.checkpoints.gguf_files import rewrite_gguf
from tests.support.models import tiny_gguf, tiny_model

COMMIT = "c" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repositories = {}
        self.downloads = set()

    def publish(self, name, folder, **extras):
        self.repositories[name] = {p.name: p.read_bytes() for p in folder.iterdir()} | extras

    def stop(self):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        route = re.match(r"(?:/api/models)?/([^/]+/[^/?]+)(?:/(\w+)/\w+/?([^?]*))?", self.path)
        name, action, file = route.groups()
        files = self.server.repositories.get(name)
        if name == "owner/gated" and action == "resolve":
            self.reply(403, b"", {"X-Error-Code": "GatedRepo"})
        elif files is None:
            self.reply(401, b"", {"X-Error-Code": "RepoNotFound"})
        elif action == "resolve":
            self.server.downloads.add(file)
            self.reply(200, files[file], {"ETag": blob_id(files[file]), "X-Repo-Commit": COMMIT})
        elif action == "tree":
            tree = [
                {"type": "file", "path": path, "size": len(data), "oid": blob_id(data)}
                for path, data in files.items()
            ]
            self.reply(200, json.dumps(tree).encode(), {})
        else:
            about = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": path} for path in files]}
            self.reply(200, json.dumps(about).encode(), {})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def blob_id(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    server = Hub()
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(hf_api.api, "endpoint", address)
    unwanted = dict.fromkeys(["modeling.py", "model.bin", "consolidated.safetensors"], b"x")
    server.publish("owner/model", tiny_model("llama"), **unwanted)
    yield server
    server.stop()


DOCUMENTS = {"config.json", "tokenizer.json", "tokenizer_config.json"}


def test_model_is_downloaded_without_code_and_then_opens_offline(hub):
    digest = open_checkpoint("owner/model").digest()
    assert hub.downloads == DOCUMENTS | {"model.safetensors"}
    hub.stop()
    assert open_checkpoint("owner/model").digest() == digest
    assert digest == open_checkpoint(tiny_model("llama")).digest()


def test_vocabulary_downloads_no_weights_and_then_opens_offline(hub):
    assert open_vocabulary("owner/model").stop_tokens == {0}
    assert hub.downloads == DOCUMENTS
    hub.stop()
    assert open_vocabulary("owner/model").stop_tokens == {0}
    with pytest.raises(LoadError, match="the hub cannot be reached"):
        open_checkpoint("owner/model")


def test_catalogue_name_is_its_repository(hub):
    hub.publish("Pacific-i64/Dense-306", tiny_model("llama"))
    assert "Dense-306" in str(open_checkpoint("dense-306").path)


def test_gguf_is_chosen_by_label_with_all_its_shards(hub, tmp_path):
    (folder := tmp_path / "files").mkdir()
    rewrite_gguf(tiny_gguf("qwen3"), folder / "m-Q4_K_M.gguf", split_max_tensors=20)
    hub.publish("owner/m-GGUF", folder, **{"m-Q8_0.gguf": b"x"})
    with pytest.raises(LoadError, match="as in owner/m-GGUF:Q4_K_M"):
        open_checkpoint("owner/m-GGUF")
    with pytest.raises(LoadError, match=r"labelled Q2_K; it has m-Q8_0\.gguf, m-Q4_K_M"):
        open_checkpoint("owner/m-GGUF:Q2_K")

    files = open_checkpoint("owner/m-GGUF:q4_k_m").files
    assert hub.downloads == {path.name for path in folder.iterdir()}
    hub.stop()
    assert open_checkpoint("owner/m-GGUF:Q4_K_M").files == files


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("tr-moe-360", r"did you mean tr-moe-306\?"),
        ("", "see `shunter list`"),
        ("models/absent.gguf", "does not exist"),
        ("./absent/folder", "does not exist"),
        ("x" * 5000, "see `shunter list`"),
        ("owner/absent", "neither a path nor a model on the hub"),
        ("owner/gated", "is gated: .*HF_TOKEN"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_name_gets_one_helpful_line(hub, source, message):
    hub.publish("owner/gated", tiny_model("llama"))
    with pytest.raises(LoadError, match=message) as caught:
        open_pinned(source)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("source", ["owner/model", "owner/model:Q8_0"])
def test_no_network_gets_one_helpful_line(hub, source):
    hub.stop()
    with pytest.raises(LoadError, match=r"the hub cannot be reached|owner/model failed: .*refused"):
        open_checkpoint(source)
