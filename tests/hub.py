"""A stand-in for the Hugging Face hub on the loopback interface, which can be told to fail."""

import hashlib
import json
import os
import socket
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import datasets
import pytest
from huggingface_hub import constants, file_download
from huggingface_hub.utils import _http

COMMIT = "c0" * 20
GATED = 401, {"X-Error-Code": "GatedRepo"}
BAD_TOKEN = 401, {"X-Error-Message": "Invalid credentials in Authorization header"}


class Handler(BaseHTTPRequestHandler):
    commit = COMMIT

    def do_GET(self):
        server, path = self.server, unquote(urlsplit(self.path).path)
        revision, _, filename = path.partition("/resolve/")[2].partition("/")
        self.commit = server.branches.get(revision, revision or COMMIT)
        files = {COMMIT: server.files, **server.commits}.get(self.commit)
        fault = server.fault(filename)
        if fault == "silent":
            server.closing.wait()
        elif fault:
            status, headers = fault if isinstance(fault, tuple) else (fault, {})
            self.answer(status, b"", headers)
        elif files is None:
            self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif filename in files:
            server.served.append((self.command, filename))
            self.answer(200, files[filename])
        elif "/tree/" in path:
            folder = "/".join(path.split("/")[7:])
            is_deep = "recursive=true" in self.path.lower()
            self.answer_json(
                entry
                for entry in self.entries()
                if os.path.dirname(entry["path"]) == folder or (is_deep and not folder)
            )
        elif path.startswith("/api/datasets/"):
            name = "/".join(path.split("/")[3:5])
            self.answer(200, json.dumps({"id": name, "sha": COMMIT, "private": False}).encode())
        else:
            self.answer(404, b"", {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def do_POST(self):
        asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.answer_json(e for e in self.entries() if f"paths={e['path']}" in asked.split("&"))

    def entries(self):
        for folder in set(map(os.path.dirname, self.server.files)) - {""}:
            yield {"type": "directory", "path": folder, "oid": COMMIT}
        for name, content in self.server.files.items():
            yield {"type": "file", "path": name, "size": len(content), "oid": checksum(content)}

    def answer_json(self, entries):
        self.answer(200, json.dumps(list(entries)).encode())

    def answer(self, status, body, headers=()):
        self.send_response(status)
        usual = {"Content-Length": len(body), "ETag": checksum(body), "X-Repo-Commit": self.commit}
        for name, value in dict(usual, **dict(headers)).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def checksum(content):
    return hashlib.sha1(content).hexdigest()


def once(fault, filename):
    """A `fault` for the first request for one file."""
    left = [fault]
    return lambda asked: left.pop() if asked == filename and left else None


@contextmanager
def serving(files, cache, monkeypatch):
    """Point the libraries at a hub with these files, and at an empty cache.

    The server's `fault` gives, for a file's name, a status, one with headers, or "silent". Its
    `unplug()` makes connections fail. `pauses` collects the seconds that retries would have slept.
    `commits` has the files of further commits, and `branches` the commit of each name.
    """

    def point_at(port):
        endpoint = f"http://127.0.0.1:{port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        for module in constants, file_download:  # Before version 1, the second has its own copy.
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", endpoint)
        url = endpoint + "/datasets/{repo_id}/resolve/{revision}/{path}"
        monkeypatch.setattr(datasets.config, "HUB_DATASETS_URL", url)

    def look_up(host, *arguments, real=socket.getaddrinfo, **keywords):
        if host != "127.0.0.1":
            pytest.fail(f"a library asked for {host}, and not for the stand-in")
        return real(host, *arguments, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(cache / "token"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 5)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", cache / "datasets")
    # The last two would ask hosts other than the endpoint.
    for name in "HF_HUB_OFFLINE", "HF_UPDATE_DOWNLOAD_COUNTS", "USE_PARQUET_EXPORT":
        monkeypatch.setattr(datasets.config, name, False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        server.files, server.served, server.pauses = files, [], []
        server.branches, server.commits = {"main": COMMIT}, {}
        server.fault, server.closing = lambda filename: None, threading.Event()
        server.unplug = lambda: point_at(deaf.getsockname()[1])
        clock = SimpleNamespace(**{**vars(time), "sleep": server.pauses.append})
        monkeypatch.setattr(_http, "time", clock)
        point_at(server.server_port)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
