"""What can be measured: an engine in this process, or any OpenAI-compatible server."""

import json
import random
import threading
import time
import urllib.error
import urllib.request
from http.client import HTTPResponse

from shunter.backends.step import Sampling
from shunter.bench.workloads import SAMPLING, Reply
from shunter.engine import Engine, Request, Update
from shunter.errors import EngineError, ShunterError

# Each is one token, after a space, in the usual vocabularies.
WORDS = (  # noqa: SIM905
    "river house light paper table music field stone green small early often under money north "
    "train garden letter window market winter doctor island forest answer morning kitchen"
).split()
TIMEOUT_SECONDS = 600


class EngineTarget:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def complete(self, rng: random.Random, prompt_tokens: int, tokens: int) -> Reply:
        length = max(1, min(prompt_tokens, self._engine.context - tokens))
        prompt = rng.choices(range(self._engine.vocab_size), k=length)
        sampling = Sampling(SAMPLING["temperature"], int(SAMPLING["top_k"]), SAMPLING["top_p"])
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
    def __init__(self, url: str, api_key: str | None = None) -> None:
        self._url = url.rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        with self._call("/v1/models") as response:
            self._model = json.load(response)["data"][0]["id"]

    def complete(self, rng: random.Random, prompt_tokens: int, tokens: int) -> Reply:
        body = {
            "model": self._model,
            "prompt": " ".join(rng.choices(WORDS, k=prompt_tokens)),
            "max_tokens": tokens,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
            **SAMPLING,
        }
        arrivals: list[float] = []
        usage: dict[str, int] = {}
        sent = time.perf_counter()
        with self._call("/v1/completions", json.dumps(body).encode()) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    event = json.loads(line.removeprefix(b"data: "))
                    usage = event.get("usage") or usage
                    arrivals += [time.perf_counter()] if event.get("choices") else []
        if usage.get("completion_tokens") != tokens:
            raise ShunterError(f"{self._url} did not generate the {tokens} tokens asked for")
        return Reply(sent, arrivals[0], arrivals[-1], usage["prompt_tokens"], tokens)

    def _call(self, path: str, body: bytes | None = None) -> HTTPResponse:
        try:
            request = urllib.request.Request(self._url + path, body, self._headers)
            response: HTTPResponse = urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS)
        except urllib.error.HTTPError as error:
            detail = error.read(300).decode(errors="replace")
            raise ShunterError(f"{self._url}{path} answered {error.code}: {detail}") from None
        except (OSError, ValueError) as error:
            raise ShunterError(f"cannot reach {self._url}: {error}") from None
        return response
