"""A tiny config for every supported model type, and for each switch that changes tensors."""

from support.tiny.hybrid import HYBRID
from support.tiny.mixtures import MIXTURES
from support.tiny.multimodal import MULTIMODAL
from support.tiny.text import TEXT

TINY_CONFIGS = TEXT | MIXTURES | HYBRID | MULTIMODAL
