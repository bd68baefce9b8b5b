"""`shunter batch` as a process, which can be killed."""

import re
import signal
import subprocess

from tests.batches.support import CHAT, RAW, jsonl, read, request
from tests.cli.support import shunter
from tests.support.server import SHUNTER, TINY, serve, wait_for

_VARYING = ("id", "created", "created_at", "engine_metrics", "timings", "cached_tokens")


def lasting(value):
    if isinstance(value, dict):
        return {key: lasting(item) for key, item in value.items() if key not in _VARYING}
    return list(map(lasting, value)) if isinstance(value, list) else value


def test_a_line_gets_what_the_server_gives_for_its_body(tmp_path):
    from openai.types.chat import ChatCompletion

    messages = [{"role": "user", "content": "Where is the sea?"}]
    lines = [
        request("chat", CHAT, messages=messages, seed=1, n=2, logprobs=True),
        request("raw", RAW, prompt=["d", "sea"], seed=2, echo=True, logprobs=20, max_tokens=200),
        request("response", "/v1/responses", input="Hello", seed=3),
        request("message", "/v1/messages", messages=messages, seed=4, max_tokens=9),
        request("refused", CHAT, messages=messages, best_of=2),
    ]
    source, out, flags = tmp_path / "in", tmp_path / "out", ("-n", 7, "--served-model-name", "m")
    source.write_text(jsonl(lines))
    done = shunter("batch", TINY, source, out, *flags)
    assert (done.returncode, done.stdout) == (3, "")
    assert "Line 5: best_of" in done.stderr and "\x1b" not in done.stderr
    assert done.stderr.endswith("Finished 5 lines: 4 answered, 1 failed\n")

    with serve(TINY, *flags) as server:
        for line, record in zip(lines, read(out), strict=True):
            answer, response = server.post(line["url"], line["body"]), record["response"]
            assert response["status_code"] == answer.status
            assert lasting(response["body"]) == lasting(answer.json)
    ChatCompletion.model_validate(read(out)[0]["response"]["body"])


def test_a_full_disk_ctrl_c_and_a_kill_lose_and_repeat_nothing(tmp_path):
    source, out, count = tmp_path / "in", tmp_path / "out", 400
    source.write_text(jsonl(request(number) for number in range(count)))
    arguments = ["batch", str(TINY), str(source), str(out), "--max-batch-size", "1"]
    written = b""

    def grown():
        """The number of whole lines, which must begin with those that were there before."""
        nonlocal written
        before, written = written, b"".join(out.read_bytes().rpartition(b"\n")[:2])
        assert written.startswith(before) and written != before
        return written.count(b"\n")

    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))"
    full = shunter(*arguments, prelude=limit)
    assert full.returncode == 1 and full.stderr.endswith(f"write to {out}: File too large\n")
    assert f"Stopped with {grown()} of {count} lines answered" in full.stderr
    assert out.read_bytes() == written

    prelude = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    command = [*SHUNTER[:-1], f"{prelude}\n{SHUNTER[-1]}", *arguments]
    for stop, status in (signal.SIGINT, 130), (signal.SIGKILL, -9):
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            wait_for(lambda: out.stat().st_size > len(written) + 5000)
            process.send_signal(stop)
            log = process.communicate(timeout=60)[1]
        assert process.returncode == status and "Traceback" not in log
        kept = grown()
        assert stop == signal.SIGKILL or f"Stopped with {kept} of" in log

    done = shunter(*arguments, prelude="from shunter import progress; progress.LINE_SECONDS = 0.02")
    assert done.returncode == 0 and f"400 answered ({kept} in earlier runs)" in done.stderr
    assert re.search(r"^Requests: \d+ of 400$", done.stderr, re.M)
    assert [record["custom_id"] for record in read(out)] == list(range(count))
    assert set(written.splitlines()) <= set(out.read_bytes().splitlines())


def test_a_wrong_file_is_refused_before_the_model_is_looked_for(tmp_path):
    done = shunter("batch", "no/such/model", "/dev/stdin", tmp_path / "out", typed="prompt,id\n")
    assert done.returncode == 1 and done.stderr.startswith("shunter: /dev/stdin is not a batch")
