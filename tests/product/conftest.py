import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.product.chat import Brake, Chat
from tests.support.server import TINY, serve

KEY = "s3cret-kéy"

expect.set_options(timeout=30_000)


@pytest.fixture(scope="package")
def brake(tmp_path_factory):
    return Brake(tmp_path_factory.mktemp("brake") / "steps")


@pytest.fixture(scope="package")
def server(brake):
    flags = "--served-model-name", "<i>tiny</i>", "--moe-stream", "--threads", 1
    flags += "--speculative", "off", "--batch-size", 512
    with serve(TINY, *flags, prelude=brake.prelude) as started:
        yield started


@pytest.fixture(scope="package")
def keyed():
    with serve(TINY, "--api-key", KEY, "--threads", 1) as started:
        yield started


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
    if path is None:
        pytest.skip("neither chromium nor google-chrome is on PATH")
    offline = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=[*offline, "--disable-quic"])


@pytest.fixture
def page(browser):
    """Fails the test if a script throws, the policy is broken or a request goes elsewhere."""
    faults, urls = [], []
    with browser.new_context() as context:
        context.on("weberror", lambda fault: faults.append(fault.error))
        context.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        context.on("request", lambda request: urls.append(request.url))
        yield context.new_page()
    assert faults == []
    assert all(url.startswith(("http://127.0.0.1:", "data:")) for url in urls)


@pytest.fixture
def chat(server, brake, page):
    """The page of `server`, with short and repeatable answers."""
    opened = Chat(page, server)
    opened.set(max_tokens=6, temperature=0)
    yield opened
    brake.release()
    server.wait_until_idle()
