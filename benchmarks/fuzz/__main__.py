"""Feeds damaged input to each parser, in a process of its own under a memory cap.

python -m benchmarks.fuzz [--seconds 30] [--seed 0] [TARGET...]
"""

import argparse
import faulthandler
import multiprocessing
import os
import resource
import shutil
import sys
import tempfile
import time
import traceback
from itertools import count
from pathlib import Path
from random import Random

import psutil

from benchmarks.fuzz.targets import TARGETS, warm_up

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=TARGETS, help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=float, default=30, help="of CPU, for each target")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    folder, failed = Path(tempfile.mkdtemp(prefix="shunter-fuzz-")), []
    for name in arguments.targets:
        child = multiprocessing.get_context("fork").Process(
            target=fuzz, args=(name, arguments.seconds, arguments.seed, folder)
        )
        child.start()
        child.join()
        failed += [name] if child.exitcode else []
    if failed:
        sys.exit(f"{', '.join(failed)} crashed or hung. The inputs are in {folder}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
