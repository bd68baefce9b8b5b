"""GGUF repositories, with the real client against the stand-in for the hub."""

import shutil

import pytest
from huggingface_hub import hf_hub_download

from shunter import LLM, SamplingParams
from shunter.checkpoints import open_checkpoint, open_vocabulary
from shunter.client import Client
from shunter.errors import LoadError
from tests.checkpoints.gguf_files import rewrite_gguf
from tests.checkpoints.stand_in_hub import COMMIT, interrupt
from tests.cli.support import shunter
from tests.support.models import tiny_gguf
from tests.support.server import serve

NAME = "owner/m-GGUF"
PAGE = f"https://huggingface.co/{NAME}"
MODEL, OTHER = (tiny_gguf(file).read_bytes() for file in ("qwen3", "qwen2"))


@pytest.fixture(autouse=True)
def files(hub):
    labels = ("Q8_0", "UD-Q4_K_M", "Q4_K_M", "Q2_K")
    published = {f"m-{label}.gguf": MODEL for label in labels}
    hub.repositories[NAME] = published | {"old ones/m+-Q6_K.gguf": MODEL, "README.md": b""}
    return hub.repositories[NAME]


def test_no_label_takes_four_bits_and_says_so(hub, caplog):
    path = open_checkpoint(NAME).path
    assert hub.downloads == {path.name} == {"m-Q4_K_M.gguf"}
    assert f"{NAME} is taken to mean m-Q4_K_M.gguf" in caplog.text
    hub.requests = 0
    assert open_checkpoint(NAME).path == path and hub.requests == 0


def test_no_label_keeps_its_file_when_a_better_default_is_downloaded(hub, files):
    del files["m-Q4_K_M.gguf"], files["m-UD-Q4_K_M.gguf"]
    path = open_checkpoint(NAME).path
    hub.commit()
    files["m-Q4_K_M.gguf"] = OTHER
    open_checkpoint(f"{NAME}:Q4_K_M")
    assert open_checkpoint(NAME).path == path
    hub.stop()
    assert open_checkpoint(NAME).path == path


def test_no_label_is_not_drawn_to_an_older_file_that_another_program_fetched(hub):
    hf_hub_download(NAME, "m-Q8_0.gguf")
    hub.commit()
    path = open_checkpoint(f"{NAME}:Q4_K_M").path
    hub.requests = 0
    assert open_checkpoint(NAME).path == path and hub.requests == 0


@pytest.mark.parametrize(
    ("name", "file"),
    [
        (f"{NAME}:q8_0", "m-Q8_0.gguf"),
        (f"hf.co/{NAME}:Q8_0", "m-Q8_0.gguf"),
        (f"hf.co/{NAME}:latest", "m-Q4_K_M.gguf"),
        (f"huggingface.co/{NAME}:m-Q2_K.gguf", "m-Q2_K.gguf"),
        (f"{NAME}/m-Q2_K.gguf", "m-Q2_K.gguf"),
        (f"hf://{NAME}/m-Q2_K.gguf", "m-Q2_K.gguf"),
        (f"{NAME}/old ones", "old ones/m+-Q6_K.gguf"),
        (f"{PAGE}/", "m-Q4_K_M.gguf"),
        (f"{PAGE}?local-app=llama.cpp#how-to-run", "m-Q4_K_M.gguf"),
        (f"{PAGE}/blob/main/README.md", "m-Q4_K_M.gguf"),
        (f"{PAGE}/tree/main/old%20ones", "old ones/m+-Q6_K.gguf"),
        (f"{PAGE}/blob/main/m-Q8_0.gguf", "m-Q8_0.gguf"),
        (f"{PAGE}/resolve/main/old%20ones/m%2B-Q6_K.gguf?download=true", "old ones/m+-Q6_K.gguf"),
        (f"{PAGE}?show_file_info=m-Q8_0.gguf", "m-Q8_0.gguf"),
        (f"{PAGE}/tree/main?show_file_info=old+ones%2Fm%2B-Q6_K.gguf", "old ones/m+-Q6_K.gguf"),
    ],
)
def test_name_as_people_write_it_fetches_one_file_and_then_opens_offline(hub, name, file):
    path = open_checkpoint(name).path
    assert hub.downloads == {file} and path.match(file)
    hub.stop()
    assert open_checkpoint(name).path == path


@pytest.mark.parametrize("revision", [COMMIT, "v1", "refs%2Fpr%2F3", "refs/pr/3"])
def test_revision_in_a_url_is_fetched_and_does_not_stand_in_for_main(hub, files, revision):
    hub.commit()
    hub.branches = {"v1": COMMIT, "refs/pr/3": COMMIT}
    files["m-Q8_0.gguf"] = OTHER
    url = f"{PAGE}/blob/{revision}/m-Q8_0.gguf"
    assert open_checkpoint(url).path.read_bytes() == MODEL
    assert open_checkpoint(f"{NAME}:Q8_0").path.read_bytes() == OTHER
    hub.stop()
    assert open_checkpoint(url).path.read_bytes() == MODEL


@pytest.mark.parametrize(("first", "second"), [("", "@v1"), ("@v1", ""), (f"@{COMMIT}", "")])
def test_another_name_for_a_cached_commit_opens_offline(hub, first, second):
    hub.branches = {"v1": COMMIT}
    path = open_checkpoint(NAME + first).path
    assert open_checkpoint(NAME + second).path == path
    hub.stop()
    assert open_checkpoint(NAME + second).path == path


def test_interrupted_shards_are_not_offered_as_a_cached_model(hub, files, tmp_path):
    rewrite_gguf(tiny_gguf("qwen3"), tmp_path / "m-Q5_K_M.gguf", split_max_tensors=20)
    files |= {path.name: path.read_bytes() for path in tmp_path.glob("*.gguf")}
    open_checkpoint(f"{NAME}:Q8_0")
    interrupt(open_checkpoint(f"{NAME}:Q5_K_M").files[1])
    hub.stop()
    with pytest.raises(LoadError, match=r"reached.*cache has only m-Q8_0\.gguf$"):
        open_checkpoint(f"{NAME}:Q5_K_M")


def test_names_of_files_stay_text_in_the_log_and_in_errors(tmp_path):
    (tmp_path / "m\n12:00:00 ERROR \x1b[2J.gguf").write_bytes(b"")
    lines = shunter("verify", tmp_path).stderr.splitlines()
    assert len(lines) == 2 and all(r"m\n12:00:00 ERROR \x1b[2J.gguf" in line for line in lines)


@pytest.mark.parametrize("ending", [":Q5_K_M", "/Q5_K_M", "/Q5_K_M/m-Q5_K_M-00002-of-00002.gguf"])
def test_shards_in_a_subfolder_are_all_fetched(hub, files, tmp_path, ending):
    (folder := tmp_path / "shards").mkdir()
    rewrite_gguf(tiny_gguf("qwen3"), folder / "m-Q5_K_M.gguf", split_max_tensors=20)
    shards = {f"Q5_K_M/{path.name}": path.read_bytes() for path in folder.iterdir()}
    files |= shards
    with LLM(NAME + ending, threads=1):
        assert hub.downloads == shards.keys() and len(shards) == 2
    hub.stop()
    assert len(open_checkpoint(NAME + ending).files) == 2


def test_sidecar_is_not_taken_for_the_model(hub, files):
    files["mtp-m-Q4_0.gguf"] = OTHER
    with pytest.raises(LoadError, match=r"no GGUF file labelled Q4_0; it has m-Q2_K\.gguf, m-Q4"):
        open_checkpoint(f"{NAME}:Q4_0")
    files["m-with-a-long-name-MTP-Q4_0.gguf"] = MODEL
    assert open_checkpoint(f"{NAME}:Q4_0").path.read_bytes() == MODEL


def test_repository_with_a_config_loads_its_gguf(hub, files):
    files["config.json"] = b'{"model_type": "qwen3"}'
    hf_hub_download(NAME, "config.json")
    assert open_checkpoint(NAME).path.name == "m-Q4_K_M.gguf"


@pytest.mark.parametrize("file", ["m.gguf", "Q8_0/m.gguf"])
def test_folder_with_a_config_loads_its_gguf(tmp_path, file):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    shutil.copy(tiny_gguf("qwen3"), tmp_path / file)
    (tmp_path / "config.json").write_text('{"model_type": "qwen3"}')
    (tmp_path / file).with_name("mtp-m.gguf").write_bytes(OTHER)
    assert open_checkpoint(tmp_path).path == tmp_path / file


def test_label_stays_usable_offline_after_another_is_fetched_at_a_newer_commit(hub, files):
    first = open_checkpoint(f"{NAME}:Q8_0").path
    newer = hub.commit()
    files["m-Q8_0.gguf"] = OTHER
    second = open_checkpoint(f"{NAME}:Q2_K").path
    assert (first.parent.name, second.parent.name) == (COMMIT, newer)
    hub.stop()
    assert [open_checkpoint(f"{NAME}:{label}").path for label in ("Q8_0", "Q2_K")] == [
        first,
        second,
    ]
    with pytest.raises(LoadError, match=r"reached.*cache has only m-Q2_K\.gguf, m-Q8_0\.gguf$"):
        open_checkpoint(NAME)


def test_update_by_the_hubs_own_client_is_taken(hub, files):
    open_checkpoint(NAME)
    hub.commit()
    files["m-Q4_K_M.gguf"] = OTHER
    hf_hub_download(NAME, "m-Q4_K_M.gguf")
    assert open_checkpoint(NAME).path.read_bytes() == OTHER


@pytest.mark.parametrize("listed", [True, False], ids=["by Shunter", "file by file"])
def test_cached_gguf_does_not_stand_in_for_the_one_that_is_named(listed):
    if listed:
        open_checkpoint(f"{NAME}:UD-Q4_K_M")
    else:
        hf_hub_download(NAME, "m-UD-Q4_K_M.gguf")
    assert open_checkpoint(f"{NAME}:Q4_K_M").path.name == "m-Q4_K_M.gguf"


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("/m-Q3_K.gguf", r"has no m-Q3_K\.gguf; it has m-Q2_K\.gguf"),
        ("/m-Q2_K.gguf:Q8_0", "no GGUF file labelled Q8_0"),
        (":Q5_0", r"raw pieces, such as m\.Q5_0\.gguf\.part1of2"),
        (":Q5_1", r"has no m-Q5_1-00002-of-00002\.gguf"),
    ],
)
def test_file_that_is_not_there_is_explained_and_nothing_is_fetched(hub, files, ending, message):
    files |= dict.fromkeys(["m.Q5_0.gguf.part1of2", "m-Q5_1-00001-of-00002.gguf"], MODEL)
    with pytest.raises(LoadError, match=message):
        open_checkpoint(NAME + ending)
    assert not hub.downloads


def test_routers_tokenizer_comes_from_the_header(hub):
    wanted = open_vocabulary(tiny_gguf("qwen3")).tokenizer.get_vocab()
    assert open_vocabulary(f"hf.co/{NAME}:Q8_0").tokenizer.get_vocab() == wanted
    assert not hub.downloads


def test_url_gives_the_same_text_as_the_file():
    def complete(name):
        with LLM(name, threads=1) as llm:
            return llm.generate("the", SamplingParams(temperature=0, max_tokens=4))[0].text

    assert complete(f"{PAGE}/blob/main/m-Q8_0.gguf") == complete(tiny_gguf("qwen3"))


@pytest.mark.parametrize("command", [["chat"], ["bench", "--only", "decode", "--rounds", "1"]])
def test_command_does_not_take_a_page_for_a_server(command):
    result = shunter(*command, f"{PAGE}:Q9")
    assert f"{NAME} has no GGUF file labelled Q9" in result.stderr


def test_served_name_is_the_url_and_gives_a_router_the_tokenizer():
    url = f"{PAGE}/resolve/main/m-Q8_0.gguf?download=true"
    with serve(url, "--threads", 1) as server:
        name = Client(server.url).model
    assert name == url and open_vocabulary(name).stop_tokens
