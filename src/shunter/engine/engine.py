"""The engine's thread, and the thread-safe face that it shows to everybody else."""

import atexit
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue

from shunter.backends.base import Program
from shunter.backends.limits import Limits
from shunter.engine import sequence
from shunter.engine.cache.disk import Store
from shunter.engine.reports import CacheListener, EngineStats
from shunter.engine.request import Finish, Listener, ProgressListener, Request, Update
from shunter.engine.speculation import Proposer
from shunter.engine.stepper import Stepper
from shunter.engine.validation import validate
from shunter.errors import EngineError, OverloadedError
from shunter.plan import Plan

log = logging.getLogger(__name__)


class Engine:
    """Only its own thread changes the scheduler. Other threads post commands, run between steps."""

    def __init__(
        self,
        plan: Plan,
        program: Program,
        limits: Limits,
        proposers: Sequence[Proposer] = (),
        store: Store | None = None,
    ) -> None:
        """The `limits` are final, and must be within what the program holds."""
        self.limits = limits
        self.context = limits.context
        self.slides = limits.slides
        self.full_load = limits.sequences + min(limits.sequences, limits.queue // 2)
        """So many sequences in hand keep the batch full, and leave room in the queue for others."""
        self.speculates = bool(proposers)
        self.vocab_size = plan.vocab_size
        self.failure: str | None = None
        """Why the engine has stopped, if it has."""

        self._plan = plan
        self._program = program
        self._masker = ThreadPoolExecutor(1, "shunter-masks")
        self._stepper = Stepper(plan, program, limits, self._masker, proposers, store)
        self._commands: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._cache_listeners: list[CacheListener] = []
        self._submit_lock = threading.Lock()
        """Held to post a command that must be answered, and to stop taking them."""
        self._submitted = 0
        self._thread = threading.Thread(target=self._run, name="shunter-engine", daemon=True)
        self._thread.start()
        # A thread that is still in native code when the interpreter ends aborts the process.
        atexit.register(self.close)

    def check(self, request: Request) -> None:
        """Raises `RequestError` if `submit` would."""
        validate(request, self.limits, self._plan)

    def submit(
        self,
        requests: Sequence[Request],
        listener: Listener,
        on_progress: ProgressListener | None = None,
    ) -> None:
        """Queues all of the requests or, by raising, none."""
        for request in requests:
            self.check(request)
        sequences = [sequence.Sequence(request, listener, on_progress) for request in requests]
        with self._submit_lock:
            if self.failure:
                raise EngineError(self.failure)
            live = self._submitted - self._stepper.totals.finished
            # An idle engine takes any call, so that a large one is not refused for ever.
            if live and live + len(requests) > self.limits.sequences + self.limits.queue:
                raise OverloadedError
            self._submitted += len(requests)
            self._commands.put(partial(self._stepper.add, sequences))

    def complete(self, requests: Sequence[Request]) -> list[Update]:
        """Runs the requests to their ends, and merges each one's updates."""
        updates: SimpleQueue[Update] = SimpleQueue()
        self.submit(requests, updates.put)
        received: dict[Request, list[Update]] = {request: [] for request in requests}
        unfinished = len(requests)
        try:
            while unfinished:
                update = updates.get()
                received[update.request].append(update)
                unfinished -= update.finish is not None
        except KeyboardInterrupt:
            for request in requests:
                self.cancel(request)
            raise
        return [
            replace(
                parts[-1],
                tokens=[token for part in parts for token in part.tokens],
                logprobs=[entry for part in parts for entry in part.logprobs],
                prompt_logprobs=parts[0].prompt_logprobs,
            )
            for parts in received.values()
        ]

    def cancel(self, request: Request) -> None:
        self._commands.put(partial(self._stepper.end, request, Finish.CANCELLED))
        self._stepper.interrupt(request)

    def purge_cache(self) -> Future[int]:
        """Empties the prefix cache, on disk too. The result counts the blocks in memory."""
        purged: Future[int] = Future()
        purged.set_running_or_notify_cancel()
        with self._submit_lock:
            if self.failure:
                raise EngineError(self.failure)
            self._commands.put(partial(self._purge, purged))
        return purged

    def subscribe(self, listener: CacheListener) -> None:
        self._cache_listeners.append(listener)

    def stats(self) -> EngineStats:
        """Never waits for a step, so its counts may be from either side of one."""
        stats = self._stepper.stats()
        return replace(stats, waiting=max(0, self._submitted - stats.finished - stats.running))

    def close(self) -> None:
        """Ends whatever is still running with an error, finishes writing, and frees the model."""
        atexit.unregister(self.close)
        self._commands.put(partial(self._shut, "The engine has been closed."))
        self._stepper.interrupt_all()
        self._thread.join()

    def _purge(self, purged: Future[int]) -> None:
        count, disk = self._stepper.purge(), self._stepper.cache.disk

        def finish(cleared: Future[None]) -> None:
            if error := cleared.exception():
                purged.set_exception(EngineError(f"The cache on disk was not emptied: {error}"))
            else:
                purged.set_result(count)

        if disk:
            disk.purge().add_done_callback(finish)
        else:
            purged.set_result(count)

    def _shut(self, reason: str) -> None:
        with self._submit_lock:
            self.failure = self.failure or reason

    def _announce_cache_events(self) -> None:
        event_log = self._stepper.cache.events
        events, event_log.pending = event_log.pending, []
        for listener in self._cache_listeners:
            try:
                listener(events)
            except Exception:  # Events are hints for a router. No answer depends on them.
                log.exception("A cache listener failed")

    def _next_command(self) -> Callable[[], object]:
        """An idle engine has a streamed model's files checked, so that its health is true."""
        try:
            return self._commands.get(timeout=1 if self._program.streams_experts else None)
        except Empty:
            return partial(self._program.run, [])

    def _run(self) -> None:
        stepper, sound = self._stepper, True
        try:
            while not self.failure:
                if stepper.busy and self._commands.empty():
                    stepper.step()
                else:
                    self._next_command()()
                if stepper.cache.events.pending:
                    self._announce_cache_events()
        except Exception as error:  # A bug, or the device: nothing more can be trusted.
            log.exception("The engine failed")
            self._shut(f"The engine failed: {error}")
            sound = False
        while not self._commands.empty():
            self._commands.get()()
        for request in list(stepper.sequences):
            stepper.end(request, Finish.ERROR, self.failure)
        if stepper.cache.disk:
            stepper.cache.disk.close(flush=sound)
        self._masker.shutdown()
        for proposer in stepper.speculator.proposers:
            proposer.close()
        self._program.close()
