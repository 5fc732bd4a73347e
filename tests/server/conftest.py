import warnings

import pytest

import shardprep
from support.models import save_model
from support.serving import Server, byte_tokenizer, until


@pytest.fixture(autouse=True)
def quiet_client():
    """OpenAI's client says only "deprecated" of /v1/completions."""
    warnings.filterwarnings("ignore", "deprecated$")


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("served"), "llama", max_position_embeddings=8192)
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def shards(source, tmp_path_factory):
    return shardprep.split(source, 2, tmp_path_factory.mktemp("served-tp2-"))


@pytest.fixture(scope="session")
def shared_server(shards):
    with Server(shards, "--replicas", 2, "--max-requests", 12, key="sesame") as server:
        yield server.ready()


@pytest.fixture
def server(shared_server):
    """Two replicas at tp=2. Every test must leave it idle and unharmed."""
    yield shared_server
    until(shared_server.is_idle, 30)
    assert "Traceback" not in shared_server.log and shared_server.metric("replica_up") == 2


@pytest.fixture
def client(server):
    with server.client() as client:
        yield client
