"""Bounds on untrusted input, each well above any real model. docs/format.md lists them."""

HEADER_BYTES = 32_000_000  # one safetensors header or zip directory
PICKLE_BYTES = 16_000_000
PICKLE_STEPS = 3_000_000
JSON_BYTES = 128_000_000  # an index or a manifest
# Parsed, a JSON value can take 200 bytes, however few it had in the file.
JSON_VALUES = 6_000_000  # a manifest has 12 for each tensor at most
INDEX_VALUES = 1_000_000
CONFIG_BYTES = 8_000_000
SIDE_FILE_BYTES = 256_000_000  # a tokenizer file
TENSORS = 500_000
WEIGHT_FILES = 100_000
DIMENSIONS = 8
RANKS = 1024
