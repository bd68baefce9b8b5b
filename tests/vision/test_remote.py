"""The guard on remote images. Every name resolves, by a table, to a loopback host of ours."""

from ipaddress import ip_address

import pytest

from shunter.errors import LoadError, RequestError
from shunter.vision.remote import MAX_REDIRECTS, Fetcher, is_public
from tests.vision.hosts import FILE, image_host

# The first is allowed by address, so it plays a public host. The second stays private.
OPEN, PRIVATE = "127.0.0.1", "127.0.0.2"
ALLOWED = ["images.test", "*.cdn.test", "inward.test", "both.test", OPEN]
ADDRESSES = {"inward.test": [PRIVATE], PRIVATE: [PRIVATE], "both.test": [OPEN, PRIVATE]}


@pytest.fixture
def host():
    with image_host(OPEN) as public, image_host(PRIVATE, public.server_port) as private:
        yield public
    assert private.requests == []


def by_table(name):
    return ADDRESSES.get(name, [OPEN])


def fetch(host, url, allowed=ALLOWED, resolve=by_table, seconds=30):
    url = url.replace("PORT", str(host.server_port))
    return Fetcher(allowed, resolve).fetch(url, max_bytes=1 << 16, seconds=seconds)


@pytest.mark.parametrize("name", ["images.test", "IMAGES.test", "a.b.cdn.test", OPEN])
def test_an_allowed_host_is_asked_by_its_name(host, name):
    assert fetch(host, f"http://{name}:PORT/image") == FILE
    assert host.requests == [(f"{name.lower()}:{host.server_port}", "/image")]


def test_a_signed_url_arrives_as_it_was_written(host):
    path = "/image?key=a%2Fb%3D%3D&at=12%3A00&plus=%2B+"
    fetch(host, f"http://images.test:PORT{path}")
    assert host.requests[0][1] == path


def test_redirects_among_allowed_hosts_are_followed(host):
    assert fetch(host, "http://images.test:PORT/to?http://a.cdn.test:PORT/to?/image") == FILE
    assert len(host.requests) == 3


@pytest.mark.parametrize("way", ["", "http://images.test:PORT/to?"], ids=["direct", "redirected"])
@pytest.mark.parametrize(
    ("url", "problem"),
    [
        ("http://other.test:PORT/image", "not among"),
        ("http://images.test.other.test:PORT/image", "not among"),
        ("http://notcdn.test:PORT/image", "not among"),
        ("http://images.test@other.test:PORT/image", "not among"),
        (f"http://{PRIVATE}:PORT/image", "not among"),
        ("http://inward.test:PORT/image", "not public"),
        ("http://both.test:PORT/image", "not public"),
        (f"file://{__file__}", "only http"),
        ("http://images.test:port/image", "malformed"),
    ],
)
def test_every_hop_is_checked(host, way, url, problem):
    with pytest.raises(RequestError, match=problem):
        fetch(host, way + url)
    assert len(host.requests) == bool(way)


@pytest.mark.parametrize("name", ["images.test", OPEN, PRIVATE])
def test_allowing_every_name_allows_no_private_address(host, name):
    with pytest.raises(RequestError, match="not public"):
        fetch(host, f"http://{name}:PORT/image", allowed=["*"])
    assert host.requests == []


def test_a_name_cannot_change_its_address_after_the_check(host):
    answers = iter([[OPEN], [PRIVATE]])
    assert fetch(host, "http://images.test:PORT/image", resolve=lambda _: next(answers)) == FILE


@pytest.mark.parametrize(
    ("path", "problem"),
    [
        ("declared", "larger than the limit"),
        ("long", "larger than the limit"),
        ("to", f"more than {MAX_REDIRECTS} times"),
        ("absent", "status 404"),
    ],
)
def test_a_bad_answer_is_an_error(host, path, problem):
    with pytest.raises(RequestError, match=problem):
        fetch(host, f"http://images.test:PORT/{path}")


@pytest.mark.parametrize("path", ["held", "drip?headers", "drip?body"])
def test_a_slow_host_is_given_up(host, path):
    with pytest.raises(RequestError, match="took too long"):
        fetch(host, f"http://images.test:PORT/{path}", seconds=0.3)


def test_a_slow_look_up_is_given_up(host):
    def hang(name):
        host.released.wait(60)
        return []

    with pytest.raises(RequestError, match="took too long"):
        fetch(host, "http://images.test:PORT/image", resolve=hang, seconds=0.1)


def test_addresses_are_judged_by_where_they_lead():
    """Nothing is connected to here."""
    private = (
        "0.0.0.0 10.0.0.1 100.64.0.1 127.0.0.1 169.254.0.1 172.16.0.1 192.168.0.1 224.0.0.1 "
        "255.255.255.255 :: ::1 fc00::1 fe80::1 fec0::1 ff0e::1 ::ffff:10.0.0.1 ::10.0.0.1 "
        "64:ff9b::10.0.0.1 2002:a00:1::"
    )
    public = "11.0.0.1 2600::1 ::ffff:11.0.0.1 64:ff9b::11.0.0.1"
    assert [each for each in private.split() if is_public(ip_address(each))] == []
    assert all(is_public(ip_address(each)) for each in public.split())


def test_a_url_in_place_of_a_domain_stops_the_start():
    with pytest.raises(LoadError, match="not a host name"):
        Fetcher(["https://images.test/"])
