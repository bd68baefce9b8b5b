"""As much of the hub's API as `huggingface_hub` needs to list and download, on loopback."""

import copy
import hashlib
import json
import re
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

COMMIT = "c" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.head, self.history, self.branches = COMMIT, {}, {}
        self.downloads = set()
        """The files that were asked for whole."""
        self.ranged = Counter()
        """The bytes of each file that were sent in ranges."""
        self.honours_ranges = True
        self.requests = 0
        self.cdn = self
        """Where ranges are fetched from."""
        self.tokens = set()
        """The values of `Authorization` that have come."""
        self.tamper = lambda name: bytes
        """Gives what is done to a file on its way, when it is asked for whole."""

    def publish(self, name, folder, **extras):
        self.repositories[name] = {p.name: p.read_bytes() for p in folder.iterdir()} | extras

    def commit(self):
        """From now on, changes to `repositories` belong to a newer commit, which is returned."""
        self.history[self.head] = copy.deepcopy(self.repositories)
        self.head = f"{len(self.history):040x}"
        return self.head

    def stop(self):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        route = r"(?:/api/models|/cdn)?/([^/]+/[^/?]+)(?:/(\w+)/([^/?]+)/?([^?]*))?"
        name, action, revision, file = map(unquote, re.match(route, self.path).groups(""))
        commit = hub.head if revision in ("", "main") else hub.branches.get(revision, revision)
        hub.requests += 1
        hub.tokens.add(self.headers["Authorization"])
        files = hub.history.get(commit, hub.repositories).get(name)
        if name == "owner/gated" and action == "resolve":
            self.reply(403, b"", {"X-Error-Code": "GatedRepo"})
        elif files is None:
            self.reply(401, b"", {"X-Error-Code": "RepoNotFound"})
        elif action == "resolve" and file not in files:
            self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})
        elif action == "resolve":
            self.send_file(file, files[file], commit)
        elif action == "tree":
            tree = [
                {"type": "file", "path": path, "size": len(data), "oid": blob_id(data)}
                | large_file(path, data)
                for path, data in files.items()
            ]
            self.reply(200, json.dumps(tree).encode(), {})
        else:
            about = {"id": name, "sha": commit, "siblings": [{"rfilename": path} for path in files]}
            self.reply(200, json.dumps(about).encode(), {})

    do_HEAD = do_GET

    def send_file(self, name, data, commit):
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not (span and self.server.honours_ranges):
            self.server.downloads.add(name)
            etag = large_file(name, data).get("lfs", {"oid": blob_id(data)})["oid"]
            self.reply(200, data, {"ETag": etag, "X-Repo-Commit": commit}, self.server.tamper(name))
        elif not self.path.startswith("/cdn"):  # As the hub does for large files.
            self.reply(302, b"", {"Location": f"{self.server.cdn.address}/cdn{self.path}"})
        else:
            part = data[(start := int(span[1])) : int(span[2]) + 1]
            self.server.ranged[name] += len(part)
            whole = f"bytes {start}-{start + len(part) - 1}/{len(data)}"
            self.reply(206, part, {"Content-Range": whole})

    def reply(self, status, body, headers, tamper=bytes):
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # A reader of a header hangs up.
                self.wfile.write(tamper(body))

    def log_message(self, *_):
        pass


def interrupt(path):
    """Leaves a cached file as a download that was stopped halfway does."""
    blob = path.resolve()
    blob.with_suffix(".incomplete").write_bytes(blob.read_bytes()[: blob.stat().st_size // 2])
    blob.unlink()
    path.unlink()


def large_file(name, data):
    """The hub keeps weights in Git LFS, and lists their SHA-256."""
    lfs = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 134}
    return {"lfs": lfs} if name.endswith((".safetensors", ".gguf", ".jld2")) else {}


def blob_id(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
