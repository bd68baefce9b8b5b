"""`shunter deploy` on a Ray cluster of two local nodes.

The scenario runs as a script in namespaces of its own. It has no network but loopback, and none of
Ray's many processes can outlive it.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.router.support import chat, metric, statuses, wait_for_events
from tests.support.server import SHUNTER, TINY, Server, wait_for

pytestmark = pytest.mark.cluster

PORT = 8001
ISOLATED = "unshare --user --map-root-user --net --uts --pid --fork --kill-child --mount-proc"
STAY_LOCAL = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Without this, Ray finds its own address by routing towards a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "HF_HUB_OFFLINE": "1",
}


def test_ray_serves_the_openai_client_replaces_a_killed_replica_and_scales_up():
    with TemporaryDirectory() as home:
        # Without this file, Ray asks cloud metadata services where it is, even with statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        subprocess.run(
            [*ISOLATED.split(), sys.executable, "-m", "tests.router.test_ray"],
            cwd=Path(__file__).parents[2],
            env=os.environ | STAY_LOCAL | {"HOME": home, "RAY_TMPDIR": home},
            check=True,
            timeout=600,
        )


def scenario():
    import ray
    from ray import serve
    from ray.cluster_utils import Cluster

    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    socket.sethostname("localhost")  # Ray looks the name up.
    cluster = Cluster()
    node = {"node_ip_address": "127.0.0.1", "object_store_memory": 100 << 20}
    cluster.add_node(num_cpus=1, include_dashboard=False, **node)
    cluster.add_node(num_cpus=2, **node)
    flags = ["--address", cluster.address, "--replicas", "2", "--max-replicas", "3"]
    flags += ["--target-requests", "2", "--", "--served-model-name", "wagon"]
    subprocess.run([*SHUNTER, "deploy", TINY, *flags], check=True)
    ray.init(cluster.address, log_to_driver=False)
    router = Server(None, PORT, None)

    def replicas():
        details = serve.context._get_global_client().get_serve_details()
        found = details["applications"]["shunter"]["deployments"]["engine"]["replicas"]
        return [each for each in found if each["state"] == "RUNNING"]

    def healthy():
        return {url for url, each in statuses(router).items() if each["healthy"]}

    def answer(request, begun=lambda: None):
        text = []
        for chunk in router.openai.chat.completions.create(**request, stream=True):
            text.append(chunk.choices[0].delta.content or "")
            if len(text) == 10:
                begun()
        return "".join(text)

    wait_for(lambda: len(healthy()) == 2)
    wait_for_events(router)
    assert {each["tokenizer"] for each in statuses(router).values()} == {"verified"}
    request = chat("The wagons are waiting at the signal. " * 4, model="wagon", seed=1)
    _, again = (router.openai.chat.completions.create(**request) for _ in range(2))
    assert again.usage.prompt_tokens_details.cached_tokens > 0

    before = healthy()
    long = request | {"max_tokens": 1500, "extra_body": {"ignore_eos": True}}
    expected = answer(long)
    pids = [each["pid"] for each in replicas()]
    assert answer(long, lambda: os.kill(pids[0], signal.SIGKILL)) == expected
    wait_for(lambda: len(healthy()) == 2 and healthy() != before, seconds=90)
    assert pids[0] not in [each["pid"] for each in replicas()]
    assert answer(long) == expected
    print("Replaced", before - healthy(), "by", healthy() - before)
    assert not metric(router, "shunter_router_failovers_total", outcome="lost")

    scaled = threading.Event()

    def load():
        while not scaled.is_set():
            router.openai.chat.completions.create(**long)

    with ThreadPoolExecutor(8) as clients:
        loads = [clients.submit(load) for _ in range(8)]
        try:
            wait_for(lambda: len(healthy()) == 3, seconds=120)
        finally:
            scaled.set()
    assert not any(each.exception() for each in loads)
    assert len({each["node_id"] for each in replicas()}) == 2


if __name__ == "__main__":
    scenario()
