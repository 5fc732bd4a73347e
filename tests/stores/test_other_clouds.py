"""Azure against its emulator. Google's client against MinIO, which speaks the same XML API."""

from contextlib import closing

import obstore
import pytest
from obstore.store import AzureStore

import shardprep
from support.models import folder_bytes
from support.stores import AZURE_ACCOUNT, AZURE_KEY, Azurite, program


@pytest.fixture(scope="module")
def azurite(tmp_path_factory):
    if not program("azurite-blob"):
        pytest.skip("scripts/install-servers found no npm to install Azurite with")
    with closing(Azurite(tmp_path_factory.mktemp("azurite"))) as server:
        yield server


@pytest.fixture
def container(azurite, monkeypatch):
    fields = f"AccountName={AZURE_ACCOUNT};AccountKey={AZURE_KEY};BlobEndpoint={azurite.endpoint};"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", f"DefaultEndpointsProtocol=http;{fields}")
    return azurite.new_container()


def round_trip(root, files_of, medium, tmp_path):
    source, options, expected = medium
    shards = shardprep.split(source, output=f"{root}/shards", **options)
    assert files_of(shards) == folder_bytes(expected)
    again = shardprep.split(shards, 1, f"{root}/again")
    assert files_of(again) == folder_bytes(shardprep.split(expected, 1, tmp_path / "again"))
    shardprep.split(shards, 3, again, force=True)
    shardprep.verify(again, source=source)
    assert len(files_of(again)) == len(folder_bytes(tmp_path / "again")) + 2


def test_azure(azurite, container, medium, tmp_path):
    def files_of(url):
        settings = {"account_name": AZURE_ACCOUNT, "account_key": AZURE_KEY}
        settings |= {"endpoint": azurite.endpoint, "client_options": {"allow_http": True}}
        store = AzureStore.from_url(url, **settings)
        names = [meta["path"] for meta in obstore.list(store).collect()]
        return {name: bytes(obstore.get(store, name).bytes()) for name in names}

    round_trip(container, files_of, medium, tmp_path)


def test_azure_s_settings_and_refusals(azurite, container, tiny, monkeypatch):
    with pytest.raises(shardprep.ShardprepError, match="HTTP 404 ContainerNotFound: The spec"):
        shardprep.info("az://no-such-container/x")
    shardprep.split(tiny("llama"), 2, container)
    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING")
    with pytest.raises(shardprep.ShardprepError, match="no storage account is named"):
        shardprep.info(container)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", AZURE_ACCOUNT)
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", azurite.endpoint)
    monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", "sv=2023-11-03&sp=rl&sr=c&se=2099-01-01&sig=hush")
    with pytest.raises(shardprep.ShardprepError, match="HTTP 403 Auth") as raised:
        shardprep.info(container)
    assert "hush" not in str(raised.value)
    monkeypatch.setenv("AZURE_STORAGE_KEY", AZURE_KEY)
    shardprep.verify(container)


def test_google(s3, medium, tmp_path):
    root = s3.new_bucket(anyone_may=["s3:*"]).replace("s3:", "gs:")
    round_trip(root, s3.files, medium, tmp_path)
    with pytest.raises(shardprep.ShardprepError, match=r"HTTP 403 AccessDenied.*GOOGLE_APP"):
        shardprep.info(s3.new_bucket().replace("s3:", "gs:"))
