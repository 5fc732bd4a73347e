"""LongCat-Flash: each layer has two attentions and two MLPs, and a mixture that bypasses them."""

from shardprep.families.blocks.latent import LatentAttention
from shardprep.families.blocks.llama_like import PRE_NORMS, Mlp, add_prediction_layers
from shardprep.families.blocks.mixture import ROUTER, experts
from shardprep.families.blueprint import Blueprint
from shardprep.families.configs.config import Config

# Its prediction layer is like the first half of another.
PREDICTION_ALIASES = {
    ".mtp.layers.0.self_attn.": ".mtp.layers.0.self_attn.0.",
    ".transformer_layer.mlp.": ".mlps.0.",
}


def longcat(blueprint: Blueprint, config: Config) -> None:
    hidden, count = config.size("hidden_size"), config.size("n_routed_experts")
    depth = config.size("num_hidden_layers", otherwise=0, least=2) // 2 or config.size("num_layers")
    # The router can also pick experts that return their input.
    choices = count + config.size("zero_expert_num", least=0)
    blueprint.embedding("model.embed_tokens", config.size("vocab_size"), hidden)
    for index in range(depth):
        layer = f"model.layers.{index}"
        for half in (0, 1):
            for norm in PRE_NORMS:
                blueprint.norm(f"{layer}.{norm}.{half}", hidden)
            attention = LatentAttention(needs_query_latent=True)
            attention.add(blueprint, config, f"{layer}.self_attn.{half}")
            Mlp().add(blueprint, config, f"{layer}.mlps.{half}", config.size("ffn_hidden_size"))
        router = f"{layer}.mlp.router"
        blueprint.why_copied(router, ROUTER)
        blueprint.tensor(f"{router}.classifier.weight", choices, hidden)
        if config.get("router_bias"):
            blueprint.tensor(f"{router}.classifier.bias", choices)
        blueprint.tensor(f"{router}.e_score_correction_bias", choices)
        width = config.size("expert_ffn_hidden_size")
        experts(blueprint, f"{layer}.mlp.experts", count, hidden, width)
        blueprint.activation(f"{layer}.mlp.experts.act_fn", config.get("hidden_act"))
    blueprint.norm("model.norm", hidden)
    blueprint.head()
    add_prediction_layers(blueprint, config, depth)
