"""A tiny config with its counts and widths drawn at random."""

import copy

_WIDTHS = ("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size")
_WIDTHS += ("moe_shared_expert_intermediate_size", "share_expert_dim")
_EXPERTS = ("n_routed_experts", "num_experts", "num_local_experts")
# The keys that count a mixer's groups and its heads.
_MIXERS = {
    "n_groups": "mamba_num_heads",
    "mamba_n_groups": "mamba_n_heads",
    "linear_num_key_heads": "linear_num_value_heads",
}


def uneven(values, random, tp):
    """Every rank gets a head. Only keys that `values` has are set."""
    values = copy.deepcopy(values)
    text = values.get("text_config", values)

    def heads_in(groups):
        return groups * random.choice([n for n in range(1, 6) if tp <= groups * n <= 21])

    def some_groups():
        return random.choice([1, 2, 3, 5, 7])

    heads = heads_in(groups := some_groups())
    drawn = {"num_key_value_heads": groups, "num_sliding_attention_heads": heads_in(groups)}
    if "kv_lora_rank" in text:
        drawn["num_key_value_heads"] = heads
    elif "o_groups" in text:
        drawn |= {
            "num_key_value_heads": 1,
            "o_groups": groups,
            "o_lora_rank": random.randint(tp, 9),
        }
    elif text.get("model_type") == "mimo_v2_flash":  # whose sliding layers have twice the groups
        heads *= 2
    divisors = [n for n in range(1, heads + 1) if heads % n == 0]
    drawn |= {"num_attention_heads": heads, "num_global_key_value_heads": random.choice(divisors)}
    drawn |= {"hidden_size": 8 * heads, "vocab_size": random.randint(503, 520)}
    for groups_key, heads_key in _MIXERS.items():
        drawn[groups_key] = some_groups()
        drawn[heads_key] = heads_in(drawn[groups_key])
    drawn["mamba_d_ssm"] = 6 * drawn["mamba_n_heads"]
    # transformers' grouped product takes only rows of whole 16 bytes.
    drawn |= {key: 4 * random.randint(1, 50) for key in _WIDTHS}
    drawn |= dict.fromkeys(_EXPERTS, random.choice([3, 5, 7, 11]))

    vision = values.get("vision_config", {})
    vision |= {key: drawn["hidden_size"] for key in vision if vision[key] == text["hidden_size"]}
    text |= {key: value for key, value in drawn.items() if key in text}
    return values
