"""Checks that only models with state-space or linear layers need. The table says which."""

from shardprep.families.blocks.llama_like import FULL, LINEAR, SLIDING, listed_kind
from shardprep.families.blocks.nemotron_h import LETTERS, layer_kinds, spelled_out
from shardprep.families.configs.config import OLD_LAYER_KINDS, Config, overriding
from shardprep.families.configs.rules import check_routing

# Old keys that nothing here reads, each with the field whose type transformers holds it to.
_NEMOTRON_SPELLINGS = {
    "mamba_expand": "expand",
    "mamba_dt_min": "time_step_min",
    "mamba_dt_max": "time_step_max",
    "mamba_dt_init_floor": "time_step_floor",
}


def one_kind_each(config: Config) -> None:
    kinds = config.items("layer_types")
    if kinds is not None and len(kinds) != config.size("num_hidden_layers"):
        raise config.wrong("layer_types", "a list with an entry for each layer")
    if config.declares("sliding_window") and SLIDING in (kinds or ()):
        config.size("sliding_window")


def kinds_are_derived(config: Config) -> None:
    for key in ("layer_types", "layers_block_type", "layers_num_experts"):
        if key in config.given:
            raise config.wrong(key, "left out: this model's other settings give its layers' kinds")


def _scan(config: Config, chunk_key: str, limit_key: str) -> None:
    config.size(chunk_key)
    if config.gives(limit_key) and len(config.items(limit_key) or ()) < 2:
        raise config.wrong(limit_key, "a list of the least and the greatest step")


def mamba2(config: Config) -> None:
    _scan(config, "mamba_chunk_size", "time_step_limit")


def falcon_h1(config: Config) -> None:
    for key, count in (("mlp_multipliers", 2), ("ssm_multipliers", 5)):
        if (factors := config.items(key)) is not None and len(factors) != count:
            raise config.wrong(key, f"a list of {count} numbers")
    multipliers_are_set(config)


def multipliers_are_set(config: Config) -> None:
    for key in config.schema.fields:
        if key.endswith(("_multiplier", "logits_scaling")) and config.get(key) is None:
            raise config.missing(key)


def jamba_routing(config: Config) -> None:
    if config.size("num_experts", least=0) > 1:
        check_routing(config)


def nemotron_h(config: Config) -> None:
    for old, key in _NEMOTRON_SPELLINGS.items():
        field = config.schema.fields[key]
        if old in config.given and not field.accepts(config.given[old]):
            raise config.wrong(old, field.expected)
    if config.given.get("layer_types", ()) is None:
        raise config.wrong("layer_types", "a list, or left out")
    if LINEAR in (kinds := layer_kinds(config)):
        chunk = overriding(config, "mamba_chunk_size", "chunk_size")
        _scan(config, chunk, overriding(config, "mamba_dt_limit", "time_step_limit"))
    if "moe" in kinds:
        check_routing(config)
    if (listed := config.items("mtp_layers_block_type")) in (None, [FULL, "moe"]):
        spelled_out(config, "mtp_hybrid_override_pattern")
    elif config.get("num_nextn_predict_layers") and not all(
        OLD_LAYER_KINDS.get(kind, kind) in LETTERS.values() for kind in listed or ()
    ):
        raise config.wrong("mtp_layers_block_type", f"a list of {' or '.join(LETTERS.values())}")


def olmo_hybrid(config: Config) -> None:
    depth = config.size("num_hidden_layers")
    if config.get("layer_types") is None:
        config.size("num_hidden_layers", least=2)
    elif {listed_kind(config, index) for index in range(depth)} != {FULL, LINEAR}:
        raise config.wrong("layer_types", f"a list with both {FULL} and {LINEAR}")
