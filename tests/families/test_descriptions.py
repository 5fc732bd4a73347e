"""Each row of the table against transformers' own model, with no ranks."""

import copy
import re

import pytest
import torch
import transformers

import shardprep
from shardprep import families
from support.flips import sample
from support.models import auto_class, make_config, prompts
from support.tiny.mixtures import MIXTURES
from support.tiny.text import TEXT
from support.tiny_configs import TINY_CONFIGS
from support.trial import shapes_in_the_model

OF_TEXT = [*TEXT, *MIXTURES]


def meta_model(config):
    with torch.device("meta"):
        return auto_class(config).from_config(config)


@pytest.mark.parametrize("name", [name for name in OF_TEXT if name != "t5"])
def test_what_is_never_rounded(name):
    model, blueprint = meta_model(make_config(name)), families.describe(TINY_CONFIGS[name])
    strict = {*(model._keep_in_fp32_modules_strict or ())}
    for dtype, kept in (("BF16", strict), ("F16", {*strict, *(model._keep_in_fp32_modules or ())})):
        theirs = {n for n in model.state_dict() if any(re.search(part, n) for part in kept)}
        pattern = blueprint.never_rounded.get(dtype)
        ours = {n for n in blueprint.weights if pattern and re.search(pattern, n)}
        assert set(map(blueprint.bare, ours)) == set(map(blueprint.bare, theirs)), dtype


@pytest.mark.parametrize("name", TINY_CONFIGS)
def test_the_prompts_outrun_every_window(name):
    shortest = min(prompts(make_config(name))["attention_mask"].sum(1))
    config = make_config(name).get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ["sliding_attention"])
    keys = ["index_topk", "window_size", *["sliding_window"] * ("sliding_attention" in kinds)]
    keys += ["attention_chunk_size"] * ("chunked_attention" in kinds)
    assert all((getattr(config, key, None) or 0) < shortest for key in keys)


def roomy(values):
    """With 32 heads, which every family's default count of groups divides."""
    holder = values.get("text_config", values)
    if "num_key_value_heads" in holder:
        is_latent = "kv_lora_rank" in holder
        holder |= {"num_attention_heads": 32, "hidden_size": 256}
        holder["num_key_value_heads"] = 32 if is_latent else min(2, holder["num_key_value_heads"])
    holder |= {"o_groups": 2} if "o_groups" in holder else {}
    holder.pop("num_attention_heads_per_layer", None)
    return holder


@pytest.mark.parametrize("name", sample(TINY_CONFIGS, 20))
def test_absent_keys_mean_what_they_mean_to_transformers(name):
    """Leave out each key in turn: every tensor has transformers' shape, or it is refused."""
    values = copy.deepcopy(TINY_CONFIGS[name])
    holder, refused = roomy(values), {}
    needed = {"model_type", "attention_types", "no_rope_layers", "pad_token_id"}
    needed |= {"num_hidden_layers", "n_layer", "n_layers", "num_layers"}  # slow to build
    for key in sorted(holder.keys() - needed - {"bos_token_id", "eos_token_id"}):
        kept = holder.pop(key)
        try:
            families.vet(blueprint := families.describe(values), values)
        except shardprep.ShardprepError as error:
            refused[key] = str(error)
        else:
            config = transformers.AutoConfig.for_model(**copy.deepcopy(families.mended(values)))
            theirs = {
                blueprint.bare(n): t.shape for n, t in meta_model(config).state_dict().items()
            }
            cut = {n: s for n, s in theirs.items() if not n.startswith(tuple(blueprint.copied))}
            assert shapes_in_the_model(blueprint) == cut, key
        holder[key] = kept
    assert len(refused) < len(holder) / 3, refused  # those whose default clashes with another key
