"""Killed writers, damaged files and full disks change no answer, and the server goes on."""

import os
import random
import shutil
import signal
import subprocess
import sys

import pytest

from tests.disk.support import (
    KINDS,
    MODELS,
    ask,
    bits,
    cached_tokens,
    entries,
    opened,
    request,
    text,
    uncached,
    written,
)
from tests.support import server as servers
from tests.support.server import serve, wait_for

PROMPT = text(200)


def flip(file, rng):
    data = bytearray(file.read_bytes())
    data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    file.write_bytes(data)


def put_another_in_its_place(file, rng):
    alike = [each for each in file.parent.glob("*.state") if each != file]
    shutil.copy(min(alike, key=lambda each: abs(each.stat().st_size - file.stat().st_size)), file)


DAMAGE = [
    flip,
    put_another_in_its_place,
    lambda file, rng: os.truncate(file, rng.randrange(file.stat().st_size)),
    lambda file, rng: os.truncate(file, 0),
    lambda file, rng: os.truncate(file, file.stat().st_size + 1),
    lambda file, rng: file.write_bytes(bytes(file.stat().st_size)),
    lambda file, rng: file.unlink(),
]


@pytest.mark.parametrize("model", KINDS)
def test_any_damaged_entry_is_a_miss_and_is_then_repaired(model, tmp_path):
    prompt, rng = PROMPT[:70], random.Random(0)
    with opened(model, tmp_path) as engine:
        ask(engine, prompt)
    whole = {file: file.read_bytes() for file in entries(tmp_path)}
    hits = []
    for index in range(max(len(whole), len(DAMAGE))):
        DAMAGE[index % len(DAMAGE)]([*whole][index % len(whole)], rng)
        hits.append(cached_tokens(model, tmp_path, prompt))
        assert cached_tokens(model, tmp_path, prompt) == 64
        for file, data in whole.items():
            file.write_bytes(data)
    assert sum(hit < 64 for hit in hits) >= 4


def test_a_damaged_index_loses_no_entry_and_still_keeps_the_bound(tmp_path):
    index, rng = tmp_path / "shunter-prefixes/index-1.sqlite", random.Random(0)
    prompts = [text(40, seed) for seed in range(len(DAMAGE))]
    with opened("dense", tmp_path) as engine:
        ask(engine, PROMPT)
        for damage, prompt in zip(DAMAGE, prompts, strict=True):
            written(engine)
            damage(index, rng)
            ask(engine, prompt)
        assert written(engine)["write_errors"] == 0
    with opened("dense", tmp_path) as engine:
        assert [ask(engine, prompt).cached_tokens for prompt in prompts] == [32] * len(prompts)


def test_the_folder_can_be_deleted_under_a_running_engine(tmp_path):
    with opened("dense", tmp_path / "cache") as engine:
        ask(engine, text(40, seed=1))
        written(engine)
        shutil.rmtree(tmp_path / "cache")
        assert bits(ask(engine, PROMPT)) == uncached("dense", PROMPT)
    assert cached_tokens("dense", tmp_path / "cache", PROMPT) == 192


def complete(server, prompt):
    """Through the socket. The answer must be that of an engine without a cache."""
    body = {"prompt": prompt, "max_tokens": 6, "temperature": 0.8, "seed": 0, "logprobs": 2}
    reply = server.post("/v1/completions", body | {"ignore_eos": True}).json
    expected = [score.chosen for score in uncached("hybrid", prompt)[1]]
    assert reply["choices"][0]["logprobs"]["token_logprobs"] == expected
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def metric(server, name):
    lines = server.get("/metrics").text.splitlines()
    return next(float(x.split()[-1]) for x in lines if x.startswith(f"shunter:disk_cache_{name}"))


def settle(server):
    wait_for(lambda: metric(server, "pending_entries") == 0)


DIES_IN_MID_FILE = """
import os, pathlib, signal
replace, files = pathlib.Path.replace, iter(range(10**6))
def dying(file, target):
    if file.name == "unfinished.state" and next(files) == 20:
        os.truncate(file, 100)
        os.kill(os.getpid(), signal.SIGKILL)
    return replace(file, target)
pathlib.Path.replace = dying
"""
SLOW_DISK = """
import time
from shunter.engine.cache.disk import Folder
write = Folder.write
Folder.write = lambda *given: time.sleep(0.2) or write(*given)
"""


def test_a_server_outlives_a_killed_writer_and_ctrl_c_flushes(tmp_path):
    second, third = text(200, seed=1), text(200, seed=2)
    start = ("--backend", "cpu", "--threads", "1")
    with (
        serve(MODELS["hybrid"], *start, "--cache-dir", tmp_path, prelude=DIES_IN_MID_FILE) as dying,
        serve(
            MODELS["hybrid"], *start, env={"SHUNTER_CACHE_DIR": str(tmp_path)}, prelude=SLOW_DISK
        ) as other,
    ):
        assert complete(dying, PROMPT) == 0
        settle(dying)
        with dying.send("POST", "/v1/completions", {"prompt": second, "max_tokens": 1}).sock:
            assert dying.process.wait(60) == -signal.SIGKILL
        assert (tmp_path / "shunter-prefixes/unfinished.state").exists()

        assert [complete(other, prompt) for prompt in (PROMPT, second)] == [192, 0]
        assert other.post("/v1/cache/purge").status == 200
        assert entries(tmp_path) == []

        assert complete(other, third) == 0
        other.process.send_signal(signal.SIGINT)
        other.process.wait(60)
    assert cached_tokens("hybrid", tmp_path, third) == 192


def test_a_script_that_never_closes_its_model_still_leaves_its_prompt(tmp_path):
    script = f"""{SLOW_DISK}
from pathlib import Path
from shunter import LLM, SamplingParams
llm = LLM({str(MODELS["hybrid"])!r}, cache_dir=Path({str(tmp_path)!r}), backend="cpu")
llm.generate([{PROMPT}], SamplingParams(max_tokens=1))
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
    assert cached_tokens("hybrid", tmp_path, PROMPT) == 192


def test_a_disk_that_fills_up_stops_only_the_writing(tmp_path, monkeypatch):
    """The server gets a small file system of its own, which the test reaches through /proc."""
    mounted = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        f'mount -t tmpfs -o size=1m t {tmp_path} && exec "$@"',
        "-",
    ]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"]).returncode:
        pytest.skip("needs user and mount namespaces")
    monkeypatch.setattr(servers, "SHUNTER", [*mounted, *servers.SHUNTER])
    # It is told of free space that is gone by the time that it writes.
    misled = "import shutil; usage = shutil.disk_usage('/'); shutil.disk_usage = lambda _: usage"
    with serve(
        MODELS["hybrid"], "--backend", "cpu", "--cache-dir", tmp_path, prelude=misled
    ) as server:
        filler = f"/proc/{server.process.pid}/root{tmp_path}/filler"
        complete(server, PROMPT)
        settle(server)
        with pytest.raises(OSError, match="No space left"), open(filler, "wb") as file:  # noqa: PTH123
            file.write(bytes(1 << 20))
        for seed in 1, 2:
            complete(server, text(200, seed))
            settle(server)
        assert metric(server, "write_errors") >= 2
        assert server.log.count("Cannot write the prefix cache") == 1

        os.truncate(filler, 0)
        before = metric(server, "written_bytes")
        assert complete(server, text(200, seed=2)) == 192
        wait_for(lambda: metric(server, "written_bytes") > before)


def test_a_request_that_is_pre_empted_after_a_purge_leaves_nothing(tmp_path):
    purges, finished = [], []

    def listen(update):
        if not purges:
            purges.append(engine.purge_cache())
        finished.extend([update] * bool(update.finish))

    with opened("dense", tmp_path, max_kv_blocks=13) as engine:
        engine.submit([request(text(80, seed), 100) for seed in range(2)], listen)
        wait_for(lambda: len(finished) == 2)
        assert engine.stats().preempted
    assert entries(tmp_path) == []
