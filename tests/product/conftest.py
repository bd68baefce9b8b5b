import re
import shutil
from contextlib import contextmanager
from urllib.parse import urljoin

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
    flags += "--speculative", "off", "--batch-size", 512, "--allowed-hosts", "box.test"
    with serve(TINY, *flags, prelude=brake.prelude) as started:
        yield started


@pytest.fixture(scope="package")
def keyed():
    with serve(TINY, "--api-key", KEY, "--threads", 1) as started:
        yield started


@pytest.fixture(scope="module")
def browser():
    # The whole browser draws a toolbar for each window, which costs more than most tests do.
    names = "chromium-headless-shell", "chromium", "google-chrome"
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        pytest.skip(f"none of {', '.join(names)} is on PATH")
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    flags += "--disable-quic", "--disable-gpu", "--no-proxy-server"
    flags.append("--host-resolver-rules=MAP *.test 127.0.0.1")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=flags)


@contextmanager
def watched(context):
    """Fails the test if a script throws, the policy is broken or a request goes elsewhere."""
    faults, urls = [], []
    listeners = {
        "weberror": lambda fault: faults.append(fault.error),
        "console": lambda line: "Policy" in line.text and faults.append(line.text),
        "request": lambda request: urls.append(request.url),
    }
    for event, listener in listeners.items():
        context.on(event, listener)
    yield
    for event, listener in listeners.items():
        context.remove_listener(event, listener)
    assert faults == []
    assert all(re.match(r"data:|http://(127\.0\.0\.1|\w+\.test):", url) for url in urls)


@pytest.fixture
def own_page(browser, brake):
    """For a test that changes the browser itself."""
    with browser.new_context(reduced_motion="reduce") as context, watched(context):
        yield context.new_page()
        brake.release()


@pytest.fixture(scope="module")
def shared_tab(browser):
    """A new tab is a new process, which has to compile the page again."""
    with browser.new_context(reduced_motion="reduce") as context:
        yield context.new_page()


@pytest.fixture
def page(brake, shared_tab):
    """It has nothing stored."""
    tab, size = shared_tab, shared_tab.viewport_size
    with watched(tab.context):
        yield tab
        brake.release()
        for other in tab.context.pages[1:]:
            other.close()
        tab.unroute_all()
        # The page saves as it leaves, and its server may have gone.
        tab.route("**/blank", lambda route: route.fulfill(content_type="text/html"), times=1)
        tab.goto(urljoin(tab.url, "/blank"))
        tab.evaluate("sessionStorage.clear(), void indexedDB.deleteDatabase('shunter')")
        tab.set_viewport_size(size)
        tab.emulate_media(color_scheme="light")


@pytest.fixture
def chat(server, page):
    """The page of `server`, set for short and repeatable answers."""
    server.wait_until_idle()
    opened = Chat(page, server)
    opened.set(max_tokens=6, temperature=0)
    return opened
