"""`shunter`, for a parent that holds its standard input open. It stops when that closes.

Each line there is JSON: first the arguments, and then limits on the number of compute threads.
"""

import importlib
import io
import json
import os
import signal
import threading

from shunter.backends.cpu import host
from shunter.cli import main


def _obey(orders: io.FileIO) -> None:
    for line in orders:
        host.limit_threads(json.loads(line))
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    importlib.import_module("shunter.cli.commands.serve")
    # A buffered reader's lock, held by that thread, would abort the interpreter as it ends.
    orders = io.FileIO(0, closefd=False)
    if arguments := orders.readline():
        threading.Thread(target=_obey, args=[orders], daemon=True).start()
        main(json.loads(arguments))
