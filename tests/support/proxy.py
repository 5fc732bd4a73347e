"""Stands between a client and a store on loopback: it records, slows and breaks requests."""

import socket
import struct
import threading
import time
from dataclasses import dataclass
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: dict  # by lower-case name
    size: int  # of its body
    sent: int = 0  # of the reply's

    @property
    def span(self):
        """The bytes that it asks for; empty if it names none."""
        first, _, last = self.headers.get("range", "").removeprefix("bytes=").partition("-")
        return range(int(first), int(last) + 1) if last else range(0)

    @property
    def is_chunk(self):
        return self.method == "PUT" and "partNumber" in self.query

    @property
    def ends_upload(self):
        return self.method == "POST" and "uploadId" in self.query


def error(status, code, message, headers=None):
    body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    return status, headers or {}, body.encode()


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *_):
        """Clients are killed on purpose."""


class Proxy:
    """`interfere(request)` may wait, and may return `(status, headers, body)` or one of these.

    "reset" breaks the connection before the store sees the request, "lose" once the store has
    answered, and "drop" after half of the body. "stall" then sends nothing more.
    """

    def __init__(self, port, bytes_per_second=None):
        self.requests, self.interfere, self.closing = [], lambda request: None, threading.Event()
        self.port, self._rate, self._free_at = port, bytes_per_second, 0
        self._lock, self._server = threading.Lock(), _Server(("127.0.0.1", 0), _Handler)
        self._server.proxy, self.url = self, f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()

    def wait_to_send(self, count):
        """All replies share the one rate."""
        if self._rate:
            with self._lock:
                due = self._free_at = max(self._free_at, time.monotonic()) + count / self._rate
            time.sleep(max(0, due - time.monotonic()))


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *args):
        pass

    def _relay(self):
        proxy, url = self.server.proxy, urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        query = parse_qs(url.query, keep_blank_values=True)
        proxy.requests.append(
            request := Request(self.command, unquote(url.path), query, headers, len(body))
        )
        fault = proxy.interfere(request)
        if fault == "reset":
            return self._reset()
        if isinstance(fault, tuple):
            status, headers, data = fault
            headers = {"Content-Length": len(data), **headers}
        else:
            status, headers, data = self._forward(body)
        if fault == "lose":
            return self._reset()
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        if fault in ("drop", "stall"):
            data, self.close_connection = data[: len(data) // 2], True
        if self.command != "HEAD":
            proxy.wait_to_send(len(data))
            request.sent = len(data)
            self.wfile.write(data)
        if fault == "stall":
            proxy.closing.wait(60)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = _relay

    def _forward(self, body):
        store = HTTPConnection("127.0.0.1", self.server.proxy.port)
        if self.headers.get("Authorization", "").startswith("Bearer "):
            del self.headers["Authorization"]  # MinIO knows no tokens of Google's
        try:
            store.request(self.command, self.path, body or None, dict(self.headers))
            reply = store.getresponse()
            data, headers = reply.read(), dict(reply.headers)
        finally:
            store.close()
        if headers.pop("Transfer-Encoding", None):
            headers["Content-Length"] = len(data)
        return reply.status, headers, data

    def _reset(self):
        self.close_connection = True
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()


class Hold:
    """Holds the requests that `matches` picks, until it is released."""

    def __init__(self, proxy, matches, fault=None):
        self.reached, self.released = threading.Event(), threading.Event()

        def interfere(request):
            if not self.released.is_set() and matches(request):
                self.reached.set()
                self.released.wait(120)
                return fault
            return None

        proxy.interfere = interfere

    def wait(self):
        assert self.reached.wait(120)
