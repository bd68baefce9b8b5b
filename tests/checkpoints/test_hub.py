"""Names and downloads, with the real client against a stand-in for the hub on loopback."""

import json

import pytest
from huggingface_hub import hf_hub_download, snapshot_download

from shunter.checkpoints import open_checkpoint, open_vocabulary
from shunter.checkpoints.pins import open_pinned
from shunter.errors import LoadError
from tests.checkpoints.stand_in_hub import COMMIT
from tests.support.models import tiny_model


@pytest.fixture(autouse=True)
def published(hub):
    unwanted = dict.fromkeys(["modeling.py", "model.bin", "consolidated.safetensors"], b"x")
    hub.publish("owner/model", tiny_model("llama"), **unwanted)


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


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("tr-moe-360", r"did you mean tr-moe-306\?"),
        ("", "see `shunter list`"),
        ("models/absent.gguf", "does not exist"),
        ("./absent/folder", "does not exist"),
        ("x" * 5000, "see `shunter list`"),
        ("hf.co/Pacific-i64/Dense-306?" + "x" * 300, "neither a path nor a model on the hub"),
        ("owner/absent", "neither a path nor a model on the hub"),
        ("owner/model/consolidated.safetensors", "is not a GGUF model or a folder"),
        ("owner/model/absent", "is not a GGUF model or a folder .*; found config.json"),
        ("owner/model:Q8_0", "is not a GGUF model; found config.json"),
        ("https://example.com/owner/model", "not the address of a model on the"),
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
    hub.commit()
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
    with pytest.raises(LoadError, match=r"adapter_config\.json .* --lora-modules"):
        open_checkpoint("owner/model")
    assert "model.safetensors" not in hub.downloads


@pytest.mark.parametrize(
    "name",
    [
        "https://huggingface.co/owner/model",
        "https://huggingface.co/owner/model/tree/main",
        "https://huggingface.co/owner/model/blob/main/config.json",
        "https://huggingface.co/owner/model?show_file_info=model.safetensors",
        "hf.co/owner/model:latest",
    ],
)
def test_page_of_a_folder_means_that_folder(name):
    assert open_checkpoint(name).path == open_checkpoint("owner/model").path


def test_folder_can_be_a_subfolder(hub):
    files = hub.repositories["owner/model"]
    hub.repositories["owner/nested"] = {f"final/{name}": data for name, data in files.items()}
    with pytest.raises(LoadError, match=r"found final/config\.json"):
        open_checkpoint("owner/nested")
    digest = open_checkpoint("owner/nested/final").digest()
    hub.stop()
    assert open_checkpoint("hf.co/owner/nested/tree/main/final").digest() == digest
    assert digest == open_checkpoint(tiny_model("llama")).digest()


def test_url_of_a_catalogue_model_keeps_its_pins(hub):
    hub.publish("vllm-sr/Vela-2.0-0.3B", tiny_model("llama"))
    with pytest.raises(LoadError, match=r"snapshots/d6f03aa9.* \(pinned by Vela-2\.0-0\.3B\.json"):
        open_pinned("https://huggingface.co/vllm-sr/Vela-2.0-0.3B")


def test_folder_stays_usable_offline_after_another_program_moves_the_branch(hub):
    path = open_checkpoint("owner/model").path
    hub.commit()
    hf_hub_download("owner/model", "config.json")
    hub.stop()
    assert open_checkpoint("owner/model").path == path


def test_update_by_the_hubs_own_client_is_taken(hub):
    open_checkpoint("owner/model")
    newer = hub.commit()
    snapshot_download("owner/model")
    assert open_checkpoint("owner/model").path.name == newer
