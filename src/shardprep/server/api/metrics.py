"""What /metrics reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60)

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)

RESPONSES = Counter(
    "shardprep_responses", "Answers to requests for completions.", ["status"], registry=REGISTRY
)
PROMPT_TOKENS = Counter("shardprep_prompt_tokens", "Tokens sent to replicas.", registry=REGISTRY)
GENERATED_TOKENS = Counter(
    "shardprep_generated_tokens", "Tokens that a replica made.", ["replica"], registry=REGISTRY
)
FIRST_TOKEN = Histogram(
    "shardprep_time_to_first_token_seconds",
    "From a request's admission.",
    buckets=_SECONDS,
    registry=REGISTRY,
)
NEXT_TOKEN = Histogram(
    "shardprep_time_between_tokens_seconds", "Within a choice.", buckets=_SECONDS, registry=REGISTRY
)
PLACES = Gauge("shardprep_places_taken", "Choices that count to --max-requests.", registry=REGISTRY)
SEQUENCES = Gauge(
    "shardprep_replica_sequences", "Choices running or waiting.", ["replica"], registry=REGISTRY
)
UP = Gauge("shardprep_replica_up", "Whether it can answer.", ["replica"], registry=REGISTRY)
