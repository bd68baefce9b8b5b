"""`shunter chat`, and what a start prints."""

import os
import pty
import signal
import socket
import subprocess
from contextlib import suppress

import pytest

from shunter.checkpoints.safetensors import read_safetensors
from shunter.cli.commands.chat import _printable
from tests.cli.support import shunter
from tests.product.conftest import KEY
from tests.support.server import SHUNTER, TINY, wait_for

GREEDY = ("--temp", 0, "-n", 8)


@pytest.mark.parametrize("remote", [False, True], ids=["a model", "a server"])
def test_a_chat_remembers_until_it_is_cleared(keyed, remote):
    def reply(*texts):
        roles = ("system", "user", "assistant", "user")
        messages = [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]
        body = {"messages": messages, "temperature": 0, "max_tokens": 8}
        answer = keyed.post("/v1/chat/completions", body, {"X-Api-Key": KEY.encode()})
        return answer.json["choices"][0]["message"]["content"]

    first = reply("Be brief.", "the harbour")
    answers = first, reply("Be brief.", "the harbour", first, "boats"), reply("Be brief.", "boats")
    partner = (keyed.url, "--api-key", KEY) if remote else (TINY,)
    typed = "the harbour\n\nboats\n/clear\nboats\n"
    done = shunter("chat", *partner, *GREEDY, "--system", "Be brief.", typed=typed)
    assert (done.returncode, done.stdout) == (0, "".join(f"{_printable(a)}\n" for a in answers))


@pytest.mark.parametrize("remote", [False, True], ids=["a model", "a server"])
def test_a_chat_says_when_it_is_shortened(keyed, remote):
    partner = (keyed.url, "--api-key", KEY) if remote else (TINY,)
    done = shunter("chat", *partner, *GREEDY, typed="sea\n" + "the boats leave " * 900)
    assert done.stderr.count("too long for the window") == 1
    assert "Messages: 2 dropped, 1 cut." in done.stderr


def test_an_answer_cannot_send_the_terminal_commands():
    assert _printable("a\x1b]0;title\x07\r\x9b2J\tb\né") == "a]0;title2J\tb\né"


def test_a_terminal_shows_progress_and_ctrl_c_stops_only_the_answer():
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    shown = bytearray()

    def screen():
        with suppress(BlockingIOError):
            shown.extend(os.read(ours, 1 << 16))
        return shown

    # Unless it is interrupted, this model takes an hour over each token. It naps, since a signal
    # just before one long sleep would not end it. Tests run in the background inherit SIGINT
    # ignored, which a terminal's user does not.
    stuck = (
        "import signal, time; from shunter.generation import Choice\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "nap = lambda: [time.sleep(0.05) for _ in range(72000)]\n"
        "Choice.absorb = lambda *_: print('thinking', flush=True) or nap()"
    )
    command = [*SHUNTER[:-1], f"{stuck}\n{SHUNTER[-1]}", "chat", TINY]
    environment = os.environ | {"TERM": "xterm"}
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment)
    try:
        wait_for(lambda: b"\n> " in screen())
        assert b"Loading" in shown
        os.write(ours, b"sea\n")
        wait_for(lambda: b"thinking" in screen())
        process.send_signal(signal.SIGINT)
        wait_for(lambda: screen().count(b"\n> ") == 2)
        os.write(ours, b"\x04")
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)


def test_a_start_is_summarised(keyed):
    tensors = len(read_safetensors(TINY / "model.safetensors"))
    counts = keyed.log.partition("Tensors: ")[2].split()
    assert int(counts[0]) + int(counts[2]) == tensors
    for fact in (str(TINY), "quantization none", "1 thread", "window of 2048", keyed.url):
        assert fact in keyed.log


def test_trouble_with_a_server_is_one_line(keyed):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        absent = shunter("chat", f"http://127.0.0.1:{unheard.getsockname()[1]}")
    for done, advice in ((absent, "Connection refused"), (shunter("chat", keyed.url), "--api-key")):
        (line,) = done.stderr.splitlines()
        assert done.returncode == 1 and advice in line


def test_too_little_memory_is_one_line():
    cramped = "from shunter.backends.cpu import host; host.free_memory = lambda: 1 << 20"
    done = shunter("chat", TINY, "--backend", "cpu", prelude=cramped)
    (line,) = (line for line in done.stderr.splitlines() if " INFO " not in line)
    assert done.returncode == 1 and "more memory than is free" in line
