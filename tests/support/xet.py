"""Xet storage for the loopback Hub: the real hf_xet, on the `local://` folders that it accepts."""

import shutil
import struct
import tempfile
from pathlib import Path

import hf_xet

_NEVER = 2**32  # when a token expires
_RECORD = 48  # bytes; a shard, which is Xet's index of files, is made of these


class XetStore:
    """Only one process at a time can open a folder, so every reader gets one of its own."""

    def __init__(self):
        self.root = Path(tempfile.mkdtemp(prefix="xet-"))
        self.uploads = self.root / "uploads"

    def close(self):
        shutil.rmtree(self.root, ignore_errors=True)

    def offer(self, data):
        """The name of a new folder that holds `data`, and its Xet hash."""
        folder = Path(tempfile.mkdtemp(dir=self.root))
        with _session().new_upload_commit(**_access(folder)) as commit:
            upload = commit.start_upload_bytes(data)
        return folder.name, upload.result().xet_info.hash

    def uploaded(self, sha256, size):
        with tempfile.TemporaryDirectory(dir=self.root) as name:
            copy = shutil.copytree(self.uploads, Path(name, "copy"))
            file = hf_xet.XetFileInfo(dict(_hashes(copy))[sha256], size)
            with _session().new_file_download_group(**_access(copy)) as group:
                group.start_download_file(file, f"{name}/file")
            return Path(name, "file").read_bytes()

    def chunk_files(self):
        return {path.name for path in self.uploads.glob("xet/xorbs/xorbs/*")}


def xet_grant(url):
    """The status, body and headers with which the Hub sends a client to the storage at `url`."""
    headers = {"X-Xet-Cas-Url": url, "X-Xet-Access-Token": "xet", "X-Xet-Token-Expiration": _NEVER}
    return 200, {"casUrl": url, "accessToken": "xet", "exp": _NEVER}, headers


def _session():
    return hf_xet.XetSession(config=hf_xet.XetConfig().with_config("telemetry.enabled", False))


def _access(folder):
    return {"endpoint": f"local://{folder}", "token": "local", "token_expiry_unix_secs": _NEVER}


def _hashes(folder):
    """Each stored file's sha256 and Xet hash."""
    for path in folder.glob("xet/xorbs/shards/*.mdb"):
        shard, start = path.read_bytes(), _RECORD
        while shard[start : start + 32] != b"\xff" * 32:
            # The Xet hash and a count of segments, two records for each segment, and the sha256.
            last = start + _RECORD * (1 + 2 * struct.unpack_from("<I", shard, start + 36)[0])
            yield _hex(shard, last), _hex(shard, start)
            start = last + _RECORD


def _hex(shard, start):
    return "".join(f"{word:016x}" for word in struct.unpack_from("<4Q", shard, start))
