"""How unpatched DeepSpeed comes to load per-rank files. All that leans on DeepSpeed is here.

For each file in `checkpoint=`, DeepSpeed walks the model and runs
`module._buffers[name].data.copy_(tensor)` for every key that names a buffer. The receiver is a
module whose "buffers" take those calls. `init_inference` casts the model before that walk and
moves it to the device afterwards; both reach `_apply`, and the move installs the weights.
"""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardprep.base.errors import ShardprepError, some_of
from shardprep.base.garbage import skip_full_collections
from shardprep.engines.deepspeed.opening import RankSource
from shardprep.engines.deepspeed.reader import Reader
from shardprep.engines.deepspeed.slots import Slot, share_bytes
from shardprep.layouts.deepspeed import RECEIVER
from shardprep.layouts.layout import digest_name
from shardprep.parallel.model.packing import Packing
from shardprep.parallel.model.skeleton import computed_buffers
from shardprep.parallel.ranks.world import World
from shardprep.shards.checks import foreign_part

HOW_TO_LOAD = (
    "Load it with deepspeed.init_inference(shards.empty_model(), checkpoint=shards.checkpoint, "
    "**shards.options), or with shardprep.load."
)
_ALIBI_BUILDERS = ("build_alibi_tensor", "build_mpt_alibi_tensor")


class _Inlet:
    """As much of a tensor as DeepSpeed's loader touches."""

    is_meta = False

    def __init__(self, receive: Callable[[Tensor], None]) -> None:
        self.copy_ = receive

    @property
    def data(self) -> "_Inlet":
        return self


def _alibi_restorer(body: nn.Module) -> Callable[[], None]:
    """DeepSpeed swaps in its own split of the heads: on the instance, or (0.16) on the class."""
    kind = type(body)
    originals = {name: getattr(kind, name) for name in _ALIBI_BUILDERS if hasattr(kind, name)}

    def restore() -> None:
        for name, original in originals.items():
            vars(body).pop(name, None)
            setattr(kind, name, original)

    return restore


class Receiver(nn.Module):
    def __init__(
        self,
        model: Any,
        slots: list[Slot],
        packing: Packing,
        source: RankSource,
        reader: Reader,
        world: World,
        device: torch.device,
    ) -> None:
        super().__init__()
        self.slots, self._world, self._device = slots, world, device
        self._dtype, self._packing = model.config.dtype, packing
        self._computed = computed_buffers(model)  # as they are before DeepSpeed rounds them
        self._restore_alibi = _alibi_restorer(model.base_model)
        self._reader: Reader | None = reader
        self._problem: ShardprepError | None = None
        self._restore_collector: Callable[[], object] = lambda: None
        self._files_to_come = len(source.parts)
        self._cast_seen = self._met_the_others = self.loaded = False

        inlets = {slot.name: partial(self._receive, index) for index, slot in enumerate(slots)}
        for index, part in enumerate(source.parts if source.is_as_stored else ()):
            digest, name = source.model.manifest.files[part.name].checksum, part.file.name
            inlets[digest_name(index)] = partial(self._receive_digest, index, digest, name)
        self._awaited = dict.fromkeys(inlets)
        buffers: dict[str, Any] = self._buffers
        buffers.update({name: _Inlet(receive) for name, receive in inlets.items()})
        self._non_persistent_buffers_set.update(inlets)
        for home in {slot.home for slot in slots if slot.home.owners}:
            home.hold_place()
        packing.hold_places(device)
        model.add_module(RECEIVER, self)  # last, so that `_apply` reaches it last
        model.register_forward_pre_hook(lambda *_: self.require_loaded())

    def require_loaded(self) -> None:
        if not self.loaded:
            raise ShardprepError(f"This model has no weights yet. {HOW_TO_LOAD}")

    def read_directly(self) -> None:
        """In place of DeepSpeed, which then finds nothing to copy into, whatever it opens."""
        assert self._reader
        self._awaited.clear()
        self._buffers.clear()
        self._reader.fill(self.slots)

    def abandon(self, error: Exception) -> None:
        """DeepSpeed raised on this rank. The others may be waiting to install."""
        if not self._met_the_others:
            with self._world.together():
                raise error

    def _receive(self, index: int, tensor: Tensor) -> None:
        # Problems wait for `_install`, where all ranks can stop together.
        slot = self.slots[index]
        if (tensor.dtype, tensor.shape) != (slot.dtype, slot.shape):
            self._problem = ShardprepError(
                f"{slot.name} arrived as {tensor.dtype} {list(tensor.shape)}, not {slot.dtype} "
                f"{list(slot.shape)}: these are another rank's or split's files. {HOW_TO_LOAD}"
            )
            return
        assert self._reader
        if self._files_to_come:
            # DeepSpeed makes one after each file, which stalls the copying threads for 0.3 s.
            self._restore_collector = skip_full_collections(self._files_to_come)
            self._reader.loader.transfer.reserve(share_bytes(self.slots))
            self._files_to_come = 0
        try:
            self._reader.submit(index, slot.target(), tensor.reshape(-1).view(torch.uint8).numpy())
            self._awaited.pop(slot.name, None)
        except torch.OutOfMemoryError as error:
            self._problem = ShardprepError(f"{slot.name} did not fit: {error}")

    def _receive_digest(self, index: int, expected: str, name: str, tensor: Tensor) -> None:
        if tensor.view(torch.uint8).numpy().tobytes().hex() == expected:
            self._awaited.pop(digest_name(index), None)
        else:
            self._problem = self._problem or foreign_part(f"The file loaded in place of {name}")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Receiver":
        if self.loaded:
            return self
        cast_to = fn(torch.empty(0, dtype=torch.float64)).dtype
        if cast_to != torch.float64:
            self._cast_seen = True
            if cast_to != self._dtype:
                raise ShardprepError(
                    f"This model was built for {self._dtype} and is being cast to {cast_to}. "
                    "Give the dtype to Shards(..., dtype=...) and leave shards.options as it is."
                )
        elif self._cast_seen:
            self._install()
        return self

    def _install(self) -> None:
        self._restore_collector()
        self._restore_collector = lambda: None
        self._met_the_others = True
        with self._world.together():
            reader, self._reader = self._reader, None
            if reader is None:
                raise ShardprepError("An earlier load of this model failed. Make a new one.")
            with closing(reader):
                reader.loader.wait()
                if self._problem:
                    raise self._problem
                if self._awaited:
                    raise ShardprepError(f"{some_of(self._awaited)} never arrived. {HOW_TO_LOAD}")
                reader.loader.finish()
            for home in {slot.home for slot in self.slots if slot.home.owners}:
                home.install()
            loose = {slot.name: slot.home for slot in self.slots if not slot.home.owners}
            self._packing.fill(lambda name: loose[name].take())
            for module, name, buffer in self._computed:
                module._buffers[name] = buffer.to(self._device)
            self._restore_alibi()
        self._buffers.clear()
        self.slots, self._computed, self.loaded = [], [], True
