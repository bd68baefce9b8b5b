"""A host of images on loopback, which notes what it is asked for."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from tests.vision.drawings import noise, saved

FILE = saved(noise(60, 60))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.headers["Host"], self.path))
        with suppress(ConnectionError):
            self._answer(*self.path.partition("?")[::2])

    def _answer(self, path, query):
        write, released = self.wfile.write, self.server.released
        match path:
            case "/image":
                write(b"HTTP/1.0 200 OK\r\n\r\n" + FILE)
            case "/held":
                released.wait(60)
                self._answer("/image", "")
            case "/to":
                write(f"HTTP/1.0 302 Found\r\nLocation: {unquote(query) or '/to'}\r\n\r\n".encode())
            case "/declared":
                write(b"HTTP/1.0 200 OK\r\nContent-Length: 99999999999\r\n\r\n")
                released.wait(60)
            case "/long":
                write(b"HTTP/1.0 200 OK\r\n\r\n" + bytes(1 << 20))
                released.wait(60)
            case "/drip":
                write(b"HTTP/1.0 200 OK\r\n" + (b"\r\n" if query == "body" else b"Slow: "))
                for _ in range(1000):
                    write(b"a")
                    if released.wait(0.05):
                        break
            case _:
                write(b"HTTP/1.0 404 Not Found\r\n\r\n")


@contextmanager
def image_host(address="127.0.0.1", port=0):
    with ThreadingHTTPServer((address, port), _Handler) as server:
        server.requests, server.released = [], threading.Event()
        server.url = f"http://{address}:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.released.set()
            server.shutdown()
