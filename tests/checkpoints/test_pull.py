"""`shunter pull` and `shunter list`, and the word before any download."""

import json
import re
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, scan_cache_dir

from shunter import LLM, cli, progress
from shunter.backends.cpu import CpuBackend, host
from shunter.checkpoints import locate, transfer
from shunter.errors import LoadError, NoRoomError
from shunter.preparation import prepare
from shunter.settings import BackendChoice, Quantization, Settings
from tests.checkpoints.gguf_files import rewrite_gguf
from tests.checkpoints.stand_in_hub import Hub
from tests.product.terminal import Terminal
from tests.support.models import tiny_gguf, tiny_model
from tests.support.server import wait_for

NAME, FILE = "owner/m", "m-Q8_0.gguf"
pytestmark = pytest.mark.usefixtures("hub")


@pytest.fixture
def shunter(monkeypatch, capsys):
    """In this process. It gives the output, or the message of a failure."""
    monkeypatch.setattr(cli, "configure_logging", lambda: None)
    monkeypatch.setattr(transfer, "_PAUSES_SECONDS", (0, 0))

    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            cli.main(list(map(str, arguments)))
        return SimpleNamespace(failure=ended.value.code, output=capsys.readouterr().out)

    return run


@pytest.fixture
def data(hub):
    hub.repositories[NAME] = {FILE: tiny_gguf("qwen3").read_bytes()}
    return hub.repositories[NAME][FILE]


def on_disk(shunter):
    lines = shunter("list", "--on-disk").output.partition("\n\n")[0].splitlines()[1:]
    return {name: rest for name, *rest in (re.split("  +", line) for line in lines)}


def kilobytes(size):
    return f"{size / 1024:.0f} KB"


def break_off_halfway(hub, shunter):
    def broken(body):
        hub.repositories[NAME] = {}  # The second try finds nothing.
        return body[: len(body) // 2]

    published, hub.tamper = hub.repositories[NAME], lambda _: broken
    assert shunter("pull", NAME).failure
    hub.repositories[NAME], hub.tamper = published, lambda _: bytes


def test_a_pulled_model_starts_without_the_hub(hub, data, shunter, caplog):
    done = shunter("pull", f"hf.co/{NAME}:q8_0")
    assert not done.failure and "passes the checks of a load. It fits in memory" in done.output
    assert f"{NAME}: {kilobytes(len(data))} to download. It fits in memory" in caplog.text
    hub.stop()
    LLM(NAME, threads=1).close()
    (repository,) = scan_cache_dir(constants.HF_HUB_CACHE).repos
    assert repository.size_on_disk == len(data) and "main" in repository.refs


def test_pull_fetches_the_draft_model_and_names_idle_flags(hub, data, shunter, caplog):
    hub.repositories["owner/draft"] = {"draft.gguf": data}
    assert not shunter("pull", NAME, "--draft-model", "owner/draft", "--threads", 1).failure
    assert hub.downloads == {FILE, "draft.gguf"}
    assert caplog.text.count("has no effect") == caplog.text.count("--threads has no effect") == 1


@pytest.mark.parametrize(
    ("model", "quantization"),
    [
        ("llama", "int4"),
        ("qwen3.5", "int8"),
        ("qwen4", "none"),
        ("gpt-oss", "none"),
        ("llama-llama3.gguf", "none"),
        ("gemma4-moe.gguf", "none"),
    ],
)
def test_the_sizes_before_a_download_are_those_of_the_load(hub, monkeypatch, model, quantization):
    if model.endswith(".gguf"):
        hub.repositories[NAME] = {FILE: tiny_gguf(model.removesuffix(".gguf")).read_bytes()}
    else:
        hub.publish(NAME, tiny_model(model))
    sizes, budget = [], CpuBackend.budget

    def watched(*arguments):
        needs, _ = result = budget(*arguments)
        sizes.append((needs.dense, needs.experts, needs.working, needs.kv.nbytes(64)))
        return result

    monkeypatch.setattr(CpuBackend, "budget", watched)
    prepare(
        Settings(NAME, quantization=Quantization(quantization), backend=BackendChoice.CPU)
    ).forecast()
    before, after = sizes
    assert before == after


def test_a_model_that_will_stream_says_so(hub, shunter, caplog):
    hub.repositories[NAME] = {FILE: tiny_gguf("mixtral").read_bytes()}
    assert "It will stream its" in shunter("pull", NAME, "--moe-stream").output
    assert "to download. It will stream its" in caplog.text


def test_a_model_that_fits_only_with_a_shorter_window_says_so(data, shunter, caplog):
    assert "window" not in shunter("pull", NAME).output
    with LLM(NAME, max_kv_blocks=3, threads=1):
        assert "limits the context to 48 tokens" in caplog.text
    assert "The window is cut to 48 of its " in shunter("pull", NAME, "--max-kv-blocks", 3).output


def test_a_model_that_will_not_fit_is_fetched_only_knowingly(hub, data, shunter, monkeypatch):
    monkeypatch.setattr(host, "free_memory", lambda: 50 << 20)
    with pytest.raises(NoRoomError, match="--ignore-memory") as early:
        LLM(NAME, backend="cpu")
    assert "more memory than is free" in shunter("pull", NAME, "--backend", "cpu").failure
    assert not hub.downloads
    done = shunter("pull", NAME, "--backend", "cpu", "--ignore-memory")
    assert not done.failure and "It will be refused here" in done.output and hub.downloads == {FILE}
    with pytest.raises(NoRoomError) as late:
        LLM(NAME, backend="cpu")
    assert str(early.value).startswith(str(late.value))
    assert str(late.value) in shunter("pull", NAME, "--backend", "cpu").failure


def test_a_model_that_the_disk_cannot_hold_is_not_begun(hub, data, shunter, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2048))
    failure = shunter("pull", NAME).failure
    assert f"needs {kilobytes(len(data))} of disk" in failure and "has 2 KB free" in failure
    assert not hub.downloads


def test_pull_fails_for_a_fault_that_would_stop_a_start(hub, shunter, tmp_path):
    path = rewrite_gguf(tiny_gguf("qwen3"), tmp_path / FILE, {"tokenizer.chat_template": "{% if"})
    assert "The chat template is invalid" in shunter("pull", path).failure


@pytest.mark.parametrize("ranges", [True, False])
def test_a_broken_download_is_listed_and_resumed(hub, data, shunter, ranges):
    break_off_halfway(hub, shunter)
    half, whole = kilobytes(len(data) // 2), kilobytes(len(data))
    assert on_disk(shunter) == {f"{NAME}:Q8_0": [half, f"partial, of {whole}"]}
    hub.ranged.clear()
    hub.honours_ranges = ranges
    assert locate(NAME).read_bytes() == data
    assert hub.ranged[FILE] == (len(data) - len(data) // 2 if ranges else 0)
    assert on_disk(shunter) == {f"{NAME}:Q8_0": [whole]}
    assert not scan_cache_dir(constants.HF_HUB_CACHE).incomplete_files


def test_a_connection_that_drops_is_resumed_at_once(hub, data, monkeypatch, caplog):
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    hub.tamper = lambda _: lambda body: body[:5000]
    assert locate(NAME).read_bytes() == data
    assert hub.ranged[FILE] == len(data) - 5000
    assert f"Downloading: 5 KB of {kilobytes(len(data))}" in caplog.text


def test_damaged_bytes_are_discarded(hub, data, shunter):
    hub.tamper = lambda _: lambda body: body[:-1] + bytes([body[-1] ^ 1])
    assert "lacked the hub's SHA-256" in shunter("pull", NAME).failure
    hub.tamper = lambda _: bytes
    assert locate(NAME).read_bytes() == data


def test_downloads_of_one_file_at_once_all_succeed(hub, data):
    results = []
    threads = [threading.Thread(target=lambda: results.append(locate(NAME))) for _ in range(3)]
    for step in threading.Thread.start, threading.Thread.join:
        for thread in threads:
            step(thread)
    assert [path.read_bytes() for path in results] == [data] * 3


def test_a_partial_file_that_was_replaced_meanwhile_never_becomes_the_blob(hub, data, monkeypatch):
    """As when `hf cache prune` removes it, and a second download begins another."""
    append, replaced = transfer._append, []

    def replacing(blob, *others):
        append(blob, *others)
        if not replaced:
            blob.partial.unlink()
            replaced.append(blob.partial.write_bytes(data[:100]))

    monkeypatch.setattr(transfer, "_append", replacing)
    assert locate(NAME).read_bytes() == data


def test_a_cache_without_symlinks_holds_a_file_once(data, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS", True)
    path = locate(NAME)
    files = (each for each in Path(constants.HF_HUB_CACHE).rglob("*") if each.is_file())
    assert [each for each in files if each.read_bytes() == data] == [path]


def test_the_token_goes_to_the_hub_and_not_where_it_redirects(hub, data, shunter, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    hub.cdn, hub.tamper = Hub(), lambda _: lambda body: body[:5000]
    hub.cdn.repositories = hub.repositories
    threading.Thread(target=hub.cdn.serve_forever, args=[0.01], daemon=True).start()
    failure = shunter("pull", NAME).failure
    hub.cdn.stop()
    assert not failure and hub.cdn.ranged[FILE] >= len(data) - 5000
    assert (hub.tokens, hub.cdn.tokens) == ({"Bearer hf_secret"}, {None})


def test_ctrl_c_does_not_wait_for_a_stalled_connection(hub, data, monkeypatch):
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "600")
    stalled, ended = threading.Event(), threading.Event()
    hub.tamper = lambda _: lambda body: stalled.set() or (ended.wait(600) and body)
    with Terminal("pull", NAME, prompts=False) as terminal:
        wait_for(lambda: terminal.text and stalled.is_set())
        terminal.type("\x03")
        assert terminal.wait() == 130 and "The same command carries on" in terminal.text
    ended.set()


def test_a_terminal_gets_a_bar(data):
    with Terminal("pull", NAME, prompts=False) as terminal:
        assert terminal.wait() == 0
        assert "━" in terminal.received.decode() and "━" not in terminal.text


def test_list_names_lead_to_what_is_on_disk_without_the_hub(hub, data, shunter):
    assert "No model is on disk" in shunter("list").output
    files = [FILE, "m-UD-Q4_K_XL.gguf", "m-MTP-Q8_0.gguf", "plain.gguf"]
    hub.repositories[NAME] = {name: data + bytes(2048 * at) for at, name in enumerate(files)}
    hub.repositories[NAME]["m-F16.gguf"] = b"never fetched"
    hub.publish("openai-community/gpt2", tiny_model("llama"))
    hub.publish("owner/bloom", tiny_model("llama"))
    hub.repositories["owner/bloom"]["config.json"] = json.dumps({"model_type": "bloom"}).encode()
    paths = [locate(f"{NAME}/{name}") for name in files] + [locate("gpt2")]
    locate("owner/bloom")
    hub.branches["v2"] = hub.commit()
    hub.repositories[NAME][FILE] += bytes(1 << 14)
    paths.append(locate(f"{NAME}@v2:Q8_0"))
    hub.stop()

    listed = on_disk(shunter)
    names = ":Q8_0", ":UD-Q4_K_XL", "/m-MTP-Q8_0.gguf", "/plain.gguf", "@v2:Q8_0"
    assert listed.keys() == {*(NAME + name for name in names), "openai-community/gpt2"}
    assert sorted(map(locate, listed)) == sorted(paths)
    for name in (NAME + name for name in names):
        assert listed[name] == [kilobytes(locate(name).stat().st_size)]
    assert listed["openai-community/gpt2"][1] == "also gpt2"
    assert "no weights that Shunter runs: owner/bloom." in shunter("list").output


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("llama3.2", "try bartowski/Llama-3.2-3B-Instruct-GGUF"),
        ("llama3.2:1b-instruct-q8_0", "try bartowski/Llama-3.2-1B-Instruct-GGUF:Q8_0"),
        ("qwen3:4b", "try unsloth/Qwen3-4B-GGUF"),
        ("gemma3:latest", "try unsloth/gemma-3-4b-it-GGUF"),
        ("phi4-mini:3.8b", "try phi-4-mini"),
        ("unheard-of:7b", "as in OWNER/MODEL-GGUF:Q4_K_M"),
    ],
)
def test_a_name_of_ollamas_gets_advice_and_asks_nobody(hub, name, advice):
    with pytest.raises(LoadError, match=f"{re.escape(advice)}$"):
        locate(name)
    assert hub.requests == 0


@pytest.mark.parametrize(("command", "advice"), [("rm", "hf cache rm"), ("ps", "/v1/models")])
def test_a_command_of_ollamas_gets_advice(shunter, command, advice):
    assert advice in shunter(command, NAME).failure
