"""Google's keyless credentials, against a loopback mock of its token services."""

import ipaddress
import json
import ssl
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import shardprep

JWT = "urn:ietf:params:oauth:token-type:jwt"
IMPERSONATE = "/v1/projects/-/serviceAccounts/robot@tests.invalid:generateAccessToken"


class Tokens(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        status, reply = 400, {"error": "invalid_grant", "error_description": "No such subject"}
        if self.path == "/token" and "who-i-am" in body and not self.server.is_revoked:
            status, reply = 200, {"access_token": "federated", "expires_in": self.server.lifetime}
        elif self.path == IMPERSONATE and self.headers["Authorization"] == "Bearer federated":
            status, reply = 200, {"accessToken": "robot", "expireTime": "2099-01-01T00:00:00Z"}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())


def write_certificate(path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name, day = x509.Name.from_rfc4514_string("CN=tests"), timedelta(days=1)
    host = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    unsigned = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    signed = unsigned.add_extension(host, False).sign(key, hashes.SHA256())
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    path.write_bytes(signed.public_bytes(pem) + secret)
    return path


@pytest.fixture
def tokens(proxy, tmp_path, monkeypatch):
    """The metadata address, and any host but this one, lead to the proxy, which records it."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Tokens)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate := write_certificate(tmp_path / "tls.pem"))
    server.socket = context.wrap_socket(server.socket, server_side=True)
    server.url = f"https://127.0.0.1:{server.server_port}"
    server.is_revoked, server.lifetime = False, 3600
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    settings = {"GOOGLE_BASE_URL": proxy.url, "REQUESTS_CA_BUNDLE": str(certificate)}
    settings |= {f"GCE_METADATA_{name}": proxy.url[7:] for name in ("HOST", "IP", "ROOT")}
    for name, value in {"http": proxy.url, "https": proxy.url, "no": "127.0.0.1"}.items():
        settings |= {f"{name}_proxy": value, f"{name}_proxy".upper(): value}
    for name, value in (settings | {"CLOUDSDK_CONFIG": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    yield server
    server.shutdown()
    server.server_close()
    assert all(request.path.startswith("/bucket") for request in proxy.requests)


def credentials(kind, url, folder):
    (folder / "subject").write_text("who-i-am")
    common = {"audience": "pool", "token_url": f"{url}/token"}
    source = {"subject_token_type": JWT, "credential_source": {"file": str(folder / "subject")}}
    federated = {"type": "external_account", **common, **source}
    user = {"type": "external_account_authorized_user", **common, "refresh_token": "who-i-am"}
    user |= {"client_id": "id", "client_secret": "secret"}
    robot = {"service_account_impersonation_url": url + IMPERSONATE}
    impersonated = {"type": "impersonated_service_account", "source_credentials": user, **robot}
    kinds = {"federated": federated, "user": user, "both": federated | robot}
    return json.dumps((kinds | {"impersonated": impersonated})[kind])


@pytest.fixture
def shards(s3, tiny_shards):
    url = s3.upload(tiny_shards("llama", 2), s3.new_bucket(anyone_may=["s3:*"]) + "/tp2")
    return url.replace("s3:", "gs:")


@pytest.mark.parametrize(
    ("kind", "token"),
    [
        ("federated", "federated"),
        ("user", "federated"),
        ("both", "robot"),
        ("impersonated", "robot"),
    ],
)
def test_every_request_has_the_token(kind, token, tokens, proxy, shards, tmp_path, monkeypatch):
    path = tmp_path / "application_default_credentials.json"  # where gcloud leaves it
    if kind != "impersonated":
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(path := tmp_path / "chosen.json"))
    path.write_text(credentials(kind, tokens.url, tmp_path))
    shardprep.verify(shardprep.split(shards, 1, shards.replace("tp2", "tp1")))
    assert {request.headers["authorization"] for request in proxy.requests} == {f"Bearer {token}"}
    assert any(request.method == "PUT" for request in proxy.requests)


def test_credentials_that_fail_say_why(tokens, proxy, tmp_path, monkeypatch):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(path := tmp_path / "chosen.json"))
    right, tokens.is_revoked = credentials("federated", tokens.url, tmp_path), True
    cases = {
        right: "No such subject",
        right.replace('subject"}', 'absent"}'): "absent' was not found",
        right.replace("external_account", "novel"): "novel, is not known",
        '{"type": "external_account"}': "chosen.json",
        '{"type": "impersonated_service_account"}': "source_credentials",
        "{": "chosen.json",
    }
    for text, cause in cases.items():
        path.write_text(text)
        with pytest.raises(shardprep.ShardprepError, match=f"no usable credentials.*{cause}"):
            shardprep.info("gs://bucket/shards")
    assert not proxy.requests


def test_a_token_that_expires_is_asked_for_again(tokens, proxy, shards, tmp_path):
    def revoke(request):
        tokens.is_revoked = True

    path, tokens.lifetime, proxy.interfere = (
        tmp_path / "application_default_credentials.json",
        0,
        revoke,
    )
    path.write_text(credentials("federated", tokens.url, tmp_path))
    with pytest.raises(shardprep.ShardprepError, match=r"no usable credentials.*No such subject"):
        shardprep.info(shards)
    assert len(proxy.requests) == 1
