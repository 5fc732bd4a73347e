"""Our keys in the engines' `--model-loader-extra-config`, and the model that they lead to."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from shardprep.base.errors import ShardprepError

if TYPE_CHECKING:  # an engine imports this module for all its users
    from shardprep.loader.source import StoredModel


@dataclass(frozen=True)
class ExtraConfig:
    url: str | None = None  # where the weights are, if not in the model's folder
    verify: bool = True
    packed: bool = True  # whether the codes of `--quantize` stay codes

    @classmethod
    def take(cls, given: Mapping[str, Any]) -> tuple["ExtraConfig", dict[str, Any]]:
        """Also gives the other keys, which are the engine's."""
        rest = dict(given)
        url, verify = rest.pop("url", None), rest.pop("verify", True)
        packed = rest.pop("packed", True)
        if not (isinstance(url, str | None) and type(verify) is type(packed) is bool):
            raise ShardprepError(
                'In --model-loader-extra-config, "url" takes a string, and "verify" and "packed" '
                "true or false."
            )
        return cls(url, verify, packed), rest

    def open(
        self,
        address: str,
        revision: str | None,
        token: str | bool | None = None,
        cache_dir: str | None = None,
    ) -> "StoredModel":
        from shardprep.loader.source import LoadOptions, StoredModel
        from shardprep.storage.opening import is_own_folder

        def opened(path: str, revision: str | None) -> StoredModel:
            options = LoadOptions(
                path, revision=revision, token=token, cache_dir=cache_dir, verify=self.verify
            )
            return StoredModel(options.open(), options)

        stored = opened(address, None if is_own_folder(address) else revision)
        # A draft model has the same extra config as its target, but may be another folder.
        if not (self.url and stored.manifest):
            return stored
        remote = opened(self.url, None)
        if remote.identity() != stored.identity():
            raise ShardprepError(
                f"{address} and {remote.location.label} are different splits. Run "
                "`shardprep pull --no-weights` for that URL again."
            )
        return remote
