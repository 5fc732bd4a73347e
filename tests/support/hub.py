"""A Hub on loopback, with as much of the protocol as the real client uses.

Large files redirect to a second port, which stands for the CDN.
"""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

from support.models import folder_bytes

TOKEN = "hf_loopbackWriteToken"
_REPO = r"(?P<repo>[^/]+/[^/]+)"


def is_large(name):
    return name.endswith((".safetensors", ".bin", ".pt"))


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def blob_id(data):
    return hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()


@dataclass
class Repo:
    private: bool = False
    gated: bool = False
    writable: bool = True
    commits: dict = field(default_factory=dict)  # in order: id -> {name: bytes}
    refs: dict = field(default_factory=dict)

    def commit(self, files, branch="main"):
        name = hashlib.sha1(f"{id(self)} {len(self.commits)}".encode()).hexdigest()
        self.commits[name], self.refs[branch] = files, name
        return name

    def files(self, branch="main"):
        return self.commits[self.refs[branch]]


@dataclass
class Request:
    method: str
    path: str
    headers: dict
    on_cdn: bool
    sent: int = 0


class Refusal(Exception):
    pass


class Hub:
    """`interfere(request)` may return a status to answer with, "drop", "stall" or "whole"."""

    def __init__(self):
        self.repos, self.objects, self.requests = {}, {}, []
        self.interfere = lambda request: None
        self.closing = threading.Event()
        self._servers = [ThreadingHTTPServer(("127.0.0.1", 0), _Handler) for _ in range(2)]
        self.url, self.cdn = (f"http://127.0.0.1:{s.server_port}" for s in self._servers)
        for server in self._servers:
            server.hub, server.on_cdn = self, server is self._servers[1]
            server.handle_error = lambda *_: None  # clients are killed on purpose
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.closing.set()
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def publish(self, name, folder, branch="main", **settings):
        return self.repos.setdefault(name, Repo(**settings)).commit(folder_bytes(folder), branch)

    def environment(self, home, token=TOKEN, **more):
        settings = {"HF_HUB_DISABLE_XET": 1, "HF_HUB_DISABLE_TELEMETRY": 1, "HF_TOKEN": token}
        return {"HF_ENDPOINT": self.url, "HF_HOME": home, **settings, **more}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def _dispatch(self):
        self.hub, path = self.server.hub, urlsplit(self.path).path
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.record = Request(self.command, unquote(path), dict(self.headers), self.server.on_cdn)
        self.hub.requests.append(self.record)
        self.fault = self.hub.interfere(self.record)
        if isinstance(self.fault, int):
            return self._reply(self.fault, {}, {"Retry-After": "1"} if self.fault == 429 else {})
        method = self.command.replace("HEAD", "GET")
        try:
            for route, handler in _ROUTES.items():
                if found := re.fullmatch(route, f"{method} {path}"):
                    return handler(self, **{k: unquote(v) for k, v in found.groupdict().items()})
            raise Refusal(404, "NoRoute")
        except Refusal as refusal:
            status, code, *headers = refusal.args
            return self._reply(status, {"error": code}, {"X-Error-Code": code, **dict(*headers)})

    do_GET = do_HEAD = do_POST = do_PUT = _dispatch

    def _reply(self, status, body=b"", headers=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "HEAD":
            if self.fault in ("drop", "stall"):
                body, self.close_connection = body[: len(body) // 2], True
            self.record.sent = len(body)
            self.wfile.write(body)
            if self.fault == "stall":
                self.hub.closing.wait(60)

    def _logged_in(self):
        return self.headers.get("Authorization") == f"Bearer {TOKEN}"

    def _repo(self, name, write=False):
        repo = self.hub.repos.get(name)
        if repo is None or (repo.private and not self._logged_in()):
            raise Refusal(404 if self._logged_in() else 401, "RepoNotFound")
        if repo.gated and not self._logged_in():
            raise Refusal(401, "GatedRepo")
        if write and not (repo.writable and self._logged_in()):
            raise Refusal(403, "Forbidden")
        return repo

    def _at(self, name, revision):
        repo = self._repo(name)
        if (commit := repo.refs.get(revision, revision)) not in repo.commits:
            raise Refusal(404, "RevisionNotFound")
        return commit, repo.commits[commit]

    def info(self, repo, revision="main"):
        self._reply(200, {"id": repo, "sha": self._at(repo, revision)[0]})

    def may_write(self, repo):
        self._repo(repo, write=True)
        self._reply(200, {})

    def tree(self, repo, revision):
        entries = []
        for name, data in self._at(repo, revision)[1].items():
            entries.append({"type": "file", "path": name, "size": len(data), "oid": blob_id(data)})
            if is_large(name):
                entries[-1]["lfs"] = {"oid": sha256(data), "size": len(data), "pointerSize": 130}
        self._reply(200, entries)

    def resolve(self, repo, revision, name):
        commit, files = self._at(repo, revision)
        if name not in files:
            raise Refusal(404, "EntryNotFound", {"X-Repo-Commit": commit})
        data = files[name]
        if not is_large(name):
            return self._reply(200, data, {"X-Repo-Commit": commit, "ETag": f'"{blob_id(data)}"'})
        self.hub.objects[oid := sha256(data)] = data
        linked = {"X-Linked-Etag": f'"{oid}"', "X-Linked-Size": len(data), "X-Repo-Commit": commit}
        return self._reply(
            302, b"", {"Location": f"{self.hub.cdn}/cdn/{oid}/{quote(name)}", **linked}
        )

    def download(self, oid):
        data = self.hub.objects[oid]
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not wanted or self.fault == "whole":
            return self._reply(200, data)
        first, last = int(wanted[1]), min(int(wanted[2] or len(data)), len(data) - 1)
        span = {"Content-Range": f"bytes {first}-{last}/{len(data)}"}
        return self._reply(206, data[first : last + 1], span)

    def create(self):
        if not self._logged_in():
            raise Refusal(401, "Unauthorized")
        fields = json.loads(self.body)
        name = f"{fields['organization']}/{fields['name']}"
        exists = name in self.hub.repos
        if not exists:
            private = fields.get("private") or fields.get("visibility") == "private"
            self.hub.repos[name] = Repo(private=private)
            self.hub.repos[name].commit({".gitattributes": b"*.safetensors filter=lfs\n"})
        self._reply(409 if exists else 200, {"url": f"{self.hub.url}/{name}"})

    def branch(self, repo, revision):
        refs = self._repo(repo, write=True).refs
        refs.setdefault(revision, refs["main"])
        self._reply(200, {})

    def accept(self):
        self._reply(200, {})

    def preupload(self, repo):
        self._repo(repo, write=True)
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if is_large(path) else "regular" for path in paths}
        files = [
            {"path": p, "uploadMode": mode, "shouldIgnore": False} for p, mode in modes.items()
        ]
        self._reply(200, {"files": files})

    def batch(self, repo):
        self._repo(repo, write=True)
        objects = json.loads(self.body)["objects"]
        for item in objects:
            if item["oid"] not in self.hub.objects:
                item["actions"] = {"upload": {"href": f"{self.hub.cdn}/cdn/{item['oid']}"}}
        self._reply(200, {"objects": objects})

    def upload(self, oid):
        if sha256(self.body) != oid:
            raise Refusal(400, "BadDigest")
        self.hub.objects[oid] = self.body
        self._reply(200)

    def commit(self, repo, revision):
        files = dict(self._at(repo, revision)[1])
        for line in map(json.loads, self.body.splitlines()):
            value = line["value"]
            if line["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                files[value["path"]] = self.hub.objects[value["oid"]]
            elif line["key"] == "deletedFile":
                del files[value["path"]]
        commit = self._repo(repo, write=True).commit(files, revision)
        self._reply(
            200, {"commitUrl": f"{self.hub.url}/{repo}/commit/{commit}", "commitOid": commit}
        )


_API, _REVISION = f"/api/models/{_REPO}", "(?P<revision>[^/]+)"
_ROUTES = {
    f"GET {_API}": _Handler.info,
    f"GET {_API}/revision/{_REVISION}": _Handler.info,
    f"GET {_API}/auth-check/write": _Handler.may_write,
    f"GET {_API}/tree/{_REVISION}": _Handler.tree,
    r"GET /cdn/(?P<oid>\w+)/.*": _Handler.download,
    f"GET /{_REPO}/resolve/{_REVISION}/(?P<name>.+)": _Handler.resolve,
    "POST /api/repos/create": _Handler.create,
    "POST /api/validate-yaml": _Handler.accept,
    f"POST {_API}/branch/{_REVISION}": _Handler.branch,
    f"POST {_API}/preupload/.+": _Handler.preupload,
    rf"POST /{_REPO}\.git/info/lfs/objects/batch": _Handler.batch,
    r"PUT /cdn/(?P<oid>\w+)": _Handler.upload,
    f"POST {_API}/commit/{_REVISION}": _Handler.commit,
}
