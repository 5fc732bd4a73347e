"""One spelling for tensor names, which vary with the tool and version that saved them."""

import re
from dataclasses import dataclass

_WRAPPERS = re.compile(r"^(?:(?:module|model|transformer|language_model)\.)+")
_TRAINING_WRAPPERS = re.compile(r"(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_STALE_BUFFERS = re.compile(
    r"(?:^|\.)(?:(?:original_)?inv_freq|position_ids|(?:attn|attention)\.(?:bias|masked_bias))$"
)


@dataclass(frozen=True)
class Aliases:
    """A family's other spellings: pairs of a part of a name and what to put for it, in order."""

    pairs: tuple[tuple[str, str], ...] = ()

    def __call__(self, name: str) -> str:
        """The bare name, through which checkpoints, blueprints, adapters and models are matched."""
        name = _TRAINING_WRAPPERS.sub("", name)
        for old, new in self.pairs:
            name = name.replace(old, new)
        return _WRAPPERS.sub("", name)


def is_stale_buffer(name: str) -> bool:
    """Masks and rotary tables that old versions of transformers saved and now recompute."""
    return _STALE_BUFFERS.search(name) is not None
