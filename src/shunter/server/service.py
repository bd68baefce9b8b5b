"""One model being served: what every route is given."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import Annotated, Any

from fastapi import Depends
from starlette.requests import HTTPConnection

from shunter import environment
from shunter.chat import Prompt, Prompter
from shunter.chat.prompter import LOSSES
from shunter.decisions import Decider
from shunter.embeddings import Embedder, Reranker
from shunter.engine.readouts import Readouts
from shunter.errors import RequestError
from shunter.generation import Generation, Generator, Usage
from shunter.generation.generation import Observer
from shunter.http.calls import Call
from shunter.kv_events.config import EventsConfig
from shunter.protocols import dialect_of
from shunter.protocols.writer import Served
from shunter.runtime import Runtime
from shunter.server.metrics.experts import ExpertLog
from shunter.server.metrics.prometheus import Metrics
from shunter.server.metrics.requests import RequestStats
from shunter.settings import Settings
from shunter.tasks import ModelCard, TextGeneration, served_names


class Service:
    """What a model of any task has."""

    def __init__(
        self, runtime: Runtime, prompter: Prompter, fingerprint: str, name: str | None
    ) -> None:
        self.runtime = runtime
        self.engine = runtime.engine
        self.prompter = prompter
        self.card = runtime.model.card
        self.dialect = dialect_of(self.card)
        self.name, *self.aliases = names_of(self.card, runtime.settings, name)
        self.served = Served(self.name, fingerprint, self.dialect.final_usage)
        self.adapters = runtime.adapters
        self.adapters.serve_as(self.name, *self.aliases)
        self.version = version("shunter")
        self.created = int(time.time())
        self.requests = RequestStats()
        self.metrics = Metrics(self.engine, self.name)
        self.experts = ExpertLog(runtime.model.plan)
        self.running: dict[str, Generation] = {}
        """By their replies' ids."""
        self.kv_events: EventsConfig | None = None
        self._began = time.monotonic()

    @property
    def uptime(self) -> int:
        return int(time.monotonic() - self._began)


class ReadingService(Service):
    """That of a model which generates nothing."""

    def __init__(self, runtime: Runtime, name: str | None = None) -> None:
        # The prompter serves only the routes of the tokenizer.
        rules = TextGeneration(template_is_optional=True)
        prompter = Prompter(runtime.checkpoint.vocabulary(), rules, runtime.engine.context)
        super().__init__(runtime, prompter, runtime.fingerprint, name)

    def record(self, call: Call, tokens: int, seconds: float) -> None:
        usage = Usage(tokens, completion_tokens=0, cached_tokens=0)
        self.requests.record(call.route, usage, seconds * 1000)
        self.metrics.record_reading(tokens, seconds)


class DecisionService(ReadingService):
    def __init__(self, runtime: Runtime, name: str | None = None) -> None:
        super().__init__(runtime, name)
        self.decider = Decider(runtime, self.name, *self.aliases)


class EmbeddingService(ReadingService):
    def __init__(self, runtime: Runtime, name: str | None = None) -> None:
        super().__init__(runtime, name)
        self.embedder = Embedder(runtime, self.prompter.tokenizer)
        self.readouts = Readouts(self.engine, self.engine.full_load)


class RerankingService(ReadingService):
    def __init__(self, runtime: Runtime, name: str | None = None) -> None:
        super().__init__(runtime, name)
        self.reranker = Reranker(runtime, self.prompter.vocabulary, self.prompter.tokenizer)
        self.readouts = Readouts(self.engine, self.engine.full_load)


class TextService(Service):
    def __init__(self, runtime: Runtime, generator: Generator, name: str | None = None) -> None:
        super().__init__(runtime, generator.prompter, generator.fingerprint, name)
        self.generator = generator

    def served_by(self, generation: Generation) -> Served:
        return self.served.adapted(generation.choices[0].request.adapter)

    @contextmanager
    def serving(
        self, generation: Generation, id_: str, call: Call, *, streamed: bool, with_progress: bool
    ) -> Iterator[None]:
        """It runs, can be found by its reply's id, and is counted at the end."""
        if with_progress and not streamed:
            raise RequestError("return_progress needs a stream", param="return_progress")
        with self.experts.following(id_, call.caller.api_key) as experts:
            observer = Observer(self.metrics.token_gap.observe, experts.add)
            with generation.running(observer, streamed=streamed, with_progress=with_progress):
                self.running[id_] = generation
                report_losses(call, generation.prompts)
                try:
                    yield
                finally:
                    del self.running[id_]
                    self._record(generation, id_, call)

    def _record(self, generation: Generation, id_: str, call: Call) -> None:
        usage, began, fields = generation.usage(), generation.submitted_at, call.log_fields
        self.metrics.record(generation)
        self.requests.record(call.route, usage, (time.monotonic() - began) * 1000)
        if context := generation.prompts[0].context:
            self.requests.record_context(context)
        # A batch's line in the log has the id and timing of its first item, and the total usage.
        fields["id"] = id_
        if generation.first_update_at:
            fields["first_token_ms"] = round((generation.first_update_at - began) * 1000)
        for name, count in usage._asdict().items():
            fields[name] = fields.get(name, 0) + count


def names_of(card: ModelCard, settings: Settings, asked: str | None) -> list[str]:
    """A model's id, and then its aliases."""
    listed = asked or environment.variable(dialect_of(card).name_variable) or card.name
    return served_names(listed) or [settings.model]


def report_losses(call: Call, prompts: Iterable[Prompt]) -> None:
    """Puts what will not reach the model in the log, and in a header of the reply."""
    fields = call.log_fields
    for prompt in prompts:
        for name, count in prompt.losses().items():
            fields[name] = fields.get(name, 0) + count
    if losses := [f"{name}={fields[name]}" for name in LOSSES if name in fields]:
        call.headers["x-shunter-shortened"] = ", ".join(losses)


async def _service(connection: HTTPConnection) -> Any:
    return connection.app.state.service


AnyModel = Annotated[Service, Depends(_service)]
TextModel = Annotated[TextService, Depends(_service)]
DecisionModel = Annotated[DecisionService, Depends(_service)]
EmbeddingModel = Annotated[EmbeddingService, Depends(_service)]
RerankingModel = Annotated[RerankingService, Depends(_service)]
