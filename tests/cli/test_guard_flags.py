"""A guard that is empty, or that can never work, stops the start with the cause."""

import pytest

from shunter.cli import main
from tests.cli.support import shunter
from tests.decisions.vela import PACKAGES
from tests.support.server import serve

SERVE = "serve", "no/such/model", "--port", "0"
ROUTE = "route", "--port", "0"
DEPLOY = "deploy", "no/such/model", "--port", "0"


@pytest.fixture
def refusal(monkeypatch, capsys):
    """What a command exits with. Past its guards, it would exit for another reason."""
    monkeypatch.setattr("shunter.cli.configure_logging", lambda: None)
    monkeypatch.setattr("shunter.cli.commands.serve.configure_logging", lambda as_json: None)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")

    def run(*arguments, **env):
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as stopped:
            for name, value in env.items():
                patch.setenv(name, value)
            main(arguments)
        assert stopped.value.code
        return f"{stopped.value.code}{capsys.readouterr().err}"

    return run


@pytest.mark.parametrize("value", ["", " \n"])
@pytest.mark.parametrize(
    ("command", "flag"),
    [
        *(
            (command, flag)
            for command in (SERVE, ROUTE, DEPLOY)
            for flag in ("--api-key", "--allowed-origins", "--allowed-hosts")
        ),
        (SERVE, "--pins"),
        (("verify", "no/such/model"), "--pins"),
        (ROUTE, "--backend-api-key"),
    ],
)
def test_an_empty_guard_is_refused_by_the_name_that_gave_it(refusal, command, flag, value):
    variable = "SHUNTER_" + flag[2:].upper().replace("-", "_")
    assert f"{flag} is empty" in refusal(*command, flag, value)
    assert f"{variable} is empty" in refusal(*command, **{variable: value})


@pytest.mark.parametrize("variable", ["SHUNTER_RATE_LIMIT", "SHUNTER_MAX_PENDING"])
def test_an_empty_limit_is_not_read_as_none(refusal, variable):
    assert f"{variable} is empty" in refusal(*ROUTE, **{variable: ""})


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ("s3cret\n", "a line break"),
        ("s3cret\r", "a line break"),
        ("s3cret\nmore", "a line break"),
        (" s3cret", "white space"),
        ("s3cret\t", "white space"),
        ("s3cret\xa0", "white space"),
        ("\ufeffs3cret", "invisible"),
        ("s3cret\x7f", "control character"),
        ("s3cret\udcff", "control character"),
        pytest.param("s3cret" * 2000, "longer than", id="long"),
    ],
)
def test_a_key_that_cannot_be_sent_is_refused_and_not_shown(refusal, key, cause):
    for source, said in (
        ("SHUNTER_API_KEY", refusal(*SERVE, SHUNTER_API_KEY=key)),
        ("--api-key", refusal(*ROUTE, "--api-key", key)),
        ("--backend-api-key", refusal(*ROUTE, "--backend-api-key", key)),
    ):
        assert source in said
        assert cause in said
        assert "s3cret" not in said


@pytest.mark.parametrize(
    ("flag", "item"),
    [
        ("--allowed-origins", "app.example"),
        ("--allowed-origins", "localhost:3000"),
        ("--allowed-origins", "https://app.example/chat"),
        ("--allowed-origins", "https://*.example"),
        ("--allowed-origins", "https://.example"),
        ("--allowed-origins", "http://app.example:*"),
        ("--allowed-origins", "http://app.example:99999"),
        ("--allowed-origins", "https://user@app.example"),
        ("--allowed-origins", "wss://app.example"),
        ("--allowed-origins", "https://bücher.example"),
        ("--allowed-origins", '["*"]'),
        ("--allowed-hosts", "https://llm.example"),
        ("--allowed-hosts", "llm.example:8000"),
        ("--allowed-hosts", "*.example"),
        ("--allowed-hosts", ".example"),
    ],
)
def test_an_item_that_can_never_match_is_refused(refusal, flag, item):
    assert f"{flag} has {item!r}, which can never match" in refusal(*ROUTE, flag, f"*,{item}")


def test_a_list_of_only_commas_is_empty(refusal):
    assert "--allowed-origins is empty" in refusal(*ROUTE, "--allowed-origins", " , ")


def test_a_flag_overrules_an_empty_variable(refusal):
    assert "name the engines" in refusal(*ROUTE, "--api-key", "two wörds", SHUNTER_API_KEY="")


def test_a_router_takes_no_flag_that_would_do_nothing(refusal):
    for command in (ROUTE, DEPLOY):
        assert "has no flag --public-routes" in refusal(*command, "--public-routes")
    assert "no /v1/experts" in refusal(*DEPLOY, "--", "--public-routes")
    assert "before the --" in refusal(*DEPLOY, "--", "--allowed-origins=https://app.example")


@pytest.mark.parametrize(("key", "cause"), [("", "is empty"), ("key\n", "has a line break")])
def test_a_familys_own_variable_is_checked_alike(key, cause):
    flags = "--pins", "none", "--port", 0
    done = shunter("serve", PACKAGES["unified"], *flags, env={"VELA2_API_KEY": key})
    assert done.returncode == 1
    assert f"VELA2_API_KEY {cause}" in done.stderr


def test_a_familys_variable_is_not_read_when_there_is_a_key():
    flags = "--pins", "none", "--api-key", "key"
    with serve(PACKAGES["unified"], *flags, env={"VELA2_API_KEY": ""}) as server:
        assert server.get("/v1/models").status == 401
