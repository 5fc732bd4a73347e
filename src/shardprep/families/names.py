"""One spelling for tensor names, which vary with the tool and version that saved them."""

import re

_WRAPPERS = re.compile(r"^(?:(?:module|model|transformer|gpt_neox|language_model)\.)+")
_TRAINING_WRAPPERS = re.compile(r"(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_SYNONYMS = {
    "block_sparse_moe.": "mlp.",
    "embed_out.": "lm_head.",
    "vision_tower.vision_model.": "vision_tower.",
}
_STALE_BUFFERS = re.compile(
    r"(?:^|\.)(?:(?:original_)?inv_freq|position_ids|(?:attn|attention)\.(?:bias|masked_bias))$"
)


def bare(name: str) -> str:
    """Checkpoints, blueprints, adapters and live models are all matched through this form."""
    name = _WRAPPERS.sub("", _TRAINING_WRAPPERS.sub("", name))
    for old, new in _SYNONYMS.items():
        name = name.replace(old, new)
    return name


def is_stale_buffer(name: str) -> bool:
    """Masks and rotary tables that old versions of transformers saved and now recompute."""
    return _STALE_BUFFERS.search(name) is not None
