"""`shunter`, for a parent that holds its standard input open. It stops when that parent ends."""

import os
import signal
import sys
import threading

from shunter.cli import main


def _stop_with_parent() -> None:
    """The parent never writes, so the read returns only when its end of the pipe has closed."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    main()
