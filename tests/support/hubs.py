"""A Hub on the loopback interface, so that the real huggingface_hub is what regraft is tested against."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote

import huggingface_hub
import pytest
from huggingface_hub import constants

COMMIT = "c0ffee".ljust(40, "0")
_LISTING = re.compile(r"/api/(?P<kind>model|dataset)s/(?P<repo>[^/]+/[^/?]+)(/revision/(?P<revision>[^/?]+))?")
_FILE = re.compile(r"(/datasets)?/org/name/resolve/(?P<revision>[^/]+)/(?P<name>[^?]+)")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.state, unquote(self.path)
        if listing := _LISTING.match(path):
            if (listing["kind"], listing["repo"]) != (hub.kind, "org/name"):
                return self.answer(404, error="RepoNotFound")
            if listing["revision"] not in (None, "main", "v2", COMMIT):
                return self.answer(404, error="RevisionNotFound")
            files = [
                {"rfilename": own.relative_to(hub.remote).as_posix()} for own in hub.remote.rglob("*") if own.is_file()
            ]
            return self.answer(200, json.dumps({"id": "org/name", "sha": COMMIT, "siblings": files}).encode())
        if not (file := _FILE.match(path)):
            return self.answer(404)
        if hub.gated:  # The Hub lists a gated model's files to anyone.
            return self.answer(403, error="GatedRepo")
        content = (hub.remote / file["name"]).read_bytes()
        tag = hashlib.sha256(content).hexdigest()
        if span := re.match(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            content = content[int(span[1]) : int(span[2] or len(content)) + 1]
        elif self.command == "GET":
            hub.downloaded.add(file["name"])
        sent = 0 if file["name"] == hub.breaks_in else None
        return self.answer(206 if span else 200, content, sent=sent, tag=tag)

    do_HEAD = do_GET

    def answer(self, status, content=b"", *, error="", sent=None, tag=""):
        self.send_response(status)
        headers = {"Content-Length": len(content), "X-Error-Code": error, "X-Repo-Commit": COMMIT, "ETag": tag}
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content[:sent])

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves the folder `remote` as org/name, and records the files that are downloaded whole."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.state = SimpleNamespace(
            remote=tmp_path / "remote", downloaded=set(), kind="model", gated=False, breaks_in=None
        )
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server.state
        server.shutdown()
