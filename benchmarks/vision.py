"""Time to the first token for an image, beside llama-server with the same GGUF files.

    python -m benchmarks.vision LLAMA_SERVER MODEL.gguf MMPROJ.gguf [--size 1024 256] [--rounds 3]

The servers take turns. In each round, each is asked about a new drawing of a word and a coloured
circle, and then asked a second question about it. The answers are printed, to be judged by eye.
"""

import argparse
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import openai
from PIL import Image

from tests.router.support import free_port
from tests.support.server import serve, wait_for
from tests.vision.drawings import shape, user, word

SUBJECTS = [("HARBOUR", "red"), ("WAGON", "blue"), ("SIGNAL", "green"), ("ENGINE", "yellow")]
QUESTIONS = "What word is written here?", "What colour is the circle?"


class Answer(NamedTuple):
    seconds: float
    prompt_tokens: int
    text: str


@contextmanager
def llama_server(program: str, *flags: str) -> Iterator[openai.OpenAI]:
    port = free_port()
    command = [program, *flags, "--host", "127.0.0.1", "--port", str(port)]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)

    def ready() -> bool:
        try:
            return bool(client.models.list())
        except openai.APIError:
            return False

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_for(ready)
            yield client
        finally:
            process.kill()


def draw(text: str, colour: str, width: int, height: int) -> Image.Image:
    image = Image.new("RGB", (width, height), "white")
    image.paste(word(text, (width * 2 // 3, height)))
    image.paste(shape("circle", colour, (width // 3, height)), (width * 2 // 3, 0))
    return image


def ask(client: openai.OpenAI, messages: list[Any]) -> Answer:
    began, first, text = time.perf_counter(), 0.0, ""
    for chunk in client.chat.completions.create(
        model="any",
        messages=messages,
        temperature=0,
        max_tokens=16,
        stream=True,
        stream_options={"include_usage": True},
    ):
        if chunk.choices and (delta := chunk.choices[0].delta.content):
            first, text = first or time.perf_counter(), text + delta
    return Answer(first - began, chunk.usage.prompt_tokens, text)


def converse(client: openai.OpenAI, image: Image.Image) -> tuple[Answer, Answer]:
    messages = [user(image, QUESTIONS[0])]
    first = ask(client, messages)
    messages += [{"role": "assistant", "content": first.text}, user(QUESTIONS[1])]
    return first, ask(client, messages)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("llama_server", "model", "mmproj"):
        parser.add_argument(name)
    parser.add_argument("--size", type=int, nargs=2, default=(1024, 256), metavar=("W", "H"))
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, len(SUBJECTS) + 1))
    parser.add_argument("--threads", default="2")
    given = parser.parse_args()

    flags = "--mmproj", given.mmproj, "-t", given.threads, "-c", "4096"
    with (
        serve(given.model, *flags) as ours,
        llama_server(given.llama_server, "-m", given.model, *flags) as theirs,
    ):
        clients = {"shunter": ours.openai, "llama-server": theirs}
        rounds: dict[str, list[tuple[Answer, Answer]]] = {name: [] for name in clients}
        for client in clients.values():
            ask(client, [user("Hello")])
        for subject in SUBJECTS[: given.rounds]:
            for name, client in clients.items():
                rounds[name].append(answers := converse(client, draw(*subject, *given.size)))
                for truth, (seconds, tokens, text) in zip(subject, answers, strict=True):
                    print(
                        f"{name:13}{seconds:7.3f} s {tokens:5} tokens  {truth}: {text!r}",
                        flush=True,
                    )

    firsts = {}
    for name, results in rounds.items():
        first, second = (statistics.median(pair[i].seconds for pair in results) for i in (0, 1))
        firsts[name] = first
        print(f"{name}: first {first:.2f} s, second {second:.3f} s ({first / second:.0f}x quicker)")
    print(f"llama-server / shunter: {firsts['llama-server'] / firsts['shunter']:.2f}")


if __name__ == "__main__":
    main()
