"""One model being served: what every route's handler is given."""

import time
from collections.abc import Mapping
from functools import partial
from importlib.metadata import version

from shunter.backends.precision import precisions
from shunter.chat import validate
from shunter.chat.validation import InputT
from shunter.decisions import open_decider
from shunter.generation import Generator, Job
from shunter.runtime import Runtime
from shunter.server.expert_usage import ExpertLog
from shunter.server.ledger import Ledger
from shunter.server.prometheus import Metrics
from shunter.server.routing import Call
from shunter.server.runs import Courier, Run, new_id


class Service:
    def __init__(self, runtime: Runtime, generator: Generator, name: str | None = None) -> None:
        self.runtime = runtime
        self.engine = runtime.engine
        self.generator = generator
        self.prompter = generator.prompter
        self.profile = generator.profile
        self.name = name or self.profile.served_name or runtime.settings.model
        self.decider = open_decider(runtime, self.name)
        """None unless this is a decision model."""
        self.precisions = precisions(runtime.backend, runtime.model.plan, runtime.settings)
        self.version = version("shunter")
        self.created = int(time.time())
        self.ledger = Ledger()
        self.metrics = Metrics(self.engine, self.name)
        self.runs: dict[str, Run] = {}
        """Those in progress, by their replies' ids."""
        self.experts = ExpertLog(runtime.model.plan)
        self._courier = Courier()
        self._began = time.monotonic()

    @property
    def uptime(self) -> int:
        return int(time.monotonic() - self._began)

    def validate(self, kind: type[InputT], body: Mapping[str, object]) -> InputT:
        return validate(kind, self.profile.clamp(body))

    def start(self, job: Job, call: Call, *, streamed: bool = False, id_: str = "") -> Run:
        """Submits the job, or raises. Whatever is left of it when the call ends is cancelled."""
        id_ = id_ or new_id("chatcmpl-")
        experts = call.held.enter_context(self.experts.following(id_, call.caller.api_key))
        run = Run(id_, job, streamed, self.metrics.token_gap.observe, experts)
        job.submit(self._courier.listener(run))
        self.runs[run.id] = run
        call.held.callback(partial(self._retire, run, call))
        call.report_losses(job.prompts)
        for prompt in job.prompts:
            if prompt.context:
                self.ledger.record_context(prompt.context)
        return run

    def _retire(self, run: Run, call: Call) -> None:
        del self.runs[run.id]
        run.job.cancel()
        usage = run.job.usage()
        self.metrics.record(run)
        self.ledger.record_request(call.route, usage, (time.monotonic() - run.submitted) * 1000)
        # A batch's line in the log has the id and timing of its first item, and the total usage.
        call.notes["id"] = run.id
        if run.first_update:
            call.notes["first_token_ms"] = round((run.first_update - run.submitted) * 1000)
        for name, count in usage._asdict().items():
            call.notes[name] = call.notes.get(name, 0) + count
