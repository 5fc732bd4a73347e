"""Models from before Llama."""

from functools import partial

from shardprep.families.blocks import classic
from shardprep.families.blocks.t5 import t5
from shardprep.families.configs import quirks
from shardprep.families.configs.rotary import Rotary
from shardprep.families.table.family import Family

_older = partial(Family, token_head="classifier")

OLDER: dict[str, Family] = {
    "bloom": _older(classic.bloom, returns_tuples=True),
    "codegen": _older(classic.codegen, checks=(quirks.gptj,)),
    "falcon": _older(classic.falcon, checks=(quirks.falcon,), returns_tuples=True),
    "gpt2": _older(classic.gpt2),
    "gpt_bigcode": _older(classic.gpt_bigcode),
    "gpt_neo": _older(classic.gpt_neo, checks=(quirks.gpt_neo,), returns_tuples=True),
    "gpt_neox": _older(
        classic.gpt_neox,
        rotary=Rotary(0.25, "rotary_pct"),
        aliases={"gpt_neox.": "", "embed_out.": "lm_head."},
    ),
    "gptj": _older(classic.gptj, checks=(quirks.gptj,)),
    "mpt": _older(classic.mpt, returns_tuples=True, context_key="max_seq_len"),
    "opt": _older(classic.opt, checks=(quirks.padding_is_a_token,)),
    "t5": _older(t5, {"F16": r"\.wo\.weight$"}, (quirks.t5,)),
}
