"""Back ends that change while the router runs."""

import asyncio
import json
import socket

import pytest

from shunter.errors import ShunterError
from shunter.router.discovery.static import StaticDiscovery, read_config
from shunter.router.settings import DynamicConfig, Logic, Target
from tests.router.support import CHAT, chat, decision, free_port, route, stand_in, statuses
from tests.support.server import wait_for


def test_the_config_file_is_followed_and_a_broken_one_changes_nothing(engines, tmp_path):
    path = tmp_path / "router.json"

    def write(**config):
        (tmp_path / "next").write_text(json.dumps(config))
        (tmp_path / "next").replace(path)

    write(static_backends=engines[0].url)
    with route([], "--dynamic-config-json", path) as router:
        wait_for(lambda: router.get("/health").status == 200)
        assert decision(router.post(CHAT, chat("Hi")))["backend"] == engines[0].url

        write(static_backends=engines[1].url, routing_logic="session", session_key="user")
        wait_for(lambda: statuses(router).get(engines[1].url, {}).get("healthy"))
        said = decision(router.post(CHAT, chat("Hi", user="ann")))
        assert (said["backend"], said["reason"]) == (engines[1].url, "session")
        assert engines[0].url not in router.get("/metrics").text

        write(static_bakends="")
        assert "static_bakends" in wait_for(lambda: router.get("/health").json["discovery_problem"])
        assert router.post(CHAT, chat("Hi")).status == 200


def test_production_stacks_yaml_is_read(tmp_path):
    path = tmp_path / "router.yaml"
    path.write_text(
        "service_discovery: static\nrouting_logic: roundrobin\n"
        "static_models:\n  wagon:\n    static_backends: [http://a:1, http://b:1/]\n"
        "    static_model_type: chat\nstatic_aliases:\n  gpt-4: wagon\n"
    )
    config = read_config(path, DynamicConfig())
    assert config.targets == [Target(f"http://{host}:1", "wagon", "chat") for host in "ab"]
    assert (config.aliases, config.routing.logic) == ({"gpt-4": "wagon"}, Logic.ROUNDROBIN)


def test_a_file_that_names_no_back_ends_describes_those_of_the_flags(tmp_path):
    (tmp_path / "router.yaml").write_text("static_models: wagon,barge")
    flags = DynamicConfig([Target("http://a:1", model_type="chat"), Target("http://b:1", "old")])
    assert read_config(tmp_path / "router.yaml", flags).targets == [
        Target("http://a:1", "wagon", "chat"),
        Target("http://b:1", "barge"),
    ]


@pytest.mark.parametrize("targets", [[], [Target("http://a:1")]], ids=["drained", "too few"])
def test_models_that_fit_no_back_ends_are_an_error(targets, tmp_path):
    (tmp_path / "router.yaml").write_text("static_models: wagon,barge")
    with pytest.raises(ShunterError, match=f"{len(targets)} back ends but 2 models"):
        read_config(tmp_path / "router.yaml", DynamicConfig(targets))


@pytest.mark.parametrize(
    "text",
    [
        *(b"", b"[", b"\xff", b"routing_logic: session", b"static_backends: x"),
        b"session_key: 2026-13-45",
        pytest.param(b"[" * 2000, id="deep"),
    ],
)
def test_a_bad_config_file_is_a_plain_error(tmp_path, text):
    (tmp_path / "bad").write_bytes(text)
    with pytest.raises(ShunterError, match="cannot be used"):
        read_config(tmp_path / "bad", DynamicConfig())


def test_a_dns_name_stands_for_its_addresses_and_outlasts_a_failing_resolver():
    answers = iter([["127.0.0.2", "127.0.0.3"], None, ["::1"]])

    async def resolver(name):
        assert name == "engines.test"
        if not (addresses := next(answers)):
            raise socket.gaierror
        return addresses

    targets = [Target("http://engines.test:8000", "wagon"), Target("https://secure.test")]
    discover = StaticDiscovery(DynamicConfig(targets), resolver=resolver)
    both, same, moved = (asyncio.run(discover()).targets for _ in range(3))
    expected = [
        Target(f"http://127.0.0.{n}:8000", "wagon", host="engines.test:8000") for n in (2, 3)
    ]
    assert both == same == [*expected, targets[1]]
    assert moved[0].url == "http://[::1]:8000"


def test_models_have_their_own_back_ends_and_a_failed_generation_can_eject_one(engines):
    failing = {"/v1/models": lambda _: {"data": [{"id": "barge"}]}, CHAT: lambda _: {}}
    flags = ["--static-backend-health-checks", "--static-model-types", "chat"]
    flags += ["--static-backend-health-check-interval", "0"]
    with stand_in(failing) as other, route([engines[0], other], *flags) as router:
        assert {each["id"] for each in router.get("/v1/models").json["data"]} == {"wagon", "barge"}
        assert decision(router.post(CHAT, chat("Hi", model="barge")))["backend"] == other.url
        assert router.post(CHAT, chat("Hi")).status == 404

        other.routes[CHAT] = lambda _: 500
        assert "answered 500" in wait_for(lambda: statuses(router)[other.url]["problem"])
        refused = router.post(CHAT, chat("Hi", model="barge"))
        assert (refused.status, refused.json["error"]["code"]) == (503, "no_backend")


def test_the_router_starts_before_its_engines():
    port = free_port()
    with route([], "--static-backends", f"http://127.0.0.1:{port}") as router:
        assert router.get("/health").status == router.post(CHAT, chat("Hi")).status == 503
        with stand_in({CHAT: lambda _: {}}, port=port):
            wait_for(lambda: router.post(CHAT, chat("Hi")).status == 200)
