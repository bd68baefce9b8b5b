"""Whether the web page stays quick with a long chat and a fast stream. It needs Chromium.

A stand-in for the server streams Markdown at a fixed rate, in one event for each token, since no
model here does so while leaving the browser a core. The page is the real one. Each round
regenerates the last answer, lets it run and clicks Stop, in a chat of 2 messages and in a long one.
"""

import itertools
import json
import re
import shutil
import threading
import time
from collections import defaultdict
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import median
from typing import Any

from playwright.sync_api import Page, expect, sync_playwright

import shunter.server
from benchmarks.harness import parser, print_ratios

STATIC = Path(shunter.server.__file__).with_name("static")
ANSWER = """## Tides

The moon **pulls** the sea, and `high_water` comes twice a day. The boats leave at dawn, when the
harbour is full, and come back before it has drained.

- Spring tides follow a new or a full moon.
- Neap tides lie between them.

| Port | Range |
|---|--:|
| Hull | 7.5 |
| Dover | 6.0 |

```python
def height(hours: float) -> float:
    return 3.5 + 3 * math.cos(2 * math.pi * hours / 12.42)
```

"""
SHAPES = {
    "mixed": ("", ANSWER),
    "code": ("```python\n", "total = height(hours) + 3  # metres\n"),
    "list": ("", "- The boats leave at **dawn**, when the harbour is full.\n"),
}
"""An answer's opening, and what it then repeats. The last two are one block that never ends."""

REPLIES = {
    "/v1/models": {"data": [{"id": "m", "capabilities": ["text"], "max_model_len": 1 << 20}]},
    "/v1/monitor": {
        "timestamp": 0,
        "active_requests": 1,
        "requests_served": 0,
        "scheduler": {"running": 1, "pending": 0},
        "kv_cache": {"pool_usage": 0, "prefix_cached_blocks": 0, "num_blocks": 1},
        "engine": {"total_tokens_generated": 0, "backend": {}},
    },
}

WATCH = """() => {
  const button = document.querySelector("#composer .primary");
  window.longest = 0;
  let last = performance.now();
  const beat = setInterval(() => {
    longest = Math.max(longest, performance.now() - last);
    last = performance.now();
  }, 4);
  window.stopped = new Promise((resolve) => {
    const poll = () => requestAnimationFrame(() => {
      if (button.textContent === "Stop") return poll();
      setTimeout(() => resolve(Date.now(), clearInterval(beat)));
    });
    button.addEventListener("click", poll, { once: true });
  });
}"""
"""`longest` is the longest that a timer was kept waiting. `stopped` is when Send was painted."""


class StandIn(SimpleHTTPRequestHandler):
    rate: float
    shape: tuple[str, str]

    def do_GET(self) -> None:
        if reply := REPLIES.get(self.path.partition("?")[0]):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())
        else:
            self.path = self.path.removeprefix("/page")
            super().do_GET()

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        opening, repeated = self.shape
        tokens = itertools.chain([opening], itertools.cycle(re.findall(r".{1,4}", repeated, re.S)))
        began = time.perf_counter()
        for count, token in enumerate(tokens, 1):
            time.sleep(max(0, began + count / self.rate - time.perf_counter()))
            usage = {"prompt_tokens": 1, "completion_tokens": count}
            event = {"id": "a", "choices": [{"delta": {"content": token}}], "usage": usage}
            try:
                self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
            except OSError:
                return

    def log_message(self, *arguments: Any) -> None:
        pass


def chat_file(messages: int) -> bytes:
    question = {"role": "user", "text": "When is the tide high?", "images": []}
    answer = {"role": "assistant", "text": ANSWER, "reasoning": "", "model": "m", "settings": {}}
    answer |= {"updated": 1, "ending": "stop"}
    path = [
        {"id": f"m{i}", "parent": f"m{i - 1}" if i else None, "created": 1 + i}
        | (answer if i % 2 else question)
        for i in range(messages)
    ]
    chat = {"id": "c", "title": "Tides", "created": 1, "updated": 1, "settings": {}, "draft": ""}
    chats = [chat | {"messages": path}]
    return json.dumps({"format": "shunter-chats", "version": 1, "chats": chats}).encode()


def open_chat(page: Page, url: str, messages: int) -> float:
    """Returns the milliseconds from the click on its title until it is painted."""
    page.goto(url)
    file = {"name": "chats.json", "mimeType": "application/json", "buffer": chat_file(messages)}
    page.locator("#sidebar [type=file]").set_input_files(file)
    milliseconds = page.locator("#chats a").evaluate(
        """async (link) => {
          const began = performance.now();
          link.click();
          while (!document.querySelector(".turn")) await new Promise(requestAnimationFrame);
          await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
          return performance.now() - began;
        }"""
    )
    expect(page.locator(".turn")).to_have_count(messages)
    return milliseconds


def stream_and_stop(page: Page, seconds: float) -> dict[str, float]:
    box = page.locator("#composer .primary").bounding_box()
    assert box
    page.locator("[aria-label=Regenerate]").last.click()
    page.mouse.move(box["x"] + 10, box["y"] + 10)
    page.evaluate(WATCH)
    meter = page.context.new_cdp_session(page)
    meter.send("Performance.enable", {"timeDomain": "threadTicks"})
    time.sleep(seconds)
    metrics = {m["name"]: m["value"] for m in meter.send("Performance.getMetrics")["metrics"]}
    page.mouse.down()
    clicked = time.time()
    page.mouse.up()
    stop = page.evaluate("stopped") - 1000 * clicked
    figures = page.locator(".figures").last.inner_text()
    rate = re.search(r"([\d,]+) tokens/s · stopped", figures)
    assert rate, figures
    return {
        "Stop": stop,
        "The longest task": page.evaluate("longest"),
        "The page's processor time in each second": 1000 * metrics["TaskDuration"] / seconds,
        "rate": float(rate[1].replace(",", "")),
    }


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--messages", type=int, default=200)
    options.add_argument("--rate", type=float, default=1000, help="tokens a second")
    options.add_argument("--seconds", type=float, default=5, help="of each answer")
    options.add_argument("--rounds", type=int, default=5)
    options.add_argument("--shape", choices=SHAPES, default="mixed")
    arguments = options.parse_args()
    StandIn.rate, StandIn.shape = arguments.rate, SHAPES[arguments.shape]

    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(StandIn, directory=STATIC))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    results: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for _, messages in itertools.product(range(arguments.rounds), (2, arguments.messages)):
            page = browser.new_page()
            opening = open_chat(page, f"http://127.0.0.1:{server.server_port}", messages)
            figures = stream_and_stop(page, arguments.seconds) | {"Opening the chat": opening}
            for name, figure in figures.items():
                results[name][f"{messages} messages"].append(figure)
            page.close()

    for side, rates in results.pop("rate").items():
        print(f"With {side}, the page took in {median(rates):.0f} tokens a second")
    for name, sides in results.items():
        print(f"\n{name} (at worst {max(map(max, sides.values())):.0f} ms)")
        print_ratios(sides, "ms")


if __name__ == "__main__":
    main()
