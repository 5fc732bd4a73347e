"""Mixtures and latent attention against plain transformers, in real DeepSpeed ranks."""

from support.every_type import proof_of
from support.tiny.mixtures import MIXTURES

TestMixtures = proof_of(MIXTURES)
