"""The text model of Llama 3.2 Vision."""

from dataclasses import dataclass

from shardprep.families.blocks.attention import NO_BIAS, QK_NORM_NO_BIAS, heads_of
from shardprep.families.blocks.llama_like import LlamaLike
from shardprep.families.blueprint import Blueprint
from shardprep.families.configs.config import Config
from shardprep.geometry.axes import KeyValue, Query

_EXTRA_TOKENS = 8  # in its embedding, such as the image's. The head can't predict them


def _attention(blueprint: Blueprint, config: Config, layer: str, index: int) -> None:
    """Some layers attend to the image's states, which every rank has whole."""
    listed, heads = config.items("cross_attention_layers"), heads_of(config)
    crosses = index in (range(3, 40, 5) if listed is None else listed)
    module = f"{layer}.{'cross' if crosses else 'self'}_attn"
    (QK_NORM_NO_BIAS if crosses else NO_BIAS).add(blueprint, config, module)
    blueprint.resize(module, num_heads=Query(heads, 1), num_key_value_heads=KeyValue(heads, 1))
    for gated in ("attn", "mlp") if crosses else ():
        blueprint.tensor(f"{layer}.cross_attn_{gated}_gate", 1)


@dataclass(frozen=True)
class _Mllama(LlamaLike):
    def __call__(self, blueprint: Blueprint, config: Config, body: str = "model") -> None:
        blueprint.tie_head = False
        super().__call__(blueprint, config, body)
        tokens = config.size("vocab_size") + _EXTRA_TOKENS
        blueprint.embedding(f"{body}.embed_tokens", tokens, config.size("hidden_size"))


MLLAMA = _Mllama(_attention)
