"""A local stand-in for the Hugging Face hub, which can cut, stall and corrupt its downloads."""

import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants


class Listed(NamedTuple):
    """A file that is only in the listing."""

    size: int
    sha256: str


class Hub(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.revisions = f"http://127.0.0.1:{self.server_port}", {}
        self.faults = []  # one for each request of the weights, in turn
        self.requests, self.sent = [], 0
        self.lists_commits = True
        self.limited = None  # a request with this text in its first line is told to wait
        self.others = {}  # repositories besides owner/toy, each with a commit and its files
        self.publish(files)

    def publish(self, files):
        self.commit = hashlib.sha1(repr(len(self.revisions)).encode()).hexdigest()
        self.revisions[self.commit] = dict(files)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body, **headers):
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(b"" if self.command == "HEAD" else body)
            self.wfile.flush()

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        if hub.limited and hub.limited in self.requestline:
            return self.answer(429, b"", RateLimit='"api";r=0;t=77')
        found = re.fullmatch(r"(?:/api/models)?/([\w-]+/[\w.-]+)/(revision|tree|resolve)/(\w+)/?(.*)", path)
        if not found or found[1] not in ("owner/toy", *hub.others):
            return self.answer(404, b"{}", X_Error_Code="RepoNotFound")
        main, revisions = hub.commit, hub.revisions
        if found[1] in hub.others:
            main, files = hub.others[found[1]]
            revisions = {main: files}
        commit = main if found[3] == "main" else found[3]
        if commit not in revisions:
            return self.answer(404, b"{}", X_Error_Code="RevisionNotFound")
        files = revisions[commit]
        if found[2] == "revision":
            return self.answer(
                200, json.dumps({"id": found[1], "sha": commit, "cardData": {"license": "mit"}}).encode()
            )
        if found[2] == "tree" and found[3] != "main" and not hub.lists_commits:
            return self.answer(404, b"")
        if found[2] == "tree":
            return self.answer(200, json.dumps([entry(name, data) for name, data in files.items()]).encode())
        if self.command == "HEAD":
            listed = entry(found[4], files[found[4]])
            etag = listed.get("lfs", listed)["oid"]
            return self.answer(200, b"", Content_Length=listed["size"], ETag=f'"{etag}"', X_Repo_Commit=commit)
        return self.download(found[4], files[found[4]])

    do_HEAD = do_GET

    def download(self, name, data):
        hub, asked = self.server, re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        fault = hub.faults.pop(0) if hub.faults and name == "model.safetensors" and not (asked and asked[2]) else None
        if fault == "503":
            return self.answer(503, b"busy")
        ranged = asked and fault != "no ranges"
        part = data[int(asked[1]) : int(asked[2] or len(data)) + 1] if ranged else data
        body = part[: len(data) // 4] if fault in ("cut", "stall") else part
        body = body[:-1] + bytes([body[-1] ^ 1]) if fault == "corrupt" else body
        hub.sent += len(body)
        self.answer(206 if ranged else 200, body, Content_Length=len(part))
        return time.sleep(3 * (fault == "stall"))


def entry(name, data):
    if isinstance(data, Listed):
        lfs = {"oid": data.sha256, "size": data.size, "pointerSize": 130}
        return {"type": "file", "path": name, "size": data.size, "oid": data.sha256[:40], "lfs": lfs}
    found = {
        "type": "file",
        "path": name,
        "size": len(data),
        "oid": hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest(),
    }
    lfs = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
    return found | ({"lfs": lfs} if name.endswith((".safetensors", ".gguf")) else {})


@contextmanager
def hub_of(files):
    with Hub(files) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


def point_at(hub, monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}")
