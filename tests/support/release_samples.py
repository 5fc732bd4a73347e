"""Writes the samples of a new format version. Run it once, with the release that introduces it:

PYTHONPATH=tests python -m support.release_samples tests/released/format-N-families
"""

import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

import shardprep
from support.models import plain_model, save_model
from support.tiny_configs import TINY_CONFIGS

TP = 2
TOKENS = torch.tensor([[1, 23, 5, 11, 12, 3, 17, 20, 9]])
VARIANTS = {
    **{f"{name}-int8": (name, {"quantize": "int8"}) for name in ("gpt2", "mixtral", "qwen2_moe")},
    "gptj-kernel": ("gptj", {"layout": "kernel"}),
    "gptj-kernel-pt": ("gptj", {"layout": "kernel", "format": "pt"}),
    "bloom-kernel": ("bloom", {"layout": "kernel"}),
}
_DIVISORS = {
    2: "num_attention_heads num_key_value_heads num_heads n_head n_heads num_kv_heads",
    4: "head_dim d_kv rotary_dim v_head_dim qk_nope_head_dim qk_rope_head_dim",
    8: "hidden_size n_embd d_model word_embed_proj_dim out_hidden_size kv_lora_rank q_lora_rank "
    "max_position_embeddings n_positions",
    16: "intermediate_size ffn_dim d_ff moe_intermediate_size shared_expert_intermediate_size "
    "intermediate_size_mlp",
}
_DEPTHS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers")
_UNLIKE_LAYERS = ("layer_types", "first_k_dense_replace", "no_rope_layers", "attention_types")


def shrunk(config):
    sizes = {key: shrunk(v) if isinstance(v, dict) else v for key, v in config.items()}
    for divisor, keys in _DIVISORS.items():
        sizes |= {key: max(1, sizes[key] // divisor) for key in keys.split() if sizes.get(key)}
    if not any(key in sizes for key in _UNLIKE_LAYERS):
        sizes |= {key: 1 for key in _DEPTHS if key in sizes}
    return sizes | {"vocab_size": 24} if "vocab_size" in sizes else sizes


@torch.no_grad()
def sample_logits(model):
    ids = TOKENS.to(model.device)
    more = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return model(input_ids=ids, **more).logits.float().cpu()


def _one_of_each_type():
    names = {config["model_type"]: name for name, config in reversed(TINY_CONFIGS.items())}
    return {name: (name, {}) for name in [*names.values(), "falcon40", "falcon_rw"]}


def main(folder):
    logits = {}
    for sample, (name, options) in (_one_of_each_type() | VARIANTS).items():
        with tempfile.TemporaryDirectory() as scratch:
            sizes = shrunk(TINY_CONFIGS[name])
            source = save_model(Path(scratch, name), name, torch.bfloat16, **sizes)
            shards = shardprep.split(source, TP, folder / sample, **options)
            if "quantize" in options:  # the model with rounded weights
                wide = shardprep.split(shards, 1, Path(scratch, "wide"), dtype="float32")
                source = shardprep.merge(wide, Path(scratch, "rounded"))
            if "layout" not in options:
                logits[sample] = sample_logits(plain_model(source))
    save_file(logits, folder / "logits.safetensors", {"transformers": transformers.__version__})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
