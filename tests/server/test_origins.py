"""Which pages may call a server, and by which names."""

import pytest

from shunter.cli.guards import checked_hosts, checked_origins
from shunter.http.origins import OriginPolicy
from shunter.http.settings import ServerSettings

FOE = "https://other.example"
FRIEND = "https://friend.example"
LOCAL_ORIGINS = [
    "http://localhost",
    "http://localhost:3000",
    "https://127.0.0.1:5173",
    "http://127.8.8.8",
    "http://[::1]:8080",
    "http://tauri.localhost",
    "tauri://localhost",
    "capacitor://localhost",
    "app://obsidian.md",
    "app://.",
    "file://",
    "vscode-file://vscode-app",
    "vscode-webview://0abc1def",
]
FOREIGN_ORIGINS = [
    FOE,
    "null",
    "",
    "http://localhost.other.example",
    "http://127.0.0.1.other.example",
    "http://notlocalhost",
    "http://localhost@other.example",
    "http://0.0.0.0:8000",
    "http://192.168.1.5:8000",
    "chrome-extension://abcdefgh",
]


def refused(host="127.0.0.1:8000", origin=None, *, listen="127.0.0.1", key=None, **flags):
    """The code of the refusal, or None."""
    settings = ServerSettings(
        listen,
        api_key=key,
        allowed_origins=checked_origins(flags.get("origins")),
        allowed_hosts=checked_hosts(flags.get("hosts")),
    )
    refusal = OriginPolicy(settings).refusal(host, origin)
    return refusal and refusal.body["error"]["code"]


@pytest.mark.parametrize("listen", ["127.0.0.1", "localhost", "::1"])
@pytest.mark.parametrize("origins", [None, FRIEND])
def test_loopback_without_a_key_serves_local_pages_and_desktop_apps(listen, origins):
    for origin in LOCAL_ORIGINS:
        assert not refused(origin=origin, listen=listen, origins=origins), origin
    for origin in FOREIGN_ORIGINS:
        assert refused(origin=origin, listen=listen, origins=origins) == "origin_not_allowed"


def test_loopback_without_a_key_answers_only_to_loopback_names():
    for host in (None, "localhost", "LOCALHOST.:80", "127.0.0.2:1", "[::1]:8000", "a.localhost"):
        assert not refused(host), host
    for host in ("", "rebound.example", "localhost.rebound.example", "0.0.0.0:8000", "10.0.0.1"):
        assert refused(host) == refused(host, origins="*") == "host_not_allowed", host
    assert not refused("llm.example:8443", hosts="other.example, LLM.example")
    assert not refused("rebound.example", hosts="*")


@pytest.mark.parametrize("server", [{"key": "k"}, {"listen": "0.0.0.0"}], ids=["keyed", "a-space"])
def test_other_servers_serve_everybody_until_the_flags_narrow_them(server):
    for origin in FOREIGN_ORIGINS:
        assert not refused("any.example", origin, **server)
    narrowed = server | {"origins": FRIEND}
    assert not refused("any.example", FRIEND, **narrowed)
    assert not refused("localhost:8080", "http://localhost:8080", **narrowed)
    for origin in (FOE, "null", "http://localhost:3000", "app://obsidian.md"):
        assert refused("localhost:8080", origin, **narrowed) == "origin_not_allowed"
    narrowed = server | {"hosts": "llm.example"}
    assert refused("rebound.example", **narrowed) == "host_not_allowed"
    for host in ("llm.example", "localhost", "10.0.0.1:8000"):
        assert not refused(host, **narrowed)


@pytest.mark.parametrize("server", [{}, {"key": "k"}, {"listen": "0.0.0.0"}])
@pytest.mark.parametrize("hosts", [None, "rebound.example", "*"])
def test_the_host_never_vouches_for_an_origin(server, hosts):
    call = "rebound.example:8000", "http://rebound.example:8000"
    assert refused(*call, origins=FRIEND, hosts=hosts, **server)


@pytest.mark.parametrize(
    ("typed", "sent"),
    [
        ("HTTPS://Friend.Example:443/", FRIEND),
        (f"{FOE} , {FRIEND},", FRIEND),
        ("http://[2001:DB8:0::1]:80", "http://[2001:db8::1]"),
        ("chrome-extension://abcdefgh", "chrome-extension://abcdefgh"),
        ("null", "null"),
        ("*", FOE),
    ],
)
def test_an_origin_matches_however_it_was_typed(typed, sent):
    assert not refused(origin=sent, origins=typed)


def test_a_listed_origin_admits_no_other_scheme_or_port():
    for origin in ("http://friend.example", f"{FRIEND}:8443", f"{FRIEND}.other.example"):
        assert refused(origin=origin, origins=FRIEND)
