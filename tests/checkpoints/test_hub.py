"""Names and downloads, with the real client against a stand-in for the hub on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_api, hf_hub_download, snapshot_download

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
        self.requests = 0
        self.head = COMMIT

    def publish(self, name, folder, **extras):
        self.repositories[name] = {p.name: p.read_bytes() for p in folder.iterdir()} | extras

    def stop(self):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        route = re.match(r"(?:/api/models)?/([^/]+/[^/?]+)(?:/(\w+)/(\w+)/?([^?]*))?", self.path)
        name, action, revision, file = route.groups()
        commit = self.server.head if revision in (None, "main") else revision
        self.server.requests += 1
        files = self.server.repositories.get(name)
        if name == "owner/gated" and action == "resolve":
            self.reply(403, b"", {"X-Error-Code": "GatedRepo"})
        elif files is None:
            self.reply(401, b"", {"X-Error-Code": "RepoNotFound"})
        elif action == "resolve":
            self.server.downloads.add(file)
            self.reply(200, files[file], {"ETag": blob_id(files[file]), "X-Repo-Commit": commit})
        elif action == "tree":
            tree = [
                {"type": "file", "path": path, "size": len(data), "oid": blob_id(data)}
                for path, data in files.items()
            ]
            self.reply(200, json.dumps(tree).encode(), {})
        else:
            about = {"id": name, "sha": commit, "siblings": [{"rfilename": path} for path in files]}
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


SIDE_FILES = {
    "chat_template.jinja": b"published",
    "additional_chat_templates/tool_use.jinja": b"with tools",
    "generation_config.json": b'{"eos_token_id": 7}',
    "preprocessor_config.json": b"{}",
    "chat_template.json": b'{"chat_template": "for the processor"}',
}


def cache_all_but(hub, absent, listed):
    """Only a snapshot leaves the list of the repository's files in the cache."""
    hub.publish("owner/model", tiny_model("llama"), **SIDE_FILES)
    names = sorted(hub.repositories["owner/model"].keys() - {absent})
    if listed:
        snapshot_download("owner/model", allow_patterns=names)
    else:
        for name in names:
            hf_hub_download("owner/model", name)
    hub.downloads.clear()


@pytest.mark.parametrize("listed", [True, False], ids=["snapshot", "single files"])
@pytest.mark.parametrize("absent", [*SIDE_FILES, "tokenizer_config.json", "model.safetensors"])
def test_file_that_the_cache_lacks_is_fetched_from_the_cached_commit(hub, absent, listed):
    cache_all_but(hub, absent, listed)
    hub.head = "d" * 40
    checkpoint = open_checkpoint("owner/model")
    assert hub.downloads == {absent}
    assert checkpoint.path.name == COMMIT and checkpoint.path / absent in checkpoint.files
    hub.requests = 0
    assert open_checkpoint("owner/model").files == checkpoint.files
    assert hub.requests == 0


@pytest.mark.parametrize("read", [open_vocabulary, lambda name: open_checkpoint(name).vocabulary()])
def test_cache_of_only_json_and_weights_gets_its_template(hub, read):
    hub.publish("owner/model", tiny_model("llama"), **{"chat_template.jinja": b"published"})
    snapshot_download("owner/model", allow_patterns=["*.json", "*.safetensors"])
    assert read("owner/model").chat_template == "published"


def test_cache_known_to_lack_a_file_is_refused_offline(hub):
    cache_all_but(hub, "chat_template.jinja", listed=True)
    hub.stop()
    with pytest.raises(LoadError, match=r"chat_template\.jinja is missing: the hub cannot be"):
        open_checkpoint("owner/model")


def test_cache_without_a_list_of_files_opens_offline_and_says_so(hub, caplog):
    cache_all_but(hub, None, listed=False)
    hub.stop()
    assert open_checkpoint("owner/model").vocabulary().stop_tokens == {0, 7}
    assert "used as they are" in caplog.text


def test_files_of_other_folders_are_not_waited_for(hub):
    hub.publish("owner/model", tiny_model("llama"), **{"onnx/preprocessor_config.json": b"{}"})
    snapshot_download("owner/model", ignore_patterns="onnx/*")
    hub.stop()
    assert open_checkpoint("owner/model").tensors


def test_single_file_is_fetched_in_place_of_a_stale_index(hub):
    index = json.dumps({"weight_map": {"a": "model-00001-of-00002.safetensors"}}).encode()
    hub.publish("owner/model", tiny_model("llama"), **{"model.safetensors.index.json": index})
    assert "model.norm.weight" in open_checkpoint("owner/model").tensors


@pytest.mark.parametrize("alone", [False, True], ids=["beside the weights", "alone"])
def test_adapter_is_refused_before_any_weights_are_fetched(hub, alone):
    if alone:
        hub.repositories["owner/model"].clear()
    hub.repositories["owner/model"]["adapter_config.json"] = b'{"peft_type": "LORA"}'
    with pytest.raises(LoadError, match=r"adapter_config\.json .* merge_and_unload"):
        open_checkpoint("owner/model")
    assert "model.safetensors" not in hub.downloads


def test_cached_gguf_does_not_stand_in_for_the_one_that_is_named(hub):
    data = tiny_gguf("qwen3").read_bytes()
    hub.repositories["owner/m-GGUF"] = dict.fromkeys(["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf"], data)
    assert open_checkpoint("owner/m-GGUF:UD-Q4_K_M").path.name == "m-UD-Q4_K_M.gguf"
    assert open_checkpoint("owner/m-GGUF:Q4_K_M").path.name == "m-Q4_K_M.gguf"
