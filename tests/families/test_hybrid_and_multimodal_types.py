"""Hybrid and multimodal models against plain transformers, in real DeepSpeed ranks."""

from support.every_type import proof_of
from support.tiny.hybrid import HYBRID
from support.tiny.multimodal import MULTIMODAL

TestHybrid = proof_of(HYBRID)
TestMultimodal = proof_of(MULTIMODAL)
