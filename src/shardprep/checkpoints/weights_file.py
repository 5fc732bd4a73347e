"""Tells a weights file's format from its first bytes, whatever it is called."""

from shardprep.base.errors import ShardprepError
from shardprep.checkpoints.safetensors_file import read_safetensors
from shardprep.checkpoints.torch_file import SIGNATURES, read_state_dict
from shardprep.storage.files import LFS_POINTER, File, damaged, lfs_pointer, truncated
from shardprep.tensors.tensor import Tensor

GGUF_ADVICE = (
    "GGUF is llama.cpp's format. Split the transformers checkpoint that it was made from, or "
    "load it with from_pretrained(gguf_file=...) and call save_pretrained first."
)


def first_bytes(file: File) -> bytes:
    head = file.read(0, min(file.size, len(LFS_POINTER)))
    if head == LFS_POINTER:
        raise lfs_pointer(file.name)
    if len(head) < 9:
        raise truncated(file.name)
    return head


def read_weights(file: File) -> dict[str, Tensor]:
    head = first_bytes(file)
    if head[8:9] == b"{" and head[4:8] == bytes(4):
        return read_safetensors(file, int.from_bytes(head[:8], "little"))
    if head.startswith(SIGNATURES):
        return read_state_dict(file, head)
    if head.startswith(b"GGUF"):
        raise ShardprepError(f"{file.name}: {GGUF_ADVICE}")
    raise damaged(file.name, "it is neither safetensors nor a PyTorch file")
