"""What a chat lost shows in a header, in its line of the log, and in the totals."""

import pytest

from tests.support.server import wait_for


def test_shortening_is_logged_and_totalled(tiny):
    def logged(*texts):
        messages = [{"role": "user", "content": text} for text in texts]
        reply = tiny.post("/v1/chat/completions", {"messages": messages, "max_tokens": 1}).json
        line = wait_for(lambda: [each for each in tiny.log.splitlines() if reply["id"] in each])
        return line[0], reply["context_metrics"]

    before = tiny.get("/v1/metrics").json["context"]["cut_messages"]
    assert "_messages" not in logged("sea")[0]
    line, metrics = logged("sea", "harbour", "the boats leave at dawn " * 900)
    assert (metrics["dropped_messages"], metrics["cut_messages"]) == (2, 1)
    assert "summarized_messages=0 dropped_messages=2 cut_messages=1" in line
    assert tiny.get("/v1/metrics").json["context"]["cut_messages"] == before + 1


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/chat/completions/render"])
@pytest.mark.parametrize("stream", [False, True])
def test_shortening_shows_in_a_header(tiny, path, stream):
    def header(*contents):
        messages = [{"role": "user", "content": content} for content in contents]
        answer = tiny.post(path, {"messages": messages, "max_tokens": 1, "stream": stream})
        return answer.headers["x-shunter-shortened"]

    assert header("sea") is None
    cut = "summarized_messages=0, dropped_messages=1, cut_messages=1"
    assert header("sea", "the boats leave at dawn " * 900) == cut
    assert header([{"type": "file"}], "sea") == "omitted_attachments=1"
