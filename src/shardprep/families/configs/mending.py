"""Configs whose meaning is plain, but which transformers trips over. Loading mends them."""

from collections.abc import Mapping
from typing import Any

from shardprep.families.configs.config import LOADS_AS, Config
from shardprep.families.configs.rotary import is_scaled

_NEED_A_HEAD_SIZE = ("glm", "hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")
_INDEXED = {"indexed_attention"}


def mended_text_config(config: Config) -> Mapping[str, Any]:
    given = dict(config.given)
    if str(given.get("model_type")) in LOADS_AS:
        given["model_type"] = config.model_type
    if config.get("head_dim") is None:
        if not config.declares("head_dim"):
            given.pop("head_dim", None)  # a null, as some tools save it
        elif config.model_type in _NEED_A_HEAD_SIZE or is_scaled(config):
            given["head_dim"] = config.size("hidden_size") // config.size("num_attention_heads")
    if config.model_type == "ministral" and config.get("sliding_window") is None:
        given["model_type"] = "mistral"  # the same model, for which no window is no fault
        given.pop("layer_types", None)
    if config.declares("rope_scaling") and given.get("rope_parameters", {}) is None:
        del given["rope_parameters"]  # which would undo what transformers derives
    if (
        config.declares("index_topk")
        and set(map(str, config.items("layer_types") or ())) == _INDEXED
    ):
        del given["layer_types"]  # the default, which older versions spell otherwise
    if config.model_type == "minimax_m2" and (rotated := config.size("rotary_dim", otherwise=0)):
        # Older versions overlook it, and rotate whole heads.
        given.setdefault("partial_rotary_factor", rotated / config.size("head_dim"))
    return given
