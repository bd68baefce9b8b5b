"""Runs inside the soaked server, to do on a signal what no request can."""

import asyncio
import gc
import json
import signal

from shunter.backends.cpu.program import CpuProgram


def install() -> None:
    signal.signal(signal.SIGUSR1, _print_census)
    signal.signal(signal.SIGUSR2, _break_engine)


def _print_census(*_: object) -> None:
    gc.collect()
    census = {"tasks": len(asyncio.all_tasks()), "objects": len(gc.get_objects())}
    print("census", json.dumps(census), flush=True)


def _break_engine(*_: object) -> None:
    def fail(*_: object) -> None:
        raise OSError("the soak broke the back end")

    CpuProgram.run = fail
