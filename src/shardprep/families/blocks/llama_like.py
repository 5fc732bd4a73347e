"""Decoders laid out as `model.layers.N`, put together from an attention block and an MLP."""

from collections.abc import Callable
from dataclasses import dataclass

from shardprep.families.blocks.attention import GroupedAttention
from shardprep.families.blocks.feed_forward import Mlp
from shardprep.families.blueprint import Blueprint
from shardprep.families.configs.config import Config

Block = Callable[[Blueprint, Config, str, int], None]  # takes the layer's name and index

PRE_NORMS = ("input_layernorm", "post_attention_layernorm")


@dataclass(frozen=True)
class LlamaLike:
    attention: Block = GroupedAttention()  # noqa: RUF009 (frozen)
    feed_forward: Block = Mlp()  # noqa: RUF009 (frozen)
    norms: tuple[str, ...] = PRE_NORMS
    final_norm: str = "norm"
    norm_bias: bool = False
    head_bias: bool = False
    prediction_layers: bool = False  # extra layers after the last, for speculative decoding

    def __call__(self, blueprint: Blueprint, config: Config, body: str = "model") -> None:
        hidden, layers = config.size("hidden_size"), config.size("num_hidden_layers")
        blueprint.embedding(f"{body}.embed_tokens", config.size("vocab_size"), hidden)
        for index in range(layers):
            layer = f"{body}.layers.{index}"
            for norm in self.norms:
                blueprint.norm(f"{layer}.{norm}", hidden, self.norm_bias)
            self.attention(blueprint, config, layer, index)
            self.feed_forward(blueprint, config, layer, index)
        blueprint.norm(f"{body}.{self.final_norm}", hidden, self.norm_bias)
        blueprint.head(bias=self.head_bias)
        if self.prediction_layers:
            # transformers skips the first of them even where the config counts none.
            extra = min(config.size("num_nextn_predict_layers", otherwise=1, least=0) or 1, layers)
            blueprint.ignored += ["mtp.", *(f"layers.{layers + index}." for index in range(extra))]
