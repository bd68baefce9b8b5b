"""The limit on a body leaves room for all that the limits on images allow."""

import base64
import io

import pytest
from PIL import Image

from shunter.vision.reader import MAX_IMAGE_BYTES, MAX_TOTAL_BYTES
from tests.support.server import serve
from tests.vision.tiny import converted

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def server():
    model, projector = converted("idefics3")
    with serve(model, "--mmproj", projector, "--threads", 1) as started:
        yield started


def encoded(size):
    """A small picture in a file of this size, in base64 with line breaks."""
    file = io.BytesIO()
    Image.new("RGB", (40, 30), "teal").save(file, "PNG")
    return base64.encodebytes(file.getvalue().ljust(size, b"\0")).decode()


def chat(sizes):
    urls = [f"data:image/png;base64,{encoded(size)}" for size in sizes]
    parts = [{"type": "image_url", "image_url": {"url": url, "detail": "low"}} for url in urls]
    return {"messages": [{"content": parts}], "max_tokens": 4, "temperature": 0}


def test_a_chat_can_hold_the_most_bytes_of_images_as_data_urls(server):
    count, rest = divmod(MAX_TOTAL_BYTES, MAX_IMAGE_BYTES)
    large = server.post(CHAT, chat([MAX_IMAGE_BYTES] * count + [rest]))
    assert large.json["choices"] == server.post(CHAT, chat([0] * (count + 1))).json["choices"]


def test_every_dialect_takes_an_image_beyond_the_limit_on_text(server):
    data = encoded(13 << 20)
    source = {"type": "base64", "media_type": "image/png", "data": data}
    turn = {"role": "user", "content": [{"type": "image", "source": source}]}
    item = {"content": [{"type": "input_image", "image_url": f"data:image/png;base64,{data}"}]}
    assert server.post("/v1/messages", {"messages": [turn], "max_tokens": 1}).status == 200
    assert server.post("/v1/responses", {"input": [item], "max_output_tokens": 1}).status == 200
