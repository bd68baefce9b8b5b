"""Tries a grammar in another process before this one compiles it.

llguidance cannot be interrupted, and its own limits leave gaps: 4 kB of references that double
each other take all the memory there is. A process can be given limits, and can be ended.
"""

import atexit
import json
import os
import selectors
import sys
from collections.abc import Mapping
from contextlib import suppress
from subprocess import DEVNULL, PIPE, Popen

from shunter import environment
from shunter.chat.markup.allowance import Allowance, too_costly
from shunter.errors import EngineError
from shunter.generation import matchers

_POLL_SECONDS = 0.05
_RETIRING_SECONDS = 0.25
"""A process that has worked this long on one grammar would keep the memory that it took."""


class _Process:
    """It ends when its input does, so it never outlives this one by more than a trial."""

    def __init__(self) -> None:
        self._process = Popen(
            [sys.executable, "-P", matchers.__file__],
            stdin=PIPE,
            stdout=PIPE,
            stderr=DEVNULL,
            env=environment.for_child(PYTHONPATH=os.pathsep.join(sys.path)),
            start_new_session=True,  # Ctrl-C must not fail the requests that are finishing.
        )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, question: str, allowance: Allowance) -> tuple[float, str]:
        process = self._process
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            process.stdin.write(question.encode())
            process.stdin.flush()
        with selectors.DefaultSelector() as selector:
            selector.register(process.stdout, selectors.EVENT_READ)
            while not selector.select(_POLL_SECONDS):
                allowance.check()
        if answer := process.stdout.readline():
            seconds, reason = json.loads(answer)
            return seconds, reason
        if process.wait() < 0:
            raise too_costly()
        raise EngineError(f"The process that tries grammars ended with status {process.returncode}")

    def close(self) -> None:
        with suppress(BrokenPipeError), self._process:
            self._process.kill()


_idle: list[_Process] = []


class Trials:
    """Safe to share between threads."""

    def __init__(self, size: int, special_tokens: Mapping[str, int]) -> None:
        special = {spelling: token for spelling, token in special_tokens.items() if token < size}
        self._vocabulary = json.dumps([size, special])

    def fault(self, source: str, allowance: Allowance) -> str:
        """Why a grammar does not compile, or nothing. `RequestError` if it costs too much."""
        question = f"{self._vocabulary}\n{json.dumps([allowance.check(), source])}\n"
        process = _take()
        try:
            seconds, reason = process.ask(question, allowance)
        except BaseException:
            process.close()
            raise
        if seconds > _RETIRING_SECONDS:
            process.close()
        else:
            _idle.append(process)
        allowance.charge(seconds)
        return reason


def _take() -> _Process:
    with suppress(IndexError):
        while not (process := _idle.pop()).alive:
            process.close()
        return process
    return _Process()


@atexit.register
def _close_idle() -> None:
    while _idle:
        _idle.pop().close()


os.register_at_fork(after_in_child=_idle.clear)  # Two writers would mix their questions.
