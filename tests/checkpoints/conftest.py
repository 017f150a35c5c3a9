import hashlib
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from tests.support.small_models import write_folder


@pytest.fixture
def folder(tmp_path):
    write_folder(tmp_path / "model")
    return tmp_path / "model"


class Hub(ThreadingHTTPServer):
    """Serves the folders `root/<branch>` as owner/model, in both hubs' protocols."""

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root = root
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.downloads = []
        self.previews = []
        self.refused = set()
        self.token = None
        self.has_workers = False
        """Whether the test also connects to worker processes of its own, on loopback."""

    def files(self, revision):
        for branch in self.root.iterdir():
            if revision in (branch.name, self.commit(branch.name)):
                paths = [path for path in branch.rglob("*") if path.is_file()]
                return branch.name, {str(p.relative_to(branch)): p.read_bytes() for p in paths}
        return None, None

    def commit(self, branch):
        return hashlib.sha1(branch.encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        self.server.requests.append(url.path)
        query = {key: values[0] for key, values in parse_qs(url.query).items()}
        match unquote(url.path).strip("/").split("/"):
            case ["api", "models", "owner", "model", "revision", *revision]:
                self.hugging_face("/".join(revision), None)
            case ["owner", "model", "resolve", revision, *file]:
                self.hugging_face(revision, "/".join(file))
            case ["api", "v1", "models", "owner", "model", "repo", *_]:
                self.modelscope(query["Revision"], query.get("FilePath"))
            case _:
                self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def hugging_face(self, revision, file):
        hub = self.server
        branch, files = hub.files(revision)
        if branch is None:
            self.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        elif file is None:
            siblings = [{"rfilename": name} for name in files]
            info = {"id": "owner/model", "sha": hub.commit(branch), "siblings": siblings}
            self.reply(200, json.dumps(info).encode())
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.reply(403, b"{}", {"X-Error-Code": "GatedRepo"})
        else:
            etag = hashlib.sha256(files[file]).hexdigest()
            self.send_file(file, files[file], {"ETag": etag, "X-Repo-Commit": hub.commit(branch)})

    def modelscope(self, revision, file):
        branch, files = self.server.files(revision)
        if branch is None:
            self.reply(404, b"{}")
        elif file is None:
            listing = [
                {"Path": name, "Size": len(data), "Sha256": hashlib.sha256(data).hexdigest()}
                for name, data in files.items()
            ]
            self.reply(200, json.dumps({"Code": 200, "Data": {"Files": listing}}).encode())
        else:
            self.send_file(file, files[file], {})

    def send_file(self, name, data, headers):
        if self.command == "GET":
            if name in self.server.refused:
                return self.reply(403, b"{}")
            if first := re.fullmatch(r"bytes=0-(\d+)", self.headers["Range"] or ""):
                self.server.previews.append(name)
                return self.reply(206, data[: int(first[1]) + 1], headers)
            self.server.downloads.append(name)
        return self.reply(200, data, headers)

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


def resolving_only(hub, resolve=socket.getaddrinfo):
    """Fails a test before a client can reach anything but the mock."""

    def guarded(host, port, *args, **kwargs):
        if (host, port) != hub.server_address and not (hub.has_workers and host == "127.0.0.1"):
            pytest.fail(f"A client tried to reach {host}:{port}")
        return resolve(host, port, *args, **kwargs)

    return guarded


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub on loopback with empty caches, and none of the user's tokens."""
    from huggingface_hub import constants

    (tmp_path / "hub").mkdir()
    with Hub(tmp_path / "hub") as server:
        for name, value in {
            "HF_ENDPOINT": server.url,
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "XDG_CACHE_HOME": str(tmp_path / "own-cache"),
            "HF_TOKEN": "hf_nobody",
            "HF_HUB_OFFLINE": "0",
            "TRANSFORMERS_OFFLINE": "0",
            "TOKENMILL_USE_MODELSCOPE": "0",
            "MODELSCOPE_ENDPOINT": server.url,
            "MODELSCOPE_CACHE": str(tmp_path / "cache"),
            "MODELSCOPE_HOME": str(tmp_path / "home"),
            "MODELSCOPE_API_TOKEN": "",
            "MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }.items():
            monkeypatch.setenv(name, value)
        # The client read these when it was imported.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(socket, "getaddrinfo", resolving_only(server))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
