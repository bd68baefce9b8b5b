"""Command lines that were written for llama-server and vLLM."""

import json
import logging
import re
from dataclasses import replace
from pathlib import Path

import pytest
import typer

from shunter.cli import foreign, main
from shunter.cli.command import Command
from shunter.cli.commands import serve
from shunter.errors import ShunterError
from shunter.settings import Settings
from tests.cli.support import idle_flags, parse, read, shunter

LISTED = Path(__file__).parents[1] / "data/llama-server-flags.txt"


@pytest.fixture(scope="module")
def serves():
    app = typer.Typer(add_completion=False)
    app.command("serve", cls=Command)(serve.command)
    return typer.main.get_command(app)


@pytest.fixture
def run(capsys):
    """The command in this process, for lines that end before a model is looked for."""
    root = logging.getLogger()
    handlers = root.handlers[:]

    def run(line):
        with pytest.raises(SystemExit) as stopped:
            main(line.split())
        return stopped.value.code, "".join(capsys.readouterr())

    yield run
    root.handlers[:] = handlers


def test_every_flag_of_llama_server_is_known_and_takes_its_own_value(serves):
    listed = re.sub("#.*", "", LISTED.read_text()).split()
    assert len(listed) > 400
    for marked in listed:
        name = marked.rstrip("=?")
        words = [name, *{"=": ["1"], "?": ["on"], "": []}[marked.removeprefix(name)]]
        try:
            restated = serves.command_line().restate([*words, "m"])
        except ShunterError as error:
            restated = str(error)
            assert restated.startswith((f"{name} is not supported: ", "--sleep-idle"))
        else:
            assert restated[restated.index("--") :] == ["--", "m"], name


def test_every_flag_that_a_rule_names_as_ours_is_one(serves):
    known = {name for each in serves.params for name in (*each.opts, *each.secondary_opts)}
    for _, rule in foreign.FLAGS.values():
        named = re.findall(r"--[a-z-]+", repr((rule.verdict, rule.unless)))
        assert set(named) <= known | {"--help", "--version", "--random"}, rule.names


def test_an_editors_line(caplog):
    got = read(
        "-hf ggml-org/Qwen2.5-Coder-3B-Q8_0-GGUF --port 8012 -ngl 99 -fa -ub 1024 -b 1024 -dt 0.1"
        " --ctx-size 0 --cache-reuse 256"
    )
    assert got.settings == Settings("ggml-org/Qwen2.5-Coder-3B-Q8_0-GGUF", chunk_size=1024)
    assert got.server.port == 8012
    assert idle_flags(caplog.text) == {"-ngl", "-fa", "-b", "-dt", "--cache-reuse"}


def test_a_model_cards_line(caplog):
    got = read(
        "-hf unsloth/Qwen3-4B-GGUF:Q4_K_M --alias qwen --jinja -t -1 -c 16384 -np 4 -n -1 --seed -1"
        " --temp 0.6 --top-k 0 --top-p 0.95 --min-p 0.00 --presence_penalty 1.5 --flash-attn on"
        " -ctk q8_0 -ctv q8_0 -ot '.ffn_.*_exps.=CPU' --dry-multiplier 0.0 -rea off"
        """ --chat-template-kwargs '{"tone": "dry"}'"""
    )
    wanted = Settings("unsloth/Qwen3-4B-GGUF:Q4_K_M", max_model_len=16384, max_batch_size=4)
    assert (got.settings, got.name) == (replace(wanted, kv_cache_dtype="int8"), "qwen")
    sampling = {"temperature": 0.6, "top_k": 0, "top_p": 0.95, "min_p": 0, "presence_penalty": 1.5}
    assert got.fields == sampling | {"max_tokens": -1}
    assert got.chat.variables == {"tone": "dry", "enable_thinking": False}
    assert idle_flags(caplog.text) == {"--jinja", "--flash-attn", "-ot", "--dry-multiplier"}


def test_a_line_for_vllm(caplog):
    got = read(
        "Qwen/Qwen3-0.6B --served-model-name a b --max_model_len 32k --dtype half -tp 1"
        " --enable-auto-tool-choice --tool-call-parser hermes --max-num-seqs 8"
        " --limit-mm-per-prompt.image 2 --no-enable-prefix-caching"
    )
    wanted = Settings("Qwen/Qwen3-0.6B", dtype="float16", max_model_len=32_000, max_batch_size=8)
    assert (got.settings, got.name) == (replace(wanted, prefix_caching=False), "a,b")
    idle = "-tp --enable-auto-tool-choice --tool-call-parser --limit-mm-per-prompt"
    assert idle_flags(caplog.text) == set(idle.split())


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        ("m -ngl 0", {"backend": "cpu"}),
        ("-fa m", {}),
        ("-fa on m", {}),
        ("m -t4 -c=32K", {"threads": 4, "max_model_len": 32768}),
        ("m -np -1 --max-model-len auto", {}),
        ("m --embedding --pooling rank", {"task": "rerank"}),
        ("m -md small.gguf --draft-max 16", {"draft_model": "small.gguf", "draft": 16}),
        ("m -md 'a b=c.gguf'", {"draft_model": "a b=c.gguf"}),
        ("-hf a/b:Q8_0 -hff q4/c.gguf", {"model": "a/b/q4/c.gguf"}),
        ("-- -ngl", {"model": "-ngl"}),
        ("-m -fa", {"model": "-fa"}),
    ],
)
def test_a_flag_is_read_as_it_was_meant(line, settings):
    assert parse(line) == replace(Settings("m"), **settings)


@pytest.mark.parametrize(
    ("line", "restated"),
    [
        ("m --allowed-media-domains a.test b.test", "--allowed-media-domains=a.test,b.test -- m"),
        ("--served-model-name a b --model m", "--served-model-name=a,b --model=m --"),
        ("--served-model-name a m", "--served-model-name=a -- m"),
        ("m --cuda-graph-sizes 1 2 4 -t 1", "--threads=1 -- m"),
        ("--api-key k m other", "--api-key=k -- m other"),
        ("--lora_modules a=x b=y m", "--lora-modules=a=x --lora-modules=b=y -- m"),
    ],
)
def test_the_rest_of_a_list_of_vllms_is_not_more_models(serves, line, restated):
    assert serves.command_line().restate(line.split()) == restated.split()


def test_a_second_key_is_neither_a_model_nor_shown(run):
    status, output = run("serve m --api-key first second --port 0")
    assert status == 2 and "--api-key takes one key" in output and "second" not in output


def test_a_text_that_begins_with_a_dash_is_no_flag(serves):
    texts = ["- an item", "-1 + 2 = ?", "--- a/file\n+++ b/file"]
    assert serves.command_line().restate([*texts, "--alias=a b"])[2:] == texts


def test_flags_give_the_template_its_variables():
    got = read("m --reasoning-effort high --chat-template '{{ messages }}'")
    assert got.chat.variables == {"enable_thinking": True, "reasoning_effort": "high"}
    assert got.chat.template == "{{ messages }}"


def test_a_preset_gives_way_to_any_flag():
    assert read("--fim-qwen-3b-default").server.port == 8012
    got = read("--port 9 --fim-qwen-3b-default")
    assert (got.settings.model, got.server.port) == ("ggml-org/Qwen2.5-Coder-3B-Q8_0-GGUF", 9)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("-ctk q4_0", "-ctk is not supported: .* --kv-cache-dtype int8"),
        ("-ctk q8_0 -ctv f16", "-ctk q8_0 and -ctv f16 disagree"),
        ("--rope-scaling yarn", "--rope-scaling is not supported"),
        ("--dry-multiplier 0.8", "no such sampler"),
        ("--repeat-last-n 64", "penalties count every token"),
        ("--reasoning-format none", "reasoning_content"),
        ("--ssl-key-file k", "reverse proxy"),
        ("--pooling none", "--pooling none is not supported"),
        ("-hft hf_secret", "^(?!.*secret).*HF_TOKEN"),
        ("--chat-template chatml", "no templates by name"),
        ("--top-p 2", "--top-p: .* less than or equal to 1"),
        ("--temp nan", "--temp: .* finite"),
        ("--chat-template-kwargs []", "must be a JSON object"),
    ],
)
def test_a_flag_that_cannot_be_honoured_stops_the_start(flags, said):
    with pytest.raises(ShunterError, match=said):
        parse(f"m {flags}")


def test_the_earlier_of_two_names_for_one_setting_is_reported(caplog):
    assert parse("m --batch-size 2048 --ubatch-size 256").chunk_size == 256
    assert idle_flags(caplog.text) == {"--batch-size"}


def test_a_key_can_come_from_a_file(tmp_path):
    file = tmp_path / "keys"
    file.write_bytes(b"\xef\xbb\xbf# For the editor\r\n\r\nsecret\r\n")
    assert read(f"m --api-key-file {file}").server.api_key == "secret"
    for text in ("", "a\nb"):
        file.write_text(text)
        with pytest.raises(ShunterError, match="and a server has one"):
            read(f"m --api-key-file {file}")


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("serve m -nope 0", "`shunter serve` has no flag -nope.\n"),
        ("serve m --aliens x", "`shunter serve` has no flag --aliens.\n"),
        ("serve m --ctx-sise 5", "has no flag --ctx-sise. Did you mean --ctx-size?"),
        ("serve m -ngl", "-ngl needs a value."),
        ("serve m --jinja=1", "--jinja takes no value."),
        ("verify m -rea off", "-rea means --no-think, which `shunter verify` does not take."),
        ("route --jinja", "`shunter route` has no flag --jinja."),
    ],
)
def test_a_mistake_is_named_and_nothing_else_is_blamed(run, line, said):
    status, output = run(line)
    assert status == 2
    assert said in output


def test_flags_without_a_command_are_told_of_serve(run):
    assert "`shunter serve -m ...`" in run("-m model.gguf")[0]


@pytest.mark.parametrize("columns", [20, 80])
def test_help_shows_every_flag_whole(run, serves, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    status, text = run("serve --mirostat 2 -h")
    shown = [each for each in serves.params if not each.hidden]
    names = {name for each in shown for name in (*each.opts, *each.secondary_opts)}
    assert status == 0
    assert {name for name in names if name[0] == "-"} <= set(text.replace(",", " ").split())
    assert all(len(line) <= columns or len(line.split()) == 1 for line in text.splitlines())


def test_h_is_help_for_every_command(run):
    commands = re.findall(r"^  (\w+)$", run("-h")[1], re.MULTILINE)
    assert {"serve", "route", "list"} <= set(commands)
    for command in commands:
        status, text = run(f"{command} -h")
        assert (status, text.split()[:3]) == (0, ["Usage:", "shunter", command])


def test_every_long_spelling_has_its_variable():
    env = {"SHUNTER_HF_REPO": "a/b", "SHUNTER_CTX_SIZE": "64", "SHUNTER_PARALLEL": "2"}
    env |= {"SHUNTER_NO_PREFIX_CACHING": "1", "SHUNTER_NO_THINK": "true"}
    got = read("", **env)
    assert got.settings == Settings("a/b", max_model_len=64, max_batch_size=2, prefix_caching=False)
    assert got.chat.variables == {"enable_thinking": False}
    assert parse("--enable-prefix-caching", **env).prefix_caching


def test_variables_that_nothing_reads_are_reported_without_their_values():
    names = "SHUNTER_CTX_SISE SHUNTER_STATIC_BACKENDS LLAMA_ARG_HOST LLAMA_API_KEY"
    done = shunter("serve", "--log-json", "--jinja", env=dict.fromkeys(names.split(), "secret"))
    *logged, _ = done.stderr.splitlines()
    jinja, ours, theirs, key = (json.loads(line)["message"] for line in logged)
    assert jinja.startswith("--jinja has no effect")
    assert re.fullmatch(r"SHUNTER_CTX_SISE has no effect.* Did you mean SHUNTER_CTX_SIZE\?", ours)
    assert "not read: LLAMA_ARG_HOST." in theirs
    assert key.startswith("LLAMA_API_KEY has no effect")
    assert "secret" not in done.stderr
