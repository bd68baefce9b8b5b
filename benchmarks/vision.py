"""Time to the first token for an image, beside llama-server with the same GGUF files.

    python -m benchmarks.vision LLAMA_SERVER MODEL.gguf MMPROJ.gguf [--size 1024 256] [--rounds 3]

The servers take turns. In each round, each is asked about a new drawing of a word and a coloured
circle, and then asked a second question about it. The answers are printed, to be judged by eye.
"""

from functools import partial
from typing import Any, NamedTuple

from PIL import Image

from benchmarks import harness
from benchmarks.harness import Server, print_ratios, serve, start, stream, take_turns
from tests.vision.drawings import shape, user, word

SUBJECTS = [("HARBOUR", "red"), ("WAGON", "blue"), ("SIGNAL", "green"), ("ENGINE", "yellow")]
QUESTIONS = "What word is written here?", "What colour is the circle?"


class Answer(NamedTuple):
    seconds: float
    prompt_tokens: int
    text: str


def draw(text: str, colour: str, width: int, height: int) -> Image.Image:
    image = Image.new("RGB", (width, height), "white")
    image.paste(word(text, (width * 2 // 3, height)))
    image.paste(shape("circle", colour, (width // 3, height)), (width * 2 // 3, 0))
    return image


def ask(server: Server, messages: list[Any]) -> Answer:
    body = {"messages": messages, "temperature": 0, "max_tokens": 16}
    body["stream_options"] = {"include_usage": True}
    events = list(stream(server, "/v1/chat/completions", body))
    deltas = [(at, each["delta"].get("content")) for at, data in events for each in data["choices"]]
    arrivals, pieces = zip(*((at, text) for at, text in deltas if text), strict=True)
    return Answer(arrivals[0], events[-1].data["usage"]["prompt_tokens"], "".join(pieces))


def converse(name: str, server: Server, size: tuple[int, int], number: int) -> list[float]:
    """The seconds to the first token of each answer."""
    messages = [user(draw(*SUBJECTS[number], *size), QUESTIONS[0])]
    first = ask(server, messages)
    messages += [{"role": "assistant", "content": first.text}, user(QUESTIONS[1])]
    answers = first, ask(server, messages)
    for truth, (seconds, tokens, text) in zip(SUBJECTS[number], answers, strict=True):
        print(f"{name:13}{seconds:7.3f} s {tokens:5} tokens  {truth}: {text!r}", flush=True)
    return [answer.seconds for answer in answers]


def main() -> None:
    parser = harness.parser(__doc__)
    for name in ("llama_server", "model", "mmproj"):
        parser.add_argument(name)
    parser.add_argument("--size", type=int, nargs=2, default=(1024, 256), metavar=("W", "H"))
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, len(SUBJECTS) + 1))
    parser.add_argument("--threads", default="2")
    given = parser.parse_args()

    flags = "--mmproj", given.mmproj, "-t", given.threads, "-c", "4096"
    with (
        serve(given.model, *flags) as ours,
        start(given.llama_server, "-m", given.model, *flags) as theirs,
    ):
        servers = {"shunter": ours, "llama-server": theirs}
        for server in servers.values():
            ask(server, [user("Hello")])
        sides = {name: partial(converse, name, each, given.size) for name, each in servers.items()}
        rounds = take_turns(sides, given.rounds)

    for index, question in enumerate(QUESTIONS):
        print(question)
        print_ratios({name: [pair[index] for pair in each] for name, each in rounds.items()}, "s")


if __name__ == "__main__":
    main()
