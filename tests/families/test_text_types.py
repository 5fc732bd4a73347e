"""Text models against plain transformers, in real DeepSpeed ranks."""

from support.every_type import proof_of
from support.tiny.text import TEXT

TestText = proof_of(TEXT)
