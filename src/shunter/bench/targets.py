"""What can be measured: an engine in this process, or any OpenAI-compatible server."""

import random
import threading
import time

from shunter.bench.workloads import SAMPLING, Reply
from shunter.client import Client
from shunter.engine import Engine, Request, Update
from shunter.errors import EngineError, ShunterError
from shunter.sampling import Sampling

# Each is one token, after a space, in the usual vocabularies.
WORDS = (  # noqa: SIM905
    "river house light paper table music field stone green small early often under money north "
    "train garden letter window market winter doctor island forest answer morning kitchen"
).split()


class EngineTarget:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def complete(self, rng: random.Random, prompt_tokens: int, tokens: int) -> Reply:
        length = max(1, min(prompt_tokens, self._engine.context - tokens))
        prompt = rng.choices(range(self._engine.vocab_size), k=length)
        sampling = Sampling.model_validate(SAMPLING)
        arrivals: list[float] = []
        errors: list[str | None] = []
        done = threading.Event()

        def listen(update: Update) -> None:
            arrivals.append(time.perf_counter())
            if update.finish:
                errors.append(update.error)
                done.set()

        sent = time.perf_counter()
        self._engine.submit([Request(prompt, tokens, sampling, rng.getrandbits(32))], listen)
        done.wait()
        if errors[0]:
            raise EngineError(errors[0])
        return Reply(sent, arrivals[0], arrivals[-1], length, tokens)


class ServerTarget:
    def __init__(self, url: str, api_key: str | None = None, model: str | None = None) -> None:
        self._client = Client(url, api_key)
        self._model = model or self._client.model

    def complete(self, rng: random.Random, prompt_tokens: int, tokens: int) -> Reply:
        body = {
            "model": self._model,
            "prompt": " ".join(rng.choices(WORDS, k=prompt_tokens)),
            "max_tokens": tokens,
            "ignore_eos": True,
            "stream_options": {"include_usage": True},
            **SAMPLING,
        }
        arrivals: list[float] = []
        usage: dict[str, int] = {}
        sent = time.perf_counter()
        for event in self._client.events("/v1/completions", body):
            usage = event.get("usage") or usage
            arrivals += [time.perf_counter()] if event.get("choices") else []
        if usage.get("completion_tokens") != tokens:
            raise ShunterError(f"{self._client.url} did not generate the {tokens} tokens asked for")
        if len(arrivals) < min(tokens, 2):
            raise ShunterError(f"{self._client.url} does not stream, so tokens cannot be timed")
        return Reply(sent, arrivals[0], arrivals[-1], usage["prompt_tokens"], tokens)
