"""What `shunter serve` makes of several models' flags, and of `--config`, short of serving them."""

import pytest
import typer
from typer.testing import CliRunner

from shunter.cli import several
from shunter.cli.command import Command
from shunter.cli.commands import serve
from shunter.errors import ShunterError
from tests.cli.support import shunter
from tests.support.server import TINY

FILE = """\
# Mine
port: 0
ctx-size: 8K
models:
  chat:
    model: org/chat
    speculative: off
    temp: 0.60
  3.10: org/émbed
"""


@pytest.fixture
def served(monkeypatch, tmp_path):
    """Gives the supervisor that a command line would have run."""

    def run(*arguments, file=None, **env):
        if file is not None:
            path = tmp_path / "shunter.yaml"
            path.write_bytes(file if isinstance(file, bytes) else file.encode())
            arguments = (*arguments, "--config", str(path))
        apps, app = [], typer.Typer(rich_markup_mode=None)
        monkeypatch.setattr(several.listener, "bind", lambda settings: None)
        monkeypatch.setattr(several.listener, "serve", lambda *_, abort: None)
        monkeypatch.setattr(several.gc, "freeze", lambda: None)
        monkeypatch.setattr(serve, "configure_logging", lambda as_json: None)
        monkeypatch.setattr(several, "create_supervisor_app", lambda *both: apps.append(both))
        app.command("serve", cls=Command)(serve.command)
        result = CliRunner().invoke(app, arguments, env=env, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        supervisor, supervisor.server = apps[0]
        return supervisor

    return run


def flags(supervisor):
    usual = {"--log-json"}
    return {
        model.name: {each for each in model.arguments if "served-model" not in each} - usual
        for model in supervisor.models
    }


@pytest.mark.parametrize(
    "saved",
    [
        FILE.encode(),
        FILE.encode("utf-8-sig"),
        FILE.encode("utf-16"),
        FILE.replace("\n", " \r\n").encode(),
        FILE.replace("ctx-size", "--max_model_len").replace("temp", "--temp").rstrip().encode(),
        FILE.replace("ctx-size", "-c").replace("off", '"off"').encode(),
    ],
)
def test_a_file_means_the_same_however_it_was_saved(served, saved):
    assert flags(served(file=saved)) == {
        "chat": {"--model=org/chat", "--speculative=off", "--temp=0.6", "--shared-window=8192"},
        "3.10": {"--model=org/émbed", "--shared-window=8192"},
    }


def test_a_models_own_flag_beats_the_command_line_which_beats_a_variable_and_then_the_top(served):
    file = "{top-k: 1, top-p: 0.1, temp: 0.1, seed: 1, models: {a: {seed: 4}}}"
    found = served("--seed", "3", "--temp", "0.3", file=file, SHUNTER_TEMP="2", SHUNTER_TOP_P="0.2")
    assert flags(found) == {
        "a": {"--model=a", "--top-k=1", "--top-p=0.2", "--temp=0.3", "--seed=4"}
    }
    assert not {"SHUNTER_TEMP", "SHUNTER_TOP_P"} & found.options.variables.keys()


def test_a_model_can_turn_off_what_all_share(served):
    file = """
    x-plain: &plain {moe-stream: false, no-prefix-caching: yes, jinja: true}
    models: {a: , b: {<<: *plain, idle-seconds: 0, memory-mb: 500}}
    """
    found = served("--moe-stream", "--idle-seconds", "9", file=file)
    assert flags(found) == {
        "a": {"--model=a", "--moe-stream"},
        "b": {"--model=b", "--no-prefix-caching"},
    }
    limits = [(model.idle_seconds, model.most_bytes) for model in found.models]
    assert limits == [(9, None), (None, 500 << 20)]


def test_the_servers_own_flags_reach_no_model_but_for_the_key(served):
    found = served(
        "a", "b", "--rate-limit", "5", "--host", "::1", SHUNTER_API_KEY="k", SHUNTER_MODEL="c"
    )
    assert flags(found) == {name: {f"--model={name}", "--api-key=k"} for name in "ab"}
    assert (found.server.rate_limit, found.server.host, found.server.api_key) == (5, "::1", "k")


def test_relative_paths_start_at_the_file(served, tmp_path):
    (tmp_path / "m.gguf").touch()
    file = "models: {a: {model: m.gguf, cache-dir: c, lora-modules: {x: ./x, y: org/y}}, b: org/b}"
    assert flags(served(file=file)) == {
        "a": {
            *(f"--model={tmp_path}/m.gguf", f"--cache-dir={tmp_path}/c"),
            *(f"--lora-modules=x={tmp_path}/x", "--lora-modules=y=org/y"),
        },
        "b": {"--model=org/b"},
    }


def test_a_path_that_is_a_models_name_starts_at_the_file_too(served, tmp_path):
    assert flags(served(file='{"models": {"./m.gguf": null, "org/b": {}}}')) == {
        "./m.gguf": {f"--model={tmp_path}/m.gguf"},
        "org/b": {"--model=org/b"},
    }


def test_a_flag_that_takes_commas_takes_a_list(served):
    found = served(file="allowed-hosts: [a.test, b.test]\nmodels: {a: {alias: [b, c]}}")
    assert found.server.allowed_hosts == ("a.test", "b.test")
    assert found.models[0].names == ["a", "b", "c"]


def test_a_setting_that_another_key_overrules_is_reported(served, caplog):
    found = served(file="models:\n a:\n  ctx-size: 512\n  max-model-len: 1024")
    assert flags(found) == {"a": {"--model=a", "--max-model-len=1024"}}
    assert "line 3: --ctx-size has no effect" in caplog.text


def test_a_variable_can_name_the_file_and_none_overrules_a_models_own_flag(served, tmp_path):
    (path := tmp_path / "c.yaml").write_text("models: {a: {think: true, seed: 1}, b: }")
    assert flags(served(SHUNTER_CONFIG=str(path), SHUNTER_NO_THINK="1")) == {
        "a": {"--model=a", "--think", "--seed=1"},
        "b": {"--model=b", "--no-think"},
    }


def test_one_model_that_can_be_unloaded_is_named_and_pinned_as_any_other(served):
    found = served("--checkpoint", "c", "--idle-seconds", "9")
    assert flags(found) == {"c": {"--model=c", "--checkpoint=c"}}
    with pytest.raises(ShunterError, match="SHUNTER_PINS is empty"):
        served("a", "--idle-seconds", "9", SHUNTER_PINS="")


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("", "it is empty"),
        ("models:\n\ta: b", "line 2: YAML is indented with spaces"),
        ("models:\n  a: x\n  a: y", "line 3: a is given twice"),
        ("models:\n  - a", "line 2: expected names of models"),
        (
            "models:\n  a:\n    ctx-sise: 5",
            "line 3: .* no flag --ctx-sise. Did you mean --ctx-size",
        ),
        ("models:\n  a:\n    temp: 0,7", "line 3: .*--temp.*valid number"),
        ("models:\n  a:\n    moe-stream: maybe", "line 3: --moe-stream is true or false"),
        ("models:\n  a:\n    temp: [1, 2]", "line 3: --temp takes one value"),
        ("api-key:\nmodels: {a: b}", "line 1: api-key has no value"),
        ("api-key: null\nmodels: {a: b}", "line 1: api-key has no value"),
        ("api-key: []\nmodels: {a: b}", "line 1: api-key has no value"),
        ("api-key: ${KEY}\nmodels: {a: b}", "line 1: .* not expanded.* set SHUNTER_API_KEY"),
        ("api-key: !ENV KEY\nmodels: {a: b}", "line 1: .* not expanded"),
        ("cache-dir: $HOME/cache\nmodels: {a: b}", "line 1: .* not expanded"),
        ("models: {a: {chat-template-kwargs: {b: 1}}}", "line 1: .* Put JSON in quotes"),
        ("models: {a: {api-key: k}, b: c}", "a: --api-key is the whole server's"),
        ("mmproj: x\nmodels: {a: b, c: d}", "--mmproj is for one model"),
        ("lora-dir: x\nmodels: {a: b, c: d}", "--lora-dir is for one model"),
        ("models: {a: {alias: b}, b: c}", "b names more than one model"),
        ("models: {a: {lora-modules: b=x}, b: c}", "b names more than one model"),
        ("models: {'a,b': c, d: e}", "cannot be a model's name"),
        ("config: shunter.yaml", "cannot name another"),
        ("a: &a {<<: *a}\nmodels: {b: *a}", "merges go more than 8 deep"),
        ("[" * 5000, "cannot be used"),
        ("models: {é: b}".encode("cp1252"), "not text in UTF-8"),
        ("memory-mb: 100\nmodels: {a: b}", "the server takes 224 MB"),
    ],
)
def test_a_fault_in_the_file_stops_the_start_and_is_named(served, file, message):
    with pytest.raises(ShunterError, match=message):
        served(file=file)


def test_the_server_does_not_stay_up_if_no_model_can_be_loaded():
    result = shunter("serve", "./missing.gguf", TINY, "--memory-mb", 400, "--port", 0)
    assert result.returncode == 1
    assert "missing.gguf does not exist" in result.stderr
    assert "MB of memory, and can have 176 (see --memory-mb)" in result.stderr
    assert result.stderr.endswith("shunter: no model can be loaded\n")
