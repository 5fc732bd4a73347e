"""Tells a weights file's format from its first bytes, whatever it is called."""

from shardprep.base.errors import ShardprepError
from shardprep.checkpoints.safetensors_file import read_safetensors
from shardprep.checkpoints.torch_file import read_torch_legacy, read_torch_zip
from shardprep.storage.files import LFS_POINTER, File, damaged, lfs_pointer, truncated
from shardprep.tensors.tensor import Tensor

GGUF_ADVICE = (
    "GGUF is llama.cpp's format. Split the transformers checkpoint that it was made from, or "
    "load it with from_pretrained(gguf_file=...) and call save_pretrained first."
)


def read_weights(file: File) -> dict[str, Tensor]:
    head = file.read(0, min(file.size, len(LFS_POINTER)))
    if head == LFS_POINTER:
        raise lfs_pointer(file.name)
    if len(head) < 9:
        raise truncated(file.name)
    if head[8:9] == b"{" and head[4:8] == bytes(4):
        return read_safetensors(file, int.from_bytes(head[:8], "little"))
    if head.startswith(b"PK\x03\x04"):
        return read_torch_zip(file)
    if head.startswith(b"\x80"):
        return read_torch_legacy(file)
    if head.startswith(b"GGUF"):
        raise ShardprepError(f"{file.name}: {GGUF_ADVICE}")
    raise damaged(file.name, "it is neither safetensors nor a PyTorch file")
