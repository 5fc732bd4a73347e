"""A Hub on loopback. Large files go through Xet, or a second port that stands for the CDN."""

import threading
from http.server import ThreadingHTTPServer

import yaml

from support.hub_protocol import TOKEN, Handler, Reply, Repo
from support.models import folder_bytes
from support.processes import SHARDPREP, finish, start
from support.xet import XetStore

LFS = {"HF_HUB_DISABLE_XET": 1}
PAGE = Reply(200, b"<html>Sign in to the network</html>", {"Content-Type": "text/html"})


def refusal(status, reason):
    return Reply(status, {"error": reason}, {"X-Error-Message": reason})


def error_of(result):
    return result.stderr.splitlines()[-1]


class Hub:
    """`interfere(request)` may return a status or a Reply to answer with, or one of these.

    "hang" sends nothing, "drop" and "stall" half of the body, "flip" a body with one wrong bit,
    and "whole" ignores the range.
    """

    def __init__(self):
        self.repos, self.objects, self.requests = {}, {}, []
        self.interfere = lambda request: None
        self.closing, self.xet = threading.Event(), XetStore()
        self._servers = [ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2)]
        # Two names, since older clients take any port of the Hub's host for the Hub.
        self.url = f"http://127.0.0.1:{self._servers[0].server_port}"
        self.cdn = f"http://localhost:{self._servers[1].server_port}"
        for server in self._servers:
            server.hub, server.on_cdn = self, server is self._servers[1]
            server.handle_error = lambda *_: None  # clients are killed on purpose
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.closing.set()
        for server in self._servers:
            server.shutdown()
            server.server_close()
        self.xet.close()

    def publish(self, name, folder, branch="main", **settings):
        return self.repos.setdefault(name, Repo(**settings)).commit(folder_bytes(folder), branch)

    def shards_in(self, name, branch="main"):
        files = self.repos[name].files(branch)
        return {name: files[name] for name in files.keys() - {".gitattributes", "README.md"}}

    def card_of(self, name, branch="main"):
        _, front, body = self.repos[name].files(branch)["README.md"].decode().split("---\n", 2)
        return yaml.safe_load(front), body

    def run_all(self, commands, homes, status=0, **settings):
        """Runs `shardprep` commands side by side, since they mostly wait. Each has its own home."""
        processes = {
            name: start([*SHARDPREP, *command], self.environment(homes / name, **settings))
            for name, command in commands.items()
        }
        results = {name: finish(process, status) for name, process in processes.items()}
        assert not [result.stderr for result in results.values() if "Traceback" in result.stderr]
        return results

    def environment(self, home, token=TOKEN, **more):
        """The client's defaults, whatever this machine sets."""
        defaults = {"HF_HUB_DISABLE_XET": 0, "HF_HUB_ETAG_TIMEOUT": 10}
        defaults |= {"HF_HUB_DOWNLOAD_TIMEOUT": 10, "HF_HUB_OFFLINE": 0}
        here = {"HF_ENDPOINT": self.url, "HF_HOME": home, "HF_HUB_DISABLE_TELEMETRY": 1}
        return {**defaults, **here, "HF_TOKEN": token, **more}
