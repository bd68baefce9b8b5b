"""A setting that does nothing says so, and one that cannot work says so before the load."""

import json
import socket

import pytest

from tests.cli.support import idle_flags, shunter
from tests.decisions.vela import PACKAGES
from tests.monarch.checkpoints import FOLDER
from tests.router.support import free_port
from tests.support.server import TINY, launch, serve

NOBODY = "http://127.0.0.1:1"


def test_a_familys_own_variable_gives_the_key():
    env = {"VELA2_API_KEY": "secret"}
    with serve(PACKAGES["unified"], "--pins", "none", "--sse-keep-alive", 1, env=env) as server:
        assert server.get("/v1/models").status == 401
        assert idle_flags(server.log) == {"--sse-keep-alive"}


def test_a_busy_default_port_is_reported_before_the_model_is_looked_for():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        prelude = f"from shunter.http import listener; listener.DEFAULT_PORT = {port}"
        done = shunter("serve", "no/such/model", prelude=prelude, env={"PORT": ""})
        assert f"Cannot listen on 127.0.0.1:{port}" in done.stderr

        env = {"PORT": str(free_port())}
        with launch("serve", FOLDER / "tiny-monarch", prelude=prelude, env=env) as server:
            assert str(server.port) == env["PORT"]


def test_a_busy_port_for_events_is_reported_before_the_model_is_looked_for():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        endpoint = f"tcp://127.0.0.1:{taken.getsockname()[1]}"
        config = json.dumps({"enable_kv_cache_events": True, "replay_endpoint": endpoint})
        flags = "--kv-events-config", config, "--no-prefix-caching", "--port", 0
        done = shunter("serve", "no/such/model", *flags)
    assert f"KV events cannot use {endpoint}" in done.stderr
    assert idle_flags(done.stderr) == {"--kv-events-config"}


@pytest.mark.parametrize(
    ("flags", "config", "idle"),
    [
        (f"--static-backends {NOBODY}", None, ""),
        (
            f"--static-backends {NOBODY} --static-backend-health-check-interval 5"
            f" --routing-logic roundrobin --tokenizer {TINY} --loadaware-beta 2",
            None,
            "--static-backend-health-check-interval --tokenizer --loadaware-beta",
        ),
        (
            "--static-models a --static-backend-health-checks --static-aliases b:a"
            " --routing-logic roundrobin",
            f"static_backends: {NOBODY}\nstatic_aliases: c:a\nrouting_logic: loadaware",
            "--static-models --static-backend-health-checks --static-aliases --routing-logic",
        ),
        (
            "--static-backend-health-check-interval 5 --session-key user",
            f"static_backends: {NOBODY}\nstatic_model_types: chat\nrouting_logic: session",
            "",
        ),
    ],
    ids=["none", "unused", "overruled-by-the-file", "put-to-use-by-the-file"],
)
def test_the_router_names_exactly_its_idle_flags(flags, config, idle, tmp_path):
    if config:
        (tmp_path / "router.yaml").write_text(config)
        flags += f" --dynamic-config-yaml {tmp_path / 'router.yaml'}"
    with launch("route", "--port", 0, *flags.split()) as router:
        assert idle_flags(router.log) == set(idle.split())


def test_a_deployment_names_its_idle_flags_before_it_looks_for_ray():
    flags = "--target-requests", 2, "--drain-seconds", 1, "--session-key", "user"
    done = shunter("deploy", TINY, *flags, prelude="import sys; sys.modules['ray'] = None")
    assert idle_flags(done.stderr) == set(flags[::2])
    assert "deploying needs Ray" in done.stderr


def test_a_chat_names_its_idle_flags_but_not_a_default_model_that_it_overrules():
    flags = "--system", "Hi", "--speculative", "off", "--allowed-media-domains", "a.test"
    model, env = FOLDER / "tiny-monarch", {"SHUNTER_MODEL": "another"}
    done = shunter("chat", model, *flags, "--ngram", env=env)
    assert (done.returncode, idle_flags(done.stderr)) == (0, set(flags[::2]))
