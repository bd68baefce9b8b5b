"""The flags of `shunter serve`, and of the servers that it replaces."""

import socket
import subprocess
import sys
from dataclasses import replace

import pytest

from shunter.errors import ShunterError
from shunter.settings import KvPrecision, Settings, Speculation, Streaming
from tests.cli.support import idle_flags, parse, shunter
from tests.monarch.checkpoints import FOLDER
from tests.support.server import TINY, serve


def test_no_flags_give_the_default_settings():
    assert parse("m") == parse("-m m") == parse("m --max-kv-blocks 0") == Settings("m")


def test_vllm_i64s_flags():
    line = "m --checkpoint c --quantization int8 --dtype float16 --max-batch-size 4"
    line += " --max-kv-blocks 128 --chunk-size 64 --no-prefix-caching"
    wanted = Settings("m", "c", quantization="int8", dtype="float16", prefix_caching=False)
    assert parse(line) == replace(wanted, max_batch_size=4, max_kv_blocks=128, chunk_size=64)


def test_the_kv_cache_can_be_int8():
    assert parse("m --kv-cache-dtype int8").kv_cache_dtype is KvPrecision.INT8


def test_bmoe_servers_flags():
    line = "-m m.gguf --moe-stream --cache-mb 900 --io-threads 2 --no-odirect"
    line += " -c 512 -t 3 --batch-size 64 --ngram --draft 3"
    streaming = Streaming(forced=True, cache_mb=900, io_threads=2, direct=False)
    wanted = Settings("m.gguf", threads=3, max_model_len=512, chunk_size=64, draft=3)
    assert parse(line) == replace(wanted, speculative=Speculation.NGRAM, streaming=streaming)


def test_variables_set_what_flags_do_not():
    env = {"SHUNTER_MODEL": "m", "SHUNTER_THREADS": "3", "SHUNTER_MAX_MODEL_LEN": "64"}
    assert parse("-t 1", **env) == Settings("m", threads=1, max_model_len=64)


@pytest.mark.parametrize(
    "flag", ["--compile", "--overlap", "--prefetch 2", "--tp 1", "--kv-cache-dtype fp8_e4m3"]
)
def test_a_flag_without_effect_says_so(flag, caplog):
    assert parse(f"m {flag}") == Settings("m")
    assert f"{flag.split()[0]} has no effect" in caplog.text


def test_a_flag_that_another_overrules_says_so(caplog):
    parse("m --model other")
    assert "--model has no effect" in caplog.text


@pytest.mark.parametrize("flag", ["--n-expert-used 2", "--drop-cold-experts 0.5", "--tp 2"])
def test_a_flag_that_cannot_be_honoured_is_refused_by_name(flag):
    with pytest.raises(ShunterError, match=f"{flag.split()[0]} is not supported"):
        parse(f"m {flag}")


def test_flags_that_mean_nothing_to_the_model_say_so(tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{{ enable_thinking }}")
    flags = ["--chat-template", template, "--no-think", "--no-context-management", "--temp", "0"]
    with serve(FOLDER / "tiny-monarch", *flags, "--kv-events-config", "{}") as server:
        idle = "--chat-template --no-think --no-context-management --kv-events-config"
        assert idle_flags(server.log) == set(idle.split())


def test_no_think_counts_as_working_where_the_prompt_can_close_the_thought(tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{{ messages[-1].content.split('</think>')[-1] }}<think>")
    with serve(TINY, "--chat-template", template, "--no-think") as server:
        tokens = server.post("/tokenize", {"messages": [{"content": "d"}]}).json["tokens"]
        assert "</think>" in server.post("/detokenize", {"tokens": tokens}).json["prompt"]
        assert "has no effect" not in server.log


def test_a_busy_port_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        run = shunter("serve", TINY, "--port", taken.getsockname()[1])
    assert run.returncode == 1
    (line,) = run.stderr.splitlines()
    assert "Address already in use" in line


def test_serving_imports_nothing_heavy():
    code = "import sys, shunter.cli.commands.serve; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "transformers", "h5py", "aiohttp", "zmq", "PIL"} & set(modules)


def test_flags_that_shape_answers_work_and_change_the_fingerprint(tmp_path):
    template = tmp_path / "template.jinja"
    switch = b"{% if enable_thinking is not false %}sea{% endif %}"
    template.write_bytes(b"\xef\xbb\xbf%b\r\n{{ messages[-1].content }}" % switch)
    body = {"messages": [{"content": "d"}], "repetition_penalty": 1}
    with serve(TINY, "--dtype", "float32") as server:
        usual = server.post("/v1/chat/completions", body).json["system_fingerprint"]
    flags = ["--chat-template", template, "--no-think", "--temp", "0", "-n", "1"]
    with serve(TINY, "--dtype", "float32", "--no-context-management", *flags) as server:
        reply = server.post("/v1/chat/completions", body).json
    assert reply["choices"][0]["message"]["content"] == "erry"
    assert reply["context_metrics"]["policy"] == "disabled"
    assert reply["system_fingerprint"] != usual

    flags = ["-t", "1", "--chunk-size", "7", "--no-prefix-caching", "--speculative", "off"]
    with serve(TINY, "--dtype", "float32", *flags) as server:
        assert server.post("/v1/chat/completions", body).json["system_fingerprint"] == usual
