"""Models with layers that keep a state in place of attention."""

from dataclasses import replace

from shardprep.families.blocks.delta_net import hybrid_attention
from shardprep.families.blocks.llama_like import LlamaLike
from shardprep.families.blocks.mixture import QWEN_SHARED, Mixture
from shardprep.families.configs.rotary import Rotary
from shardprep.families.table.family import Family

_QUARTER = Rotary(share=0.25)
_QWEN3_5 = LlamaLike(hybrid_attention, prediction_layers=True)

HYBRID: dict[str, Family] = {
    "qwen3_5_moe_text": Family(
        replace(_QWEN3_5, feed_forward=Mixture(shared=QWEN_SHARED)),
        rotary=_QUARTER,
        ignored=("visual.",),
    ),
    "qwen3_5_text": Family(_QWEN3_5, rotary=_QUARTER, ignored=("visual.",)),
}
