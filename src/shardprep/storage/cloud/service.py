"""What differs between the clouds: where their settings are, and what each can clean up."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from obstore.store import AzureStore, GCSStore, S3Store

from shardprep.storage.addresses import StoreUrl
from shardprep.storage.cloud.failures import check_endpoint, unusable_settings

Store = S3Store | GCSStore | AzureStore

# The client's name for a setting, and its names in a connection string and for the `az` command.
_AZURE_SETTINGS = (
    ("account_name", "accountname", "AZURE_STORAGE_ACCOUNT"),
    ("account_key", "accountkey", "AZURE_STORAGE_KEY"),
    ("sas_key", "sharedaccesssignature", "AZURE_STORAGE_SAS_TOKEN"),
    ("endpoint", "blobendpoint", "AZURE_STORAGE_ENDPOINT"),
)


class Service:
    """`settings` are those that the client would not find by itself."""

    kind: Callable[..., Store]

    def __init__(self, url: StoreUrl) -> None:
        self.url = url
        self.settings: dict[str, Any] = {}
        self.client_options: dict[str, Any] = {"allow_http": True}  # if the endpoint says so

    def follow_bucket(self) -> bool:
        """After an error: true if the bucket is in another place, and the settings now say so."""
        return False

    def abort_uploads(self, keys: Sequence[str]) -> str | None:
        """Those that a killed process left. Returns why some may still be there."""
        return None

    def copy_in_chunks(self, source: str, key: str, size: int) -> bool:
        """False if one request can copy an object of this size, which is left to the caller."""
        return False


class Azure(Service):
    """It drops a blob's uncommitted blocks by itself, when that blob is next written."""

    kind = AzureStore

    def __init__(self, url: StoreUrl) -> None:
        super().__init__(url)
        fields = os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "").split(";")
        pairs = (field.strip().partition("=") for field in fields)
        given = {key.lower(): value for key, _, value in pairs}
        if suffix := given.get("endpointsuffix"):
            given.setdefault("blobendpoint", f"https://{given.get('accountname')}.blob.{suffix}")
        for name, field, variable in _AZURE_SETTINGS:
            if value := given.get(field) or os.environ.get(variable):
                self.settings[name] = value.strip()
        if given.get("usedevelopmentstorage"):
            self.settings["use_emulator"] = True
        elif not (self.settings.get("account_name") or "AZURE_STORAGE_ACCOUNT_NAME" in os.environ):
            raise unusable_settings(str(url), "no storage account is named")
        if endpoint := self.settings.get("endpoint"):
            check_endpoint(str(url), endpoint)
        # The client puts this after every other credential but the machine's own identity.
        home = os.environ.get("AZURE_CONFIG_DIR") or os.path.expanduser("~/.azure")
        if any(Path(home).glob("msal_token_cache.*")):
            self.settings["use_azure_cli"] = True
