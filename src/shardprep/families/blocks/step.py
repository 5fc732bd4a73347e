"""Step 3.5, the text model of Step 3.7. Its sliding layers have more query heads."""

from shardprep.families.blocks.attention import QK_NORM
from shardprep.families.blocks.llama_like import SLIDING, LlamaLike, Mlp, listed_kind
from shardprep.families.blocks.mixture import ROUTER, SELECTION_BIAS, experts, stored_stack
from shardprep.families.blueprint import Blueprint
from shardprep.families.configs.config import Config, layer_size
from shardprep.geometry.axes import Query

_STORED_AS = {
    ".mlp.gate.e_score_correction_bias": ".moe.router_bias",
    ".mlp.gate.": ".moe.gate.",
    ".mlp.experts.": ".moe.experts.",
    ".mlp.shared_experts.": ".share_expert.",
}
_MLP = Mlp(bias="mlp_bias", activation_keys=())  # always SiLU


def _query_heads(config: Config, index: int) -> int:
    if "per_layer_config" in config.given:
        return layer_size(config, index, "num_attention_heads")
    count, key = config.size("num_attention_heads"), "attention_other_setting"
    if config.get("layer_types") is None or listed_kind(config, index) != SLIDING:
        return count
    if sliding := config.size("num_sliding_attention_heads", otherwise=0):
        return sliding
    other = config.get(key) or {}
    count = other.get("num_attention_heads", count) if isinstance(other, dict) else 0
    if type(count) is not int or count < 1:
        raise config.wrong(key, "an object with a whole number from 1 as its num_attention_heads")
    return count


def _attention(blueprint: Blueprint, config: Config, layer: str, index: int) -> None:
    module = f"{layer}.self_attn"
    heads = config.heads(_query_heads(config, index), config.size("num_key_value_heads"))
    QK_NORM.add(blueprint, config, module, heads)
    blueprint.tensor(f"{module}.g_proj.weight", Query(heads, 1), config.size("hidden_size"))
    blueprint.resize(module, num_heads=Query(heads, 1))


def _is_sparse(config: Config, index: int) -> bool:
    if config.get("mlp_layer_types") is not None:
        return bool(config.of_layer("mlp_layer_types", index) == "sparse")
    if (listed := config.get("moe_layers_enum")) is not None:
        items = listed.split(",") if isinstance(listed, str) else config.items("moe_layers_enum")
        numbers = [number for item in items or () if (number := str(item).strip())]
        if not all(number.isdecimal() and len(number) < 10 for number in numbers):
            raise config.wrong("moe_layers_enum", "layers' numbers, with commas between them")
        return index in map(int, numbers)
    return bool(config.of_layer("moe_layer_freq", index, index >= 3))


def _feed_forward(blueprint: Blueprint, config: Config, layer: str, index: int) -> None:
    if not _is_sparse(config, index):
        _MLP(blueprint, config, layer, index)
        return
    module, hidden = f"{layer}.mlp", config.size("hidden_size")
    count, stacks = config.size("n_routed_experts"), f"{module}.experts"
    blueprint.tensor(f"{module}.gate.weight", count, hidden)
    blueprint.tensor(f"{module}.{SELECTION_BIAS}", count)
    blueprint.why_copied(f"{module}.gate", ROUTER)
    experts(blueprint, stacks, count, hidden, config.size("moe_intermediate_size"))
    for name in ("gate_proj", "up_proj", "down_proj"):
        stored_stack(blueprint, f"{layer}.moe.{name}.weight", stacks, count, (name,))
    _MLP.add(
        blueprint, config, f"{module}.shared_experts", config.size("share_expert_dim", least=0)
    )


STEP = LlamaLike(_attention, _feed_forward, prediction_layers=True, stored_as=_STORED_AS)
