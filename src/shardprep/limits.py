"""Bounds on untrusted input, each well above any real model. docs/format.md lists them."""

HEADER_BYTES = 32_000_000  # one safetensors header or zip directory
PICKLE_BYTES = 16_000_000
PICKLE_STEPS = 3_000_000
JSON_BYTES = 128_000_000  # an index or a manifest
CONFIG_BYTES = 8_000_000
SMALL_FILE_BYTES = 256_000_000  # a tokenizer file
TENSORS = 500_000
DIMENSIONS = 8
RANKS = 1024
