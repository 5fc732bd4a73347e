"""A reader for each way of storing a weight. Each gives an `Encoding`, or None if it is another."""

from shardprep.encodings.formats.awq import read_awq
from shardprep.encodings.formats.gpt_oss import read_gpt_oss
from shardprep.encodings.formats.gptq import read_gptq
from shardprep.encodings.formats.packed_integers import read_packed_integers
from shardprep.encodings.formats.scaled_bytes import read_scaled_bytes

READERS = (read_awq, read_gptq, read_packed_integers, read_gpt_oss, read_scaled_bytes)
