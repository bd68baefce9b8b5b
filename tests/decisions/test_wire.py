"""`/v1/systemone` over a real socket."""

import gzip
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import typesafe_sdk
import zstandard

from tests.cli.support import shunter
from tests.decisions.vela import CUTTING, NAMES, PACKAGES, assert_matches, cases
from tests.support.server import TINY, serve

ROUTE = "/v1/systemone"
TRUNCATED = "X-Shunter-Truncated-State"
JSON = {"Content-Type": "application/json"}


@pytest.fixture(scope="module", params=PACKAGES)
def member(request):
    return request.param


@pytest.fixture(scope="module")
def server(member):
    with serve(PACKAGES[member], "--pins", "none", "--dtype", "float32") as running:
        yield running


def test_every_reference_case_matches_unless_the_original_cut_its_state(member, server):
    everything = cases(member)
    assert len(everything) == 46
    for name, case in everything.items():
        answer = server.post(ROUTE, case["request"], JSON)
        assert TRUNCATED not in answer.headers, name
        if part := CUTTING[member].get(name):
            (fault,) = answer.json["detail"]
            assert (answer.status, fault["type"]) == (413, "too_long"), name
            assert fault["loc"] == ["body", "state"]
            assert f"the {part} part" in fault["msg"] and "--truncate-state" in fault["msg"]
        else:
            assert answer.status == case["status"], name
            assert_matches(answer.json, case["response"], name)


def test_truncating_gives_the_originals_cut_and_says_so(member):
    with serve(PACKAGES[member], "--pins", "none", "--truncate-state") as server:
        for name, case in cases(member).items():
            answer = server.post(ROUTE, case["request"], JSON)
            assert answer.status == case["status"], name
            assert_matches(answer.json, case["response"], name)
            assert answer.headers[TRUNCATED] == CUTTING[member].get(name), name
        assert re.findall(r"truncated_state=(\S+)", server.log) == list(CUTTING[member].values())
        assert "has no effect" not in server.log


def test_concurrent_requests_queue_and_get_the_same_bytes(member, server):
    def ask(case):
        return server.post(ROUTE, case["request"], JSON).text

    short = [case for name, case in cases(member).items() if not name.startswith("long")]
    with ThreadPoolExecutor(16) as clients:
        assert list(clients.map(ask, short)) == list(map(ask, short))


def test_the_sdk_parses_every_kind_of_answer(member, server):
    case = cases(member)["five-kinds-three-parts"]
    with typesafe_sdk.TypeSafeClient(api_key="any", base_url=server.url) as client:
        result = client.system_one(**case["request"])
        (listed,) = client.models.list().models
        with pytest.raises(typesafe_sdk.TypeSafeUnprocessableEntityError):
            client.system_one(**case["request"] | {"model": "another"})
    assert listed.name == NAMES[member] and listed.release_date.startswith("2026-")
    assert result.request_id
    assert result.nouls and result.choices and result.scores
    for id_, expected in case["response"]["answers"].items():
        kind = expected["type"]
        assert_matches(getattr(result.answers[id_], kind), expected[kind], id_)
    for key in ("spans", "sets"):
        assert_matches(result.raw_http_response.json()[key], case["response"][key], key)


@pytest.mark.parametrize("encoding", ["identity", "gzip", "zstd"])
def test_chunked_and_compressed_bodies_are_read_within_the_limit(member, server, encoding):
    pack = {"identity": bytes, "gzip": gzip.compress, "zstd": zstandard.compress}[encoding]

    def post(body):
        packed = pack(body)
        chunks = iter((packed[:50], packed[50:]))
        return server.post(ROUTE, chunks, JSON | {"Content-Encoding": encoding})

    case = cases(member)["noul-default"]
    body = json.dumps(case["request"]).encode()
    assert_matches(post(body.ljust(8 << 20)).json, case["response"], encoding)
    answer = post(body.ljust((8 << 20) + 1))
    assert (answer.status, answer.json) == (413, {"detail": "request exceeds the 8 MiB body limit"})


@pytest.mark.parametrize(
    ("body", "detail"),
    [
        (b"{", "request body must contain valid JSON and UTF-8 text"),
        (b'{"a": "\xff"}', "request body must contain valid JSON and UTF-8 text"),
        (b'{"a": "\\ud800"}', "request body must contain valid JSON and UTF-8 text"),
        (b'{"a": {"b": 1, "b": 2}}', "duplicate JSON key 'b'"),
        (b"""{"it's": 1, "it's": 2}""", "duplicate JSON key 'it's'"),
        (b'{"\\ud800": 1, "\\ud800": 2}', "request body must contain valid JSON and UTF-8 text"),
        (b'{"a": NaN}', "non-finite JSON number NaN is not supported"),
        (b'{"a": 1e999}', "non-finite JSON number 1e999 is not supported"),
        (b"[]", "request must be a JSON object"),
        pytest.param(b"[" * 101 + b"]" * 101, "JSON is nested more than 100 deep", id="deep"),
        pytest.param(b"[" * 100_000, "JSON is nested more than 100 deep", id="deeper"),
    ],
)
def test_a_faulty_body_is_a_400(server, body, detail):
    answer = server.post(ROUTE, body, JSON)
    assert (answer.status, answer.json) == (400, {"detail": detail})


def test_another_content_type_is_a_415(server):
    answer = server.post(ROUTE, {}, {"Content-Type": "text/plain"})
    assert answer.status == 415
    assert answer.json == {"detail": "Content-Type must be application/json"}


def test_a_decision_model_does_not_generate(server):
    for route, body in (
        ("/v1/completions", {"prompt": "Hello"}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}], "stream": True}),
    ):
        answer = server.post(route, body)
        assert answer.status == 400
        assert "does not generate" in answer.json["error"]["message"]


def test_a_generating_model_does_not_decide():
    with serve(TINY, "--truncate-state") as server:
        answer = server.post(ROUTE, cases("unified")["noul-default"]["request"], JSON)
        assert "--truncate-state has no effect" in server.log
    assert answer.status == 400
    assert "not a decision model" in answer.json["detail"]


def test_a_pinned_package_obeys_the_original_servers_variables(tmp_path):
    pins, package = tmp_path / "pins.json", PACKAGES["unified"]
    shunter("verify", package, "--write-pins", pins).check_returncode()
    body = cases("unified")["noul-default"]["request"] | {"model": "guard"}
    key = {"Authorization": "Bearer secret"}
    env = {"VELA2_API_KEY": "secret", "VELA2_MODEL_NAME": "guard"}
    with serve(package, "--pins", pins, env=env) as server:
        assert server.get("/ready").json == {"ready": True}
        assert server.get("/health").json["status"] == "ok"
        assert server.get("/v1/models").status == 401
        assert server.get("/v1/models", key).json["models"][0]["name"] == "guard"
        refused = server.post(ROUTE, body, JSON)
        assert (refused.status, refused.json) == (401, {"detail": "Missing or invalid API key"})
        assert server.post(ROUTE, body, JSON | key).json["model"] == "guard"
