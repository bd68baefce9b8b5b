"""`shunter chat` in a pipeline and on a terminal, and what a start prints."""

import io
import socket
import subprocess
import sys

import pytest

from shunter.checkpoints.safetensors import read_safetensors
from shunter.cli.terminal import piped
from shunter.cli.terminal.display import printable
from shunter.cli.terminal.partners import remote
from shunter.client import Client
from shunter.errors import ShunterError
from tests.cli.support import shunter
from tests.product.conftest import KEY
from tests.product.terminal import ScriptedServer, Terminal
from tests.support.server import SHUNTER, TINY, wait_for

GREEDY = ("--temp", 0, "-n", 8)


@pytest.fixture(scope="module")
def scripted():
    with ScriptedServer() as server:
        yield server


@pytest.fixture(scope="module")
def shared_terminal(scripted):
    with Terminal("chat", scripted.url) as terminal:
        yield terminal


@pytest.fixture
def terminal(shared_terminal, scripted):
    shared_terminal.enter("/clear")
    scripted.requests.clear()
    return shared_terminal


def reply(server, *texts):
    roles = ("system", "user", "assistant", "user")
    messages = [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]
    body = {"messages": messages, "temperature": 0, "max_tokens": 8}
    answer = server.post("/v1/chat/completions", body, {"X-Api-Key": KEY.encode()})
    return answer.json["choices"][0]["message"]["content"]


@pytest.mark.parametrize("served", [False, True], ids=["a model", "a server"])
def test_piped_lines_and_a_prompt_are_one_message(keyed, served):
    partner = ("chat", keyed.url, "--api-key", KEY) if served else ("run", "-m", TINY)
    flags = *GREEDY, "--system", "Be brief."
    done = shunter(*partner, "the", *flags, "sea", typed="\ufeffthe harbour\r\n/bye\r\nboats\r\n")
    answer = reply(keyed, "Be brief.", "the harbour\n/bye\nboats\n\nthe sea")
    assert (done.returncode, done.stdout) == (0, f"{printable(answer)}\n")
    assert done.stderr.endswith("The answer reached its limit of tokens.\n")


@pytest.mark.parametrize("served", [False, True], ids=["a model", "a server"])
def test_a_chat_says_when_it_is_shortened(keyed, served):
    partner = (keyed.url, "--api-key", KEY) if served else (TINY,)
    done = shunter("chat", *partner, *GREEDY, typed="the boats leave " * 900)
    assert done.stderr.count("too long for the window") == 1
    assert "Messages: 1 cut." in done.stderr


def test_a_pipe_gets_the_answer_unrendered_and_an_idle_input_is_not_waited_for(scripted):
    scripted.answers.append(["# **a**\x1b]0;title\x07\r\x9b2J\tb\n", "é"])
    impatient = "from shunter.cli.terminal import piped; piped.PATIENCE_SECONDS = 0"
    command = [*SHUNTER[:-1], f"{impatient}\n{SHUNTER[-1]}", "chat", scripted.url, "Hi"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, **pipes, encoding="utf-8") as process:
        assert process.wait(60) == 0
        assert process.stdout.read() == "# **a**]0;title2J\tb\né\n"
        assert "the prompt is sent without it" in process.stderr.read()
    assert scripted.texts == ["Hi"]


def pipe_in(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    monkeypatch.setattr(piped, "MAX_BYTES", 100)


@pytest.mark.parametrize(
    ("data", "words", "message"),
    [
        (b"\n    indented\r\n\r\nend\r\n", [], "    indented\n\nend"),
        (b"\xef\xbb\xbf \r\n", [], ""),
        (b"", ["-", "Why?"], "Why?"),
        (b"log", ["Why?", "-"], "log\n\nWhy?"),
    ],
)
def test_input_is_tidied(monkeypatch, data, words, message):
    pipe_in(monkeypatch, data)
    assert piped.single_message(words) == message


@pytest.mark.parametrize(
    ("data", "complaint"),
    [(b"caf\xe9", "see byte 3"), (b"a\0b\0", "a zero byte"), (b"y\n" * 51, "is longer than")],
    ids=["Latin-1", "binary", "endless"],
)
def test_input_that_is_no_text_is_refused(monkeypatch, data, complaint):
    pipe_in(monkeypatch, data)
    with pytest.raises(ShunterError, match=complaint):
        piped.single_message([])


CHAT, EMBEDDER = {"id": "a", "capabilities": ["text"]}, {"id": "e", "capabilities": ["embeddings"]}


@pytest.mark.parametrize(
    ("cards", "wanted", "chosen"),
    [
        ([EMBEDDER, CHAT], None, "a"),
        ([CHAT, CHAT | {"id": "lora", "parent": "a"}], None, "a"),
        ([CHAT, CHAT | {"id": "lora", "parent": "a"}], "lora", "lora"),
        ([CHAT | {"aliases": ["gpt"]}], "gpt", "gpt"),
        ([CHAT, EMBEDDER, {"id": "b"}], None, "give --model one of: a, b"),
        ([CHAT, EMBEDDER], "c", "has no model c. Its text models: a"),
        ([EMBEDDER], None, "has no text model, only e"),
    ],
)
def test_a_model_is_chosen_among_a_servers(scripted, monkeypatch, cards, wanted, chosen):
    monkeypatch.setattr(scripted, "cards", cards)
    if " " in chosen:
        with pytest.raises(ShunterError, match=f"{chosen}$"):
            remote(Client(scripted.url), wanted, {})
    else:
        list(remote(Client(scripted.url), wanted, {})([]))
        assert scripted.requests[-1]["model"] == chosen


def test_a_server_is_asked_to_think_and_its_thought_is_shown_under_either_name(scripted):
    scripted.answers.append([{"reasoning": "First, "}, {"reasoning_content": "then."}, "Yes."])
    done = shunter("run", scripted.url, "--reasoning-effort", "low", "- an item")
    assert (done.stdout, scripted.texts) == ("Yes.\n", ["- an item"])
    assert "First, then." in done.stderr and "no effect" not in done.stderr
    variables = {"enable_thinking": True, "reasoning_effort": "low"}
    assert scripted.requests[-1]["chat_template_kwargs"] == variables


def test_the_key_does_not_follow_a_redirect(scripted):
    with ScriptedServer() as moved:
        moved.redirect = scripted.url
        scripted.keys.clear()
        assert Client(moved.url, "secret").model == "scripted"
    assert (moved.keys, scripted.keys) == (["Bearer secret"], [None])


def test_a_chat_remembers_until_it_is_cleared(terminal, scripted):
    scripted.answers += ["One"], ["Two"]
    terminal.enter("first")
    terminal.enter("second")
    assert scripted.texts == ["first", "One", "second"]
    terminal.enter("/clear")
    terminal.enter("\x1b[A\x1b[A")  # Up, twice.
    assert scripted.texts == ["second"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (['"""one\r', "\r", "  /bye\r", 'two"""'], "one\n\n  /bye\ntwo"),
        (['"""/bye"""'], "/bye"),
        (["\x1b[200~one\r\n\ttwo\r\n\x1b[201~", "three"], "one\n\ttwo\nthree"),
        (["one\r\r\ttwo\rthree"], "one\n\n\ttwo\nthree"),
        (["one\x1b\rtwo"], "one\ntwo"),
        (["/etc/hosts is what?"], "/etc/hosts is what?"),
        (["/tmp is full"], "/tmp is full"),
    ],
    ids=["quotes", "quoted command", "paste", "unmarked paste", "Alt-Enter", "path", "folder"],
)
def test_typing_makes_one_message(terminal, scripted, keys, message):
    for each in keys[:-1]:
        terminal.type(each)
    terminal.enter(keys[-1])
    assert (len(scripted.requests), scripted.texts) == (1, [message])


def test_commands_are_not_sent(terminal, scripted):
    assert "Ctrl-R searches" in terminal.enter("/help")
    assert "/set is not a command" in terminal.enter("/set nothink")
    terminal.enter("  ")
    assert scripted.requests == []


def test_a_turn_that_is_stopped_or_fails_says_what_became_of_it(terminal, scripted):
    scripted.answers += ["So far", scripted.STALL], [scripted.STALL], ["Lost", scripted.FAIL]
    terminal.type("kept\r")
    wait_for(lambda: "So far" in terminal.text)
    assert "The chat keeps your message and the answer so far" in terminal.enter("\x03", end="")
    terminal.type("unanswered\r")
    wait_for(lambda: len(scripted.requests) == 2)
    assert "Your message is left out" in terminal.enter("\x03", end="")
    assert "Lost\nThe engine broke\nThis turn is left out" in terminal.enter("failed")
    terminal.enter("last")
    assert scripted.texts == ["kept", "So far", "last"]


def test_an_answer_taller_than_the_window_is_rendered_once(terminal, scripted):
    words = [f"w{number}" for number in range(600)]
    answer = f"# Title\n\n- **bold**\x1b[2J <div> [a](http://b)\n\n{' '.join(words)}"
    scripted.answers.append([answer[at : at + 7] for at in range(0, len(answer), 7)])
    shown = terminal.enter("go")
    assert shown.split() == [
        ">",
        "go",
        "Title",
        "•",
        "bold[2J",
        "<div>",
        "a",
        "(http://b)",
        *words,
        ">",
    ]


def test_history_is_kept_privately_in_a_file_that_is_named(scripted, monkeypatch, tmp_path):
    monkeypatch.setattr(scripted, "cards", [CHAT, CHAT | {"id": "b"}])
    flags = "--history-file", tmp_path / "history", "--model", "b", "--no-markdown"
    for keys in '"""one\rtwo"""', "\x1b[A\x1b[A":
        scripted.answers.append(["**raw**"])
        with Terminal("run", scripted.url, *flags) as terminal:
            assert "**raw**" in terminal.enter(keys)
            terminal.type("/bye\r")
            assert terminal.wait() == 0
        assert (scripted.requests[-1]["model"], scripted.texts) == ("b", ["one\ntwo"])
    assert (tmp_path / "history").stat().st_mode & 0o777 == 0o600


def test_a_terminal_shows_progress_and_ctrl_c_stops_only_the_answer():
    # Unless it is interrupted, this model takes an hour over each token. It naps, since a signal
    # just before one long sleep would not end it.
    stuck = (
        "import time; from shunter.generation import Choice\n"
        "nap = lambda: [time.sleep(0.05) for _ in range(72000)]\n"
        "Choice.absorb = lambda *_: print('thinking', flush=True) or nap()"
    )
    with Terminal("chat", TINY, prelude=stuck) as terminal:
        assert b"Loading" in terminal.received
        terminal.type("sea\r")
        wait_for(lambda: "thinking" in terminal.text)
        assert "Stopped" in terminal.enter("\x03", end="")
        terminal.type("\x04")
        assert terminal.wait() == 0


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
