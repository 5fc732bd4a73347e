"""S3's settings, from Amazon's own library: the client knows no profiles and no single sign-on."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import botocore.session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from obstore.store import S3Store

from shardprep.base.workers import Workers
from shardprep.storage.addresses import StoreUrl
from shardprep.storage.cloud.failures import check_endpoint, one_line, unusable_settings
from shardprep.storage.cloud.service import Service
from shardprep.storage.location import Unavailable

COPY_CHUNK = 2**28  # bytes. One request may copy 5 GB, but could then outlast its time limit
_BRIEFLY = Config(connect_timeout=5, read_timeout=5, retries={"total_max_attempts": 1})
_STILL_VALID = timedelta(minutes=10)  # botocore renews credentials that have less left


class Amazon(Service):
    kind = S3Store

    def __init__(self, url: StoreUrl) -> None:
        super().__init__(url)
        self._anonymous = os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in ("1", "true")
        if endpoint := os.environ.get("AWS_ENDPOINT_URL"):
            check_endpoint(str(url), endpoint)
        try:
            self._session = botocore.session.Session()
            if not self._anonymous:
                self._credentials()
                self.settings["credential_provider"] = self._credentials
            if bundle := self._session.get_config_variable("ca_bundle"):
                self.client_options["root_certificate"] = Path(bundle).expanduser().read_bytes()
            self._settle_in(os.environ.get("AWS_REGION") or None)
        except (BotoCoreError, ClientError, ValueError) as error:
            raise unusable_settings(str(url), str(error)) from None

    def follow_bucket(self) -> bool:
        config = self._client.meta.config.merge(_BRIEFLY)  # the store may just be down
        try:
            client = self._session.create_client("s3", self.settings["region"], config=config)
            reply = client.head_bucket(Bucket=self.url.bucket)
        except ClientError as refusal:  # which names the region all the same
            reply = refusal.response
        except BotoCoreError:
            return False
        region = reply["ResponseMetadata"].get("HTTPHeaders", {}).get("x-amz-bucket-region")
        if is_elsewhere := region not in (None, "", self.settings["region"]):
            self._settle_in(region)
        return is_elsewhere

    def abort_uploads(self, keys: Sequence[str]) -> str | None:
        """Key by key, since MinIO takes no shorter prefix."""
        client, bucket = self._client, self.url.bucket

        def abort(key: str) -> None:
            pages = client.get_paginator("list_multipart_uploads").paginate(
                Bucket=bucket, Prefix=key
            )
            for upload in (upload for page in pages for upload in page.get("Uploads", ())):
                if upload["Key"] == key:
                    with suppress(client.exceptions.NoSuchUpload):
                        client.abort_multipart_upload(
                            Bucket=bucket, Key=key, UploadId=upload["UploadId"]
                        )

        try:
            Workers[str](8).run(abort, keys)
        except (BotoCoreError, ClientError) as error:
            return one_line(str(error))
        return None

    def copy_in_chunks(self, source: str, key: str, size: int) -> bool:
        if size <= COPY_CHUNK:
            return False
        client, bucket, chunk = self._client, self.url.bucket, max(COPY_CHUNK, -(-size // 10_000))
        upload, tags = {"Bucket": bucket, "Key": key}, {}

        def copy(start: int) -> None:
            tags[start // chunk + 1] = client.upload_part_copy(
                **upload,
                PartNumber=start // chunk + 1,
                CopySource={"Bucket": bucket, "Key": source},
                CopySourceRange=f"bytes={start}-{min(start + chunk, size) - 1}",
            )["CopyPartResult"]["ETag"]

        try:
            upload["UploadId"] = client.create_multipart_upload(**upload)["UploadId"]
            Workers[int](4).run(copy, range(0, size, chunk))
            parts = [{"PartNumber": number, "ETag": tags[number]} for number in sorted(tags)]
            client.complete_multipart_upload(**upload, MultipartUpload={"Parts": parts})
        except (BotoCoreError, ClientError) as error:
            raise Unavailable(
                f"The store could not copy to {self.url._replace(prefix=key)} "
                f"({one_line(str(error))}). Run the same command again: it keeps what is done."
            ) from None
        return True

    def _settle_in(self, region: str | None) -> None:
        config = Config(signature_version=botocore.UNSIGNED) if self._anonymous else None
        self._client = self._session.create_client("s3", region, config=config)
        found = self._client.meta
        endpoint = found.endpoint_url.rstrip("/")
        check_endpoint(str(self.url), endpoint)
        if (found.config.s3 or {}).get("addressing_style") == "virtual":
            endpoint = endpoint.replace("://", f"://{self.url.bucket}.")
            self.settings["virtual_hosted_style_request"] = True
        region = "us-east-1" if found.region_name in (None, "aws-global") else found.region_name
        self.settings |= {"endpoint": endpoint, "region": region}

    def _credentials(self) -> dict[str, Any]:
        if (source := self._session.get_credentials()) is None:
            raise ValueError("none were found; a public bucket takes AWS_SKIP_SIGNATURE=true")
        # A secret that was read from a file often keeps the end of its line.
        key, secret, token = ((text or "").strip() for text in source.get_frozen_credentials()[:3])
        if not re.fullmatch("[ -~]*", key + token):
            raise ValueError("they hold characters that can't be sent")
        keys = {"access_key_id": key, "secret_access_key": secret, "token": token or None}
        return keys | {"expires_at": datetime.now(UTC) + _STILL_VALID}
