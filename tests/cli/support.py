"""A `shunter` command that runs to its end."""

import os
import re
import subprocess

from tests.support.server import SHUNTER


def shunter(*arguments, typed="", env=None, prelude=""):
    command = [*SHUNTER[:-1], f"{prelude}\n{SHUNTER[-1]}", *map(str, arguments)]
    environment = os.environ | (env or {})
    return subprocess.run(
        command, input=typed, env=environment, capture_output=True, text=True, timeout=120
    )


def idle_flags(log):
    return set(re.findall(r"(--\S+) has no effect", log))
