"""Shards in real ranks against a checkpoint in plain transformers."""

from support.models import logits_of, plain_model, relative_error, tokens_of
from support.ranks import outputs_of


def assert_right(launch, source, shards):
    plain = plain_model(source)
    expected, tokens = logits_of(plain), tokens_of(plain)
    for logits, generated in launch.run(outputs_of, "load", shards, dtype="float32"):
        assert relative_error(logits, expected) < 1e-5 and generated == tokens
