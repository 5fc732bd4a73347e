"""As much of the Hub's protocol as the real client uses."""

import base64
import hashlib
import json
import re
from dataclasses import dataclass, field
from fnmatch import fnmatch
from functools import lru_cache
from http.server import BaseHTTPRequestHandler
from urllib.parse import quote, unquote, urlsplit

import yaml

from support.xet import xet_grant

TOKEN = "hf_loopbackWriteToken"
_REPO = r"(?P<repo>[^/]+/[^/]+)"
_PAGE = 8  # entries of a listing
_CARD_RULES = {
    "license": r"apache-2\.0|mit|other|cc-by-4\.0",
    "license_name": r"[a-z0-9.-]+",
    "license_link": r"https://\S+|LICENSE(\.md)?",
    "base_model": r"[\w.-]+/[\w.-]+",
    "base_model_relation": "adapter|merge|quantized|finetune",
}


def is_large(name):
    return name.endswith((".safetensors", ".bin", ".pt", ".model"))


@lru_cache(maxsize=4)
def sha256(data):
    return hashlib.sha256(data).hexdigest()


def blob_id(data):
    return hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()


@dataclass
class Repo:
    private: bool = False
    gated: bool = False
    writable: bool = True
    on_xet: bool = True  # for reading; offering a large file there takes seconds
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


@dataclass
class Reply:
    status: int
    body: object = b""
    headers: dict = field(default_factory=dict)


class Refusal(Exception):
    pass


class Handler(BaseHTTPRequestHandler):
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
        if isinstance(self.fault, Reply):
            return self._reply(self.fault.status, self.fault.body, self.fault.headers)
        if self.fault == "hang":
            return self.hub.closing.wait(120)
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
            if self.fault == "flip":
                body = bytearray(body)
                body[len(body) // 2] ^= 1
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
        commit = self._at(repo, revision)[0]
        self._reply(200, {"id": repo, "sha": commit, "private": self._repo(repo).private})

    def may_write(self, repo):
        self._repo(repo, write=True)
        self._reply(200, {})

    def tree(self, repo, revision):
        entries = []
        for name, data in self._at(repo, revision)[1].items():
            entries.append({"type": "file", "path": name, "size": len(data), "oid": blob_id(data)})
            if is_large(name):
                entries[-1]["lfs"] = {"oid": sha256(data), "size": len(data), "pointerSize": 130}
        path, _, cursor = self.path.partition("&cursor=")
        stop = int(cursor or 0) + _PAGE
        more = {"Link": f'<{self.hub.url}{path}&cursor={stop}>; rel="next"'}
        self._reply(200, entries[stop - _PAGE : stop], more if stop < len(entries) else {})

    def resolve(self, repo, revision, name):
        commit, files = self._at(repo, revision)
        if name not in files:
            raise Refusal(404, "EntryNotFound", {"X-Repo-Commit": commit})
        data = files[name]
        if not is_large(name):
            return self._reply(200, data, {"X-Repo-Commit": commit, "ETag": f'"{blob_id(data)}"'})
        self.hub.objects[oid := sha256(data)] = data
        linked = {"X-Linked-Etag": f'"{oid}"', "X-Linked-Size": len(data), "X-Repo-Commit": commit}
        if self.command == "HEAD" and self.hub.repos[repo].on_xet:
            folder, linked["X-Xet-Hash"] = self.hub.xet.offer(data)
            route = f"{self.hub.url}/api/models/{repo}/xet-read-token/{folder}"
            linked["Link"] = f'<{route}>; rel="xet-auth"'
        return self._reply(
            302, b"", {"Location": f"{self.hub.cdn}/cdn/{oid}/{quote(name)}", **linked}
        )

    def xet_token(self, repo, folder=None):
        self._repo(repo, write=folder is None)
        self._reply(*xet_grant(f"local://{self.hub.xet.root / (folder or 'uploads')}"))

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

    def validate(self):
        metadata = yaml.safe_load(json.loads(self.body)["content"].split("---\n")[1])
        errors = [
            {"message": f'"{key}" must match {rule}'}
            for key, rule in _CARD_RULES.items()
            if key in metadata
            for value in (metadata[key] if isinstance(metadata[key], list) else [metadata[key]])
            if not re.fullmatch(rule, str(value))
        ]
        self._reply(400 if errors else 200, {"errors": errors, "warnings": []})

    def preupload(self, repo, revision):
        self._repo(repo, write=True)
        asked = json.loads(self.body)
        stored = self._at(repo, revision)[1].get(".gitignore", b"").decode()
        ignored, files = (asked.get("gitIgnore") or stored).split(), asked["files"]
        for file in files:
            file["uploadMode"] = "lfs" if is_large(file["path"]) else "regular"
            file["shouldIgnore"] = any(fnmatch(file["path"], pattern) for pattern in ignored)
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
                data = self.hub.objects.get(oid := value["oid"])
                files[value["path"]] = data or self.hub.xet.uploaded(oid, value["size"])
            elif line["key"] == "deletedFile" and files.pop(value["path"], None) is None:
                raise Refusal(404, "EntryNotFound")
        commit = self._repo(repo, write=True).commit(files, revision)
        self._reply(
            200, {"commitUrl": f"{self.hub.url}/{repo}/commit/{commit}", "commitOid": commit}
        )


_API, _REVISION = f"/api/models/{_REPO}", "(?P<revision>[^/]+)"
_ROUTES = {
    f"GET {_API}": Handler.info,
    f"GET {_API}/revision/{_REVISION}": Handler.info,
    f"GET {_API}/auth-check/write": Handler.may_write,
    f"GET {_API}/tree/{_REVISION}": Handler.tree,
    f"GET {_API}/xet-write-token/.+": Handler.xet_token,
    f"GET {_API}/xet-read-token/(?P<folder>.+)": Handler.xet_token,
    r"GET /cdn/(?P<oid>\w+)/.*": Handler.download,
    f"GET /{_REPO}/resolve/{_REVISION}/(?P<name>.+)": Handler.resolve,
    "POST /api/repos/create": Handler.create,
    "POST /api/validate-yaml": Handler.validate,
    f"POST {_API}/branch/{_REVISION}": Handler.branch,
    f"POST {_API}/preupload/{_REVISION}": Handler.preupload,
    rf"POST /{_REPO}\.git/info/lfs/objects/batch": Handler.batch,
    r"PUT /cdn/(?P<oid>\w+)": Handler.upload,
    f"POST {_API}/commit/{_REVISION}": Handler.commit,
}
