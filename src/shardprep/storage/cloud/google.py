"""Google's settings. The client knows keys and logins, and google-auth the other kinds."""

import os
from collections.abc import Sequence
from datetime import UTC
from functools import cached_property
from pathlib import Path
from typing import Any

from obstore.store import GCSStore

from shardprep.base.errors import ShardprepError, needing_extra
from shardprep.base.json_files import parse_object
from shardprep.storage.addresses import StoreUrl
from shardprep.storage.cloud.failures import check_endpoint, unusable_settings
from shardprep.storage.cloud.service import Service

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_MISSHAPEN = (ValueError, TypeError, LookupError, AttributeError)  # a file or a reply
_KNOWN_TO_THE_CLIENT = ("service_account", "authorized_user")
# The client's own variables, which it puts before the application default credentials.
_CHOSEN_FIRST = (
    *("GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_PATH", "GOOGLE_SERVICE_ACCOUNT_KEY"),
    "GOOGLE_BEARER_TOKEN",
)


class Google(Service):
    kind = GCSStore

    def __init__(self, url: StoreUrl) -> None:
        super().__init__(url)
        if host := os.environ.get("STORAGE_EMULATOR_HOST"):
            base = host if "://" in host else f"http://{host}"
            self.settings = {"base_url": base.rstrip("/"), "skip_signature": True}
            # For a write the client wants a token all the same, and would ask the metadata address.
            self.settings["credential_provider"] = lambda: {"token": "none", "expires_at": None}
        elif path := _credentials_file():
            self._sign_in(path)
        if endpoint := self.settings.get("base_url") or os.environ.get("GOOGLE_BASE_URL"):
            check_endpoint(str(url), endpoint)

    def abort_uploads(self, keys: Sequence[str]) -> str | None:
        return "shardprep can't list them in Google Cloud Storage"

    def _sign_in(self, path: Path) -> None:
        """A file that fails is an error: the machine's own identity never stands in for it."""
        try:
            self._path, self._fields = path, parse_object(path.read_bytes(), str(path))
        except (ShardprepError, OSError) as error:
            raise unusable_settings(str(self.url), str(error)) from None
        if self._fields.get("type") in _KNOWN_TO_THE_CLIENT:
            self.settings["application_credentials"] = str(path)
        else:
            self.settings["credential_provider"] = self._token

    @cached_property
    def _credentials(self) -> Any:
        return _keyless_credentials(self._fields)

    def _token(self) -> dict[str, Any]:
        with needing_extra("cloud"):
            from google.auth.exceptions import GoogleAuthError
            from google.auth.transport.requests import Request

        try:
            if not (credentials := self._credentials).valid:
                credentials.refresh(Request())
        except (GoogleAuthError, OSError, *_MISSHAPEN) as error:
            reason = " ".join(" ".join(map(str, error.args)).split())
            raise ValueError(f"{self._path}: {reason}") from None
        expiry = credentials.expiry and credentials.expiry.replace(tzinfo=UTC)
        return {"token": credentials.token, "expires_at": expiry}


def _credentials_file() -> Path | None:
    if any(map(os.environ.get, _CHOSEN_FIRST)):
        return None
    if os.environ.get("GOOGLE_SKIP_SIGNATURE", "").lower() in ("1", "true"):
        return None
    if chosen := os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
        return Path(chosen)
    home = os.environ.get("CLOUDSDK_CONFIG") or os.path.expanduser("~/.config/gcloud")
    path = Path(home, "application_default_credentials.json")
    return path if os.path.exists(path) else None


def _keyless_credentials(fields: dict[str, Any]) -> Any:
    """By each kind's own class: `google.auth.default` would also go asking for a project."""
    from google.auth import (  # slow to import
        aws,
        external_account_authorized_user,
        identity_pool,
        impersonated_credentials,
        pluggable,
    )

    match fields:
        case {"type": "impersonated_service_account"}:
            build = impersonated_credentials.Credentials.from_impersonated_service_account_info
        case {"type": "external_account_authorized_user"}:
            return external_account_authorized_user.Credentials.from_info(fields)
        case {"type": "external_account", "credential_source": {"environment_id": _}}:
            build = aws.Credentials.from_info
        case {"type": "external_account", "credential_source": {"executable": _}}:
            build = pluggable.Credentials.from_info
        case {"type": "external_account"}:
            build = identity_pool.Credentials.from_info
        case _:
            raise ValueError(f"its type, {fields.get('type')}, is not known")
    return build(fields, scopes=_SCOPES)
