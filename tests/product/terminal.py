"""A command on a pseudo-terminal, seen through an emulator, and a server with set answers."""

import json
import os
import pty
import subprocess
import termios
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyte

from tests.support.server import SHUNTER, wait_for

# Tests that run in the background inherit SIGINT ignored, which a terminal's user does not.
_AS_IN_A_SHELL = """
import fcntl, signal, termios
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
signal.signal(signal.SIGINT, signal.default_int_handler)
"""
_PROMPT_BEGINS = b"\x1b[?2004h"
"""It asks for pastes to be marked."""


class Screen(pyte.Screen):
    """It keeps the rows that scroll out of it."""

    def __init__(self, columns, lines):
        super().__init__(columns, lines)
        self.scrolled = []

    def index(self):
        if self.cursor.y == self.lines - 1:
            self.scrolled.append(self._row(0))
        super().index()

    @property
    def rows(self):
        return self.scrolled + [self._row(y) for y in range(self.lines)]

    def _row(self, y):
        return "".join(self.buffer[y][x].data for x in range(self.columns)).rstrip()


class Terminal:
    """Entering it waits for the first prompt, unless the command has none."""

    def __init__(self, *arguments, prelude="", prompts=True):
        self._ours, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (12, 80))
        os.set_blocking(self._ours, False)
        self._screen, self.received, self._prompts = Screen(80, 12), bytearray(), prompts
        self._screen.write_process_input = lambda text: os.write(self._ours, text.encode())
        self._stream = pyte.ByteStream(self._screen)
        command = [*SHUNTER[:-1], f"{_AS_IN_A_SHELL}{prelude}\n{SHUNTER[-1]}", *map(str, arguments)]
        unsized = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES")}
        self._process = subprocess.Popen(
            command,
            **dict.fromkeys(["stdin", "stdout", "stderr"], theirs),
            env=unsized | {"TERM": "xterm", "PYTHONUTF8": "1"},
            start_new_session=True,
        )
        os.close(theirs)

    def __enter__(self):
        if self._prompts:
            wait_for(lambda: self._is_at_prompt(1))
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        os.close(self._ours)

    @property
    def text(self):
        self._read()
        return "\n".join(self._screen.rows).rstrip()

    def type(self, keys):
        """Returns once they have had an effect."""

        def state():
            return (
                self.text,
                len(self._screen.scrolled) + self._screen.cursor.y,
                self._process.poll(),
            )

        before = state()
        os.write(self._ours, keys.encode())
        wait_for(lambda: state() != before)

    def enter(self, keys, end="\r"):
        """Returns what has been shown from the cursor's row on, once the next prompt is there."""
        self._read()
        first = len(self._screen.scrolled) + self._screen.cursor.y
        prompts = self.received.count(_PROMPT_BEGINS)
        os.write(self._ours, (keys + end).encode())
        wait_for(lambda: self._is_at_prompt(prompts + 1))
        return "\n".join(self._screen.rows[first:]).rstrip()

    def wait(self):
        wait_for(lambda: self._read() or self._process.poll() is not None)
        self._read()
        return self._process.returncode

    def _is_at_prompt(self, count):
        return self.text.endswith("\n>") and self.received.count(_PROMPT_BEGINS) >= count

    def _read(self):
        with suppress(OSError):  # There is nothing more for now, or the command has ended.
            while data := os.read(self._ours, 1 << 16):
                self.received += data
                self._stream.feed(data)


class ScriptedServer(ThreadingHTTPServer):
    STALL, FAIL = object(), object()

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.cards, self.requests = [{"id": "scripted"}], []
        self.keys, self.redirect = [], None
        self.answers = []
        """For the next requests, each as its pieces: texts, or whole deltas."""
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    @property
    def texts(self):
        """Of the latest request."""
        return [message["content"] for message in self.requests[-1]["messages"]]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.keys.append(self.headers["Authorization"])
        if self.server.redirect:
            self.send_response(302)
            self.send_header("Location", self.server.redirect + self.path)
            self.end_headers()
            return
        self._begin()
        self.wfile.write(json.dumps({"data": self.server.cards}).encode())

    def do_POST(self):
        server = self.server
        pieces = server.answers.pop(0) if server.answers else ["Yes."]
        server.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self._begin()
        for piece in pieces:
            if piece is server.STALL:
                with suppress(ConnectionError):
                    self.rfile.read()  # Until the client hangs up.
                return
            delta = piece if isinstance(piece, dict) else {"content": piece}
            event = {"choices": [{"delta": delta}]}
            if piece is server.FAIL:
                event = {"error": {"message": "The engine broke"}}
            self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
        with suppress(ConnectionError):
            self.wfile.write(b"data: [DONE]\n\n")

    def _begin(self):
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass
