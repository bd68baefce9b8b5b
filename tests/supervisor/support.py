"""A real `shunter serve` with several models, and a look at its processes."""

import json
import os
import subprocess
from contextlib import contextmanager

from tests.support.server import launch, wait_for


@contextmanager
def several(folder, config, *flags, **options):
    (path := folder / "shunter.yaml").write_text(json.dumps(config, default=str))
    with launch("serve", "--config", path, "--port", 0, *flags, **options) as server:
        yield server


def statuses(server, headers=None):
    return {card["id"]: card["status"] for card in server.get("/v1/models", headers).json["data"]}


def state(server, model, headers=None):
    return statuses(server, headers)[model]["value"]


def wait_until(server, model, value, headers=None):
    wait_for(lambda: state(server, model, headers) == value)


def family(server):
    """The kilobytes in memory of the server and of each of its children, by process id."""
    table = subprocess.check_output(["ps", "-Ao", "pid=,ppid=,rss="], text=True)
    rows = (map(int, line.split()) for line in table.splitlines())
    return {pid: rss for pid, parent, rss in rows if server.process.pid in (pid, parent)}


def is_running(pid):
    """An orphan that has ended can wait long for a container's first process to collect it."""
    found = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return found.stdout.strip()[:1] not in ("", "Z")


def signal_model(server, model, number, headers=None):
    os.kill(statuses(server, headers)[model]["pid"], number)
