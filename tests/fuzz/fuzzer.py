"""Feeds damaged input to one parser. It caps its own memory, so it needs a process of its own."""

import faulthandler
import os
import resource
import shutil
import sys
import time
import traceback
from itertools import count
from pathlib import Path
from random import Random

import psutil

from tests.fuzz.targets import TARGETS, warm_up

MEMORY_CAP_BYTES = 1 << 30
"""Address space that the parser may add."""
HANG_SECONDS = 10


def fuzz(name: str, seconds: float, seed: int, folder: Path) -> None:
    warm_up(name)
    cap = psutil.Process().memory_info().vms + MEMORY_CAP_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    faulthandler.enable()
    case, crashes = folder / name, set()
    deadline = time.process_time() + seconds
    for tried in count(1):
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        try:
            TARGETS[name](Random(f"{seed}/{tried}"), case)
        except BaseException as error:  # A panic in a Rust library is not an `Exception`.
            if (place := traceback.extract_tb(error.__traceback__)[-1][:2]) not in crashes:
                crashes.add(place)
                traceback.print_exc(-3)
                print("Its input:", shutil.copy(case, f"{case}-{tried}"), file=sys.stderr)
        if time.process_time() > deadline:
            break
    print(f"{name:12}{tried:8,} inputs, {len(crashes)} crashes", flush=True)
    os._exit(bool(crashes))  # Without waiting for any engine's thread.


if __name__ == "__main__":
    name, seconds, seed, folder = sys.argv[1:]
    fuzz(name, float(seconds), int(seed), Path(folder))
