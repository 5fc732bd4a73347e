"""What the command tells the server."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Settings:
    shards: str
    revision: str | None
    tp: int
    side_files: str  # a local folder with the config and the tokenizer
    name: str
    replicas: int | None
    max_requests: int | None
    cache_tokens: int | None
    api_key: str | None = field(repr=False)
