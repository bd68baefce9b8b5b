"""The chat as a user works it, and a brake on the server behind it."""

import json
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect

from tests.support.server import wait_for

CHAT = "/v1/chat/completions"
PHONE = {"width": 320, "height": 568}
LONG = "the boats leave at dawn "
VERSION_1 = Path(__file__).parents[1] / "data/chats-1.json"
"""Never regenerate it: every later release must open it."""

_BRAKING = """
import contextlib, pathlib, time
from shunter.backends.cpu.streaming import StreamingProgram as Program
steps, run = pathlib.Path({path!r}), Program.run
def braked(program, segments):
    if not segments:  # An idle engine checks its files.
        return run(program, segments)
    with contextlib.suppress(FileNotFoundError):
        while not (left := list(steps.iterdir())):
            steps.with_name("held").touch()
            time.sleep(0.01)
        left[0].unlink()
    return run(program, segments)
Program.run = braked
"""


class Brake:
    """Holds a `--moe-stream` engine between steps. A tiny model is otherwise too quick to catch."""

    def __init__(self, folder: Path):
        self.folder = folder
        self.prelude = _BRAKING.format(path=str(folder))

    def allow(self, steps):
        """Each file is one step."""
        self.folder.mkdir(exist_ok=True)
        for step in range(steps):
            (self.folder / str(step)).touch()

    def wait_until_held(self):
        wait_for(lambda: not any(self.folder.iterdir()))
        (held := self.folder.with_name("held")).unlink(missing_ok=True)
        wait_for(held.exists)

    def release(self):
        if self.folder.exists():
            self.folder.rename(
                self.folder.with_name(f"used-{len(list(self.folder.parent.iterdir()))}")
            )


def copy(button):
    """The button says "Copied" only for a moment, so it is watched from before the click."""
    watch = button.evaluate_handle(
        """button => ({ said: new Promise(tell => new MutationObserver(() => tell(button.ariaLabel))
          .observe(button, { attributeFilter: ["aria-label"] })) })"""
    )
    button.click()
    assert watch.evaluate("({ said }) => said") == "Copied"


def copied(button):
    button.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    copy(button)
    return button.page.evaluate("navigator.clipboard.readText()")


@contextmanager
def hanging_up(server):
    """Ends once the server has seen one more client go."""
    before = server.log.count("disconnected")
    yield
    wait_for(lambda: server.log.count("disconnected") > before)


class Chat:
    def __init__(self, page, server, url=None):
        self.page, self.server = page, server
        self.message = page.get_by_label("Message", exact=True)
        self.questions = page.locator(".user .text")
        self.answers = page.locator(".assistant")
        self.titles = page.locator("#chats a")
        page.goto(url or server.url)
        expect(self.message).to_be_visible()

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def set(self, **settings):
        for name, value in settings.items():
            self.page.fill(f"#sampling [name={name}]", str(value))

    @contextmanager
    def sending(self):
        """Afterwards `sent` is the body of the request."""
        with self.page.expect_request(f"**{CHAT}") as request:
            yield
        self.sent = request.value.post_data_json

    @property
    def texts_sent(self):
        return [message["content"] for message in self.sent["messages"]]

    def begin(self, text):
        self.message.fill(text)
        with self.sending():
            self.message.press("Enter")

    @contextmanager
    def held(self, brake, steps):
        """Ends once the engine has taken these steps, and the page shows every token of them."""
        before = self.server.engine()["total_tokens_generated"]
        brake.allow(steps)
        yield
        expect(self.answers.last).to_contain_text("tokens in")
        brake.wait_until_held()
        tokens = self.server.engine()["total_tokens_generated"] - before
        expect(self.answers.last).to_contain_text(f"{tokens} tokens in")

    def finish(self):
        expect(self.button("Send")).to_be_visible()

    def say(self, text):
        self.begin(text)
        self.finish()

    def press(self, name):
        """A button that sends."""
        with self.sending():
            self.button(name).last.click()
        self.finish()

    def dictate(self, answer):
        """Makes the real model give this answer next."""
        self.amend(guided_choice=[answer], max_tokens=1500)

    def amend(self, **fields):
        """Adds fields to the next request."""

        def amended(route):
            route.continue_(post_data=json.dumps(route.request.post_data_json | fields))

        self.page.route(f"**{CHAT}", amended, times=1)

    def direct(self, **fields):
        """What the API answers to the page's last request."""
        body = self.sent | {"stream": False, "return_progress": False} | fields
        return self.server.post(CHAT, body).json

    def prompt(self):
        """What the page says that the last answer's model read."""
        self.button("What the model read").last.click()
        text = self.page.locator("dialog pre").text_content()
        self.page.keyboard.press("Escape")
        return text

    def gauge(self, name):
        return self.page.locator("#gauges div", has_text=name).locator("dd")

    def export(self):
        with self.page.expect_download() as download:
            self.button("Export all").click()
        return json.loads(Path(download.value.path()).read_text())

    def import_file(self, contents, name="chats.json"):
        data = contents if isinstance(contents, bytes) else json.dumps(contents).encode()
        with self.page.expect_file_chooser() as chooser:
            self.button("Import").click()
        chooser.value.set_files({"name": name, "mimeType": "application/json", "buffer": data})
