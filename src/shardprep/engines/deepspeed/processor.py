"""The processor that is stored with the shards, which turns images and text into inputs."""

import fnmatch
from typing import Any

import transformers

from shardprep.base.errors import ShardprepError
from shardprep.storage.local.folder import Folder


def load_processor(folder: Folder, options: dict[str, Any]) -> Any:
    if not fnmatch.filter(folder.names(), "*processor_config.json"):
        raise ShardprepError(
            f"{folder.label} has no processor. A text model needs only `tokenizer()`. For any "
            "other, put its *processor_config.json by its weights, and split again with --force."
        )
    own_code = ShardprepError(
        f"The processor of {folder.label} is not one of transformers' classes, and shardprep never "
        "runs a checkpoint's code. If you trust it, load it from the original model yourself."
    )
    try:
        processor = transformers.AutoProcessor.from_pretrained(
            folder.path, **options | {"trust_remote_code": False}
        )
    except (ImportError, OSError, ValueError) as error:  # most often for want of torchvision
        if "trust_remote_code" in str(error):
            raise own_code from None
        reason = " ".join(str(error).split())
        raise ShardprepError(f"transformers can't load the processor: {reason}") from error
    if isinstance(processor, transformers.PreTrainedTokenizerBase):  # what it falls back to
        raise own_code
    return processor
