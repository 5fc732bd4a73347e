import os
import shutil
from contextlib import closing
from datetime import timedelta
from functools import cache

import pytest

from shardprep.storage.cloud import bucket as client
from support.proxy import Proxy
from support.stores import S3, environment_for, is_cloud_variable, program


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    if not program("minio"):
        pytest.skip("needs MinIO: see scripts/install-servers")
    with closing(S3(folder := tmp_path_factory.mktemp("s3"))) as server:
        yield server
    shutil.rmtree(folder)


@pytest.fixture(autouse=True)
def fixed_settings(s3, tmp_path, monkeypatch):
    for name in filter(is_cloud_variable, list(os.environ)):
        monkeypatch.delenv(name)
    folders = {"SHARDPREP_CACHE": tmp_path / "cache", "AZURE_CONFIG_DIR": tmp_path / "azure"}
    for name, value in (environment_for(s3.url) | folders).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(client, "FIRST_PAUSE", timedelta(milliseconds=1))


@pytest.fixture
def proxy(s3, fixed_settings, monkeypatch):
    with closing(Proxy(s3.port)) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        yield server


@pytest.fixture
def bucket(s3):
    return s3.new_bucket()


@pytest.fixture(scope="session")
def stored(s3):
    """`stored(folder)` is the URL of a copy with the same name. Tests must not change it."""
    shared = s3.new_bucket()
    return cache(lambda folder: s3.upload(folder, f"{shared}/models/{folder.name}"))


@pytest.fixture(scope="session")
def medium(tmp_path_factory):
    """A 37 MB checkpoint, the options that cut it into several parts, and those shards."""
    import shardprep
    from support.models import save_model

    sizes = {"hidden_size": 256, "intermediate_size": 1500, "vocab_size": 12007}
    source = save_model(tmp_path_factory.mktemp("medium"), "llama", **sizes)
    options = {"tp": 2, "max_part_size": "7MB"}
    return source, options, shardprep.split(source, output=tmp_path_factory.mktemp("m"), **options)
