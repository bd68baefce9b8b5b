"""What the server in front of several models costs, against a model served by itself.

    python -m benchmarks.several MODEL [hop] [decode] [wake] [cores] [--rounds 5]

hop      the time of a request that gives the engine next to no work
decode   tokens a second of one stream
wake     from a request for an unloaded model to its whole answer, with room, from disk, and
         in another's place
cores    two copies at work at once, against two servers that know nothing of each other
"""

import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.harness import Server, parser, print_ratios, serve, stream, take_turns, timed
from shunter.cli.several import OVERHEAD_MB
from shunter.preparation import prepare
from shunter.settings import Settings
from tests.supervisor.support import several, statuses

FLAGS = "--speculative", "off", "--max-model-len", 2048
TOKENS = 96
SETTLING_SECONDS = 3
"""For the spare process to finish its imports, as it has by the time that a model was idle."""
QUESTION = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4, "temperature": 0}


@contextmanager
def two_copies(model: str, *flags: object) -> Iterator[Server]:
    source = Path(model).absolute() if Path(model).exists() else model
    with (
        tempfile.TemporaryDirectory() as folder,
        several(Path(folder), {"models": {"a": source, "b": source}}, *FLAGS, *flags) as server,
    ):
        yield server


def post(server: Server, path: str, **body: object) -> None:
    answer = server.post(path, body)
    assert answer.status == 200, answer.text


def request_milliseconds(server: Server, _: int) -> float:
    ask = partial(post, server, "/tokenize", model="a", prompt="Hello")
    return 1000 * median(timed(ask)[0] for _ in range(200))


def tokens_a_second(server: Server, model: str, _: int = 0) -> float:
    body = {"model": model, "prompt": "Once upon a time", "max_tokens": TOKENS, "temperature": 0}
    first, *_, last = stream(server, "/v1/completions", body | {"ignore_eos": True})
    return (TOKENS - 1) / (last.seconds - first.seconds)


def together(first: Server, second: Server, _: int) -> float:
    with ThreadPoolExecutor(2) as pool:
        seconds, _ = timed(lambda: list(pool.map(tokens_a_second, (first, second), "ab")))
    return 2 * TOKENS / seconds


def wake_seconds(server: Server, instead_of: str | None, uncached: Path | None = None) -> float:
    post(server, "/models/unload", model="a")
    if uncached:
        with uncached.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if instead_of:
        post(server, "/models/load", model=instead_of)
    time.sleep(SETTLING_SECONDS)
    return timed(partial(post, server, "/v1/chat/completions", model="a", **QUESTION))[0]


def print_seconds(title: str, seconds: list[float]) -> None:
    print(f"{title}: {median(seconds):.2f} s (from {min(seconds):.2f} to {max(seconds):.2f})")


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("model")
    arguments.add_argument("parts", nargs="*", default=["hop", "decode", "wake", "cores"])
    arguments.add_argument("--rounds", type=int, default=5)
    asked = arguments.parse_args()
    model, parts, rounds = asked.model, asked.parts, asked.rounds

    with two_copies(model) as front, serve(model, *FLAGS, "--alias", "a") as alone:
        for name in "ab":
            post(front, "/models/load", model=name)
        time.sleep(SETTLING_SECONDS)
        sides = {"alone": alone, "behind the front": front}
        if "hop" in parts:
            times = take_turns(
                {n: partial(request_milliseconds, s) for n, s in sides.items()}, rounds
            )
            print_ratios(times, "ms")
            added = [behind - direct for direct, behind in zip(*times.values(), strict=True)]
            print(f"the hop adds {median(added):.2f} ms")
        if "decode" in parts:
            runs = {name: partial(tokens_a_second, each, "a") for name, each in sides.items()}
            print_ratios(take_turns(runs, rounds), "tokens/s")
        if "cores" in parts:
            with serve(model, *FLAGS) as other:
                pairs = {"two servers": (alone, other), "one server": (front, front)}
                runs = {name: partial(together, *pair) for name, pair in pairs.items()}
                print_ratios(take_turns(runs, rounds), "tokens/s together")
        if "wake" in parts:
            print_seconds("with room", [wake_seconds(front, None) for _ in range(rounds)])
        if "wake" in parts and (file := Path(model)).is_file():
            print_seconds("from disk", [wake_seconds(front, None, file) for _ in range(rounds)])
    if "wake" in parts:
        with two_copies(model, "--memory-mb", _room_for_one(model)) as cramped:
            print_seconds("in another's place", [wake_seconds(cramped, "b") for _ in range(rounds)])
            assert statuses(cramped)["b"]["value"] == "unloaded"


def _room_for_one(model: str) -> int:
    demand = prepare(Settings(model, max_model_len=2048)).demand()
    return OVERHEAD_MB + (demand.whole * 3 // 2 >> 20)


if __name__ == "__main__":
    main()
