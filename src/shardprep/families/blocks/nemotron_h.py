"""Nemotron-H and Nemotron 3. Each layer is one norm and one mixer, of any of four kinds."""

from shardprep.families.blocks.attention import NO_BIAS
from shardprep.families.blocks.llama_like import FULL, LINEAR, Mlp, listed_kind
from shardprep.families.blocks.mamba import Mamba2, mamba_heads
from shardprep.families.blocks.mixture import ROUTER, SELECTION_BIAS, experts
from shardprep.families.blueprint import Blueprint
from shardprep.families.configs.config import Config, overriding

LETTERS = {"M": LINEAR, "E": "moe", "*": FULL, "-": "mlp"}
_LATENT = "every expert reads and writes this narrower state"
_MLP = Mlp(("up_proj",), bias="mlp_bias", activation_keys=("mlp_hidden_act",))


def nemotron_h(blueprint: Blueprint, config: Config) -> None:
    hidden, blueprint.tie_head = config.size("hidden_size"), False  # it has no tie to make
    blueprint.embedding("backbone.embeddings", config.size("vocab_size"), hidden)
    for index, kind in enumerate(kinds := layer_kinds(config)):
        blueprint.norm(f"backbone.layers.{index}.norm", hidden)
        _MIXERS[kind](blueprint, config, f"backbone.layers.{index}.mixer")
    if not blueprint.attentions:
        key = "layer_types" if config.get("layer_types") is not None else "hybrid_override_pattern"
        raise config.wrong(key, f"given a Mamba or attention layer among its {len(kinds)}")
    blueprint.norm("backbone.norm_f", hidden)
    blueprint.head()
    blueprint.predictions.append("mtp.")


def layer_kinds(config: Config) -> list[str]:
    """They give the depth too: num_hidden_layers is ignored."""
    if (listed := config.items("layer_types")) is None:
        return spelled_out(config, "hybrid_override_pattern")
    kinds = [listed_kind(config, index) for index in range(len(listed))]
    if not set(kinds) <= set(_MIXERS):
        raise config.wrong("layer_types", f"a list of {' or '.join(_MIXERS)}")
    return kinds


def spelled_out(config: Config, key: str) -> list[str]:
    pattern = config.get(key, "ME*-")
    if not isinstance(pattern, str) or not set(pattern) <= set(LETTERS):
        raise config.wrong(key, f"one of {' '.join(LETTERS)} for each layer")
    return [LETTERS[letter] for letter in pattern]


def _mamba(blueprint: Blueprint, config: Config, module: str) -> None:
    mixer = Mamba2(
        mamba_heads(config, "mamba_num_heads", overriding(config, "mamba_n_groups", "n_groups")),
        config.size("mamba_head_dim"),
        config.size("ssm_state_size"),
        config.size(overriding(config, "mamba_d_conv", "conv_kernel")),
        config.flag(overriding(config, "mamba_conv_bias", "use_conv_bias")),
        config.flag("use_bias"),
        config.flag("use_bias"),
    )
    mixer.add(blueprint, module, config.size("hidden_size"))
    blueprint.activation(f"{module}.act", config.get("mamba_hidden_act"))


def _mlp(blueprint: Blueprint, config: Config, module: str) -> None:
    _MLP.add(blueprint, config, module, config.size("intermediate_size"))


def _mixture(blueprint: Blueprint, config: Config, module: str) -> None:
    hidden, count = config.size("hidden_size"), config.size("n_routed_experts")
    blueprint.tensor(f"{module}.gate.weight", count, hidden)
    blueprint.tensor(f"{module}.{SELECTION_BIAS}", count)
    blueprint.why_copied(f"{module}.gate", ROUTER)
    if latent := config.size("moe_latent_size", otherwise=0):
        for name, shape in (("fc1", (latent, hidden)), ("fc2", (hidden, latent))):
            blueprint.linear(f"{module}.{name}_latent_proj", *shape, config.flag("mlp_bias"))
            blueprint.why_copied(f"{module}.{name}_latent_proj", _LATENT)
    width = config.size("moe_intermediate_size")
    experts(blueprint, f"{module}.experts", count, latent or hidden, width, ("up_proj",))
    blueprint.activation(f"{module}.experts.act_fn", config.get("mlp_hidden_act"))
    shared = config.size("moe_shared_expert_intermediate_size", least=0)
    _MLP.add(
        blueprint, config, f"{module}.shared_experts", shared or config.size("intermediate_size")
    )


_MIXERS = {LINEAR: _mamba, "moe": _mixture, FULL: NO_BIAS.add, "mlp": _mlp}
