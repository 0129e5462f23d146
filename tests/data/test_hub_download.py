"""`datasets` downloads for real, from a stand-in for the hub on the loopback interface."""

import hashlib
import io
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pyarrow
import pyarrow.parquet

from tests.runs import ROOT

NAME, COMMIT = "rajpurkar/squad", "c0" * 20
RECORD = {
    "id": "a",
    "title": "Foxes",
    "context": "The fox.",
    "question": "Who?",
    "answers": {"text": ["fox"], "answer_start": [4]},
}
CARD = """---
configs:
- config_name: plain_text
  data_files:
  - {split: train, path: plain_text/train-*}
---
"""
# The endpoint is read on import, so this needs a process of its own.
LOAD_TWICE = f"""
import datasets
from ipu_lm.tasks.squad.questions import load_hub_questions

datasets.config.USE_PARQUET_EXPORT = False  # It would ask a host other than the endpoint.
for _ in range(2):
    (question,) = load_hub_questions("{NAME}", "train", for_training=True)
    print(question.context, question.answers[0].text, flush=True)
    input()
"""


def repository():
    table = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([RECORD]), table)
    return {"README.md": CARD.encode(), "plain_text/train-00000-of-00001.parquet": table.getvalue()}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        files, path = self.server.files, unquote(urlsplit(self.path).path)
        filename = path.split("/", 6)[-1]
        if self.server.is_down:
            self.answer(503, b"")
        elif "/resolve/" in path and filename in files:
            self.server.served.append((self.command, filename))
            self.answer(200, files[filename])
        elif "/tree/" in path:
            folder = "/".join(path.split("/")[7:])
            is_deep = "recursive=true" in self.path.lower()
            self.answer_json(
                entry
                for entry in self.entries()
                if os.path.dirname(entry["path"]) == folder or (is_deep and not folder)
            )
        elif path == f"/api/datasets/{NAME}" or "/revision/" in path:
            self.answer(200, json.dumps({"id": NAME, "sha": COMMIT, "private": False}).encode())
        else:
            self.answer(404, b"", {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def do_POST(self):
        asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.answer_json(e for e in self.entries() if f"paths={e['path']}" in asked.split("&"))

    def entries(self):
        yield {"type": "directory", "path": "plain_text", "oid": COMMIT}
        for name, content in self.server.files.items():
            yield {"type": "file", "path": name, "size": len(content), "oid": checksum(content)}

    def answer_json(self, entries):
        self.answer(200, json.dumps(list(entries)).encode())

    def answer(self, status, body, headers=()):
        self.send_response(status)
        usual = {"Content-Length": len(body), "ETag": checksum(body), "X-Repo-Commit": COMMIT}
        for name, value in dict(usual, **dict(headers)).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


def checksum(content):
    return hashlib.sha1(content).hexdigest()


def test_a_data_set_is_downloaded_and_then_opens_while_the_hub_is_down(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.files, hub.served, hub.is_down = repository(), [], False
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        environment = {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": str(ROOT),
            "HOME": str(tmp_path),
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, "-c", LOAD_TWICE]
        with subprocess.Popen(command, cwd=tmp_path, env=environment, **pipes) as reader:
            online = reader.stdout.readline()
            hub.is_down = True
            offline, _ = reader.communicate("\n\n")
        hub.shutdown()
    assert online == offline == "The fox. fox\n"
    assert ("GET", "plain_text/train-00000-of-00001.parquet") in hub.served
