"""Tensors that hold no data, for an engine's own `load_weights`.

The engine slices them as it would slice a checkpoint's, and each copy into a parameter becomes a
read of just that box. Whatever else it does to one gets the real values first.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter, mul
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch.overrides import TorchFunctionMode

from shardprep.base.garbage import no_full_collections
from shardprep.geometry.cuts import Shape
from shardprep.geometry.reads import Selection, box_of, selection_of, strides_of
from shardprep.loader.loader import Loader, Wanted
from shardprep.loader.transfer import TORCH_TYPES
from shardprep.tensors.rows import Reshaped
from shardprep.tensors.tensor import Tensor

CPU = torch.device("cpu")
# Methods that only ever give views, of the same dtype.
_VIEWS = frozenset(
    ["narrow", "select", "t", "transpose", "permute", "squeeze", "unsqueeze", "unbind", "chunk"]
)
# These neither read nor write a tensor's values. `__get__` is any property.
_BLIND = {"__get__", "__len__", "__hash__", "size", "dim", "numel", "stride", "view"}
_BLIND |= {"element_size", "storage_offset", "is_contiguous", "is_floating_point", "detach"}


@dataclass(eq=False)
class _Root:
    """One tensor of the checkpoint, of which each `LazyTensor` is a view."""

    weights: "LazyWeights"
    name: str
    tensor: Tensor
    values: torch.Tensor | None = None  # once the engine has changed them, or taken their address

    def whole(self) -> torch.Tensor:
        if self.values is None:
            self.values = self.weights.read(self, selection_of(self.tensor.shape))
        return self.values


class _Shadow:
    """A view on the meta device. All the experts of a shape share theirs, and what it works out."""

    def __init__(self, meta: torch.Tensor) -> None:
        self.meta, self.dtype, self.shape, self.ndim = meta, meta.dtype, meta.shape, meta.ndim
        self.layout = self.shape, meta.stride(), int(meta.storage_offset())
        self._views: dict[tuple[object, ...], Any] = {}
        self._boxes: dict[Shape, tuple[Selection, list[int]] | None] = {}

    def views(self, function: Any, args: Any, kwargs: Any) -> Any:
        """The shadows of what that method gives."""
        if kwargs or not {int}.issuperset(map(type, args)):
            return _mapped(function(self.meta, *args, **kwargs), _Shadow)
        if (key := (function, *args)) not in self._views:
            self._views[key] = _mapped(function(self.meta, *args), _Shadow)
        return self._views[key]

    def box(self, whole: Shape) -> tuple[Selection, list[int]] | None:
        """As `box_of` gives it, less the view's axes of one element. None if it is empty."""
        if whole not in self._boxes:
            meta = self.meta.squeeze()
            layout = meta.shape, meta.stride(), meta.storage_offset()
            self._boxes[whole] = box_of(whole, *layout) if meta.numel() else None
        return self._boxes[whole]


def _viewing(function: Any) -> Any:
    """A method that gives views, as `__torch_dispatch__` would at several times the cost."""

    def view(self: "LazyTensor", *args: Any, **kwargs: Any) -> Any:
        views = self.shadow.views(function, args, kwargs)
        if type(views) is _Shadow:
            return LazyTensor(self.root, views)
        return type(views)([LazyTensor(self.root, one) for one in views])

    return view


class LazyTensor(torch.Tensor):
    root: _Root
    shadow: _Shadow

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    # An engine uses these a dozen times for each expert. torch's own would each go to the guard.
    shape, ndim = property(attrgetter("shadow.shape")), property(attrgetter("shadow.ndim"))
    narrow, unbind = _viewing(torch.Tensor.narrow), _viewing(torch.Tensor.unbind)
    unsqueeze = _viewing(torch.Tensor.unsqueeze)

    def dim(self) -> int:
        return self.shadow.ndim

    def __new__(cls, root: _Root, shadow: _Shadow) -> "LazyTensor":
        layout, dtype = shadow.layout, shadow.dtype
        self = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=dtype, device=CPU)
        self.root, self.shadow = root, shadow
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        if torch.Tag.inplace_view in operation.tags and isinstance(first, cls):
            first.shadow = _Shadow(operation(first.shadow.meta.detach(), *args[1:], **kwargs))
            with torch._C._DisableTorchDispatch():
                return first.as_strided_(*first.shadow.layout)
        if operation.is_view and isinstance(first, cls):
            views = operation(first.shadow.meta, *args[1:], **kwargs)
            if all(view.itemsize == first.itemsize for view in _tensors_in(views)):
                return _mapped(views, lambda view: cls(first.root, _Shadow(view)))
            return operation(first.aliased(), *args[1:], **kwargs)
        is_copy = operation is torch.ops.aten.copy_.default and not isinstance(first, cls)
        if is_copy and args[1].root.weights.copy_later(args[1], first):
            return first
        given = dict(zip((one.name for one in operation._schema.arguments), args, strict=False))
        for argument in operation._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                for changed in _tensors_in((given | kwargs).get(argument.name)):
                    if isinstance(changed, cls):
                        changed.root.whole()
        tensors = list(_tensors_in((args, kwargs)))
        next(one for one in tensors if isinstance(one, cls)).root.weights.settle(tensors)
        args, kwargs = _mapped((args, kwargs), _with_values)
        return operation(*args, **kwargs)

    def aliased(self) -> torch.Tensor:
        """Its values, as a view of the whole tensor's, which all its other views then share."""
        return self.root.whole().view(-1).view(self.shadow.dtype).as_strided(*self.shadow.layout)

    def read(self) -> torch.Tensor:
        """Its values, from the smallest box that is easy to find around them."""
        root, shadow, shape = self.root, self.shadow.meta, self.root.tensor.shape
        if root.values is not None or not shape:
            return self.aliased()
        if not shadow.numel():
            return torch.empty_like(shadow, device="cpu")
        if found := box_of(shape, shadow.shape, shadow.stride(), shadow.storage_offset()):
            box, order = found
            values = root.weights.read(root, box).view([shadow.shape[axis] for axis in order])
            return values.permute(np.argsort(order).tolist()).view(shadow.dtype)
        row = strides_of(shape)[0]
        last = shadow.storage_offset() + _span(shadow) - 1
        first = shadow.storage_offset() // row
        rows = root.weights.read(root, (((first, last // row + 1),), *selection_of(shape[1:])))
        offset = shadow.storage_offset() - first * row
        return rows.view(shadow.dtype).as_strided(shadow.shape, shadow.stride(), offset)

    # torch does these without asking `__torch_dispatch__`.
    def data_ptr(self) -> int:
        return self.aliased().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.aliased().untyped_storage()

    def numpy(self, *, force: bool = False) -> Any:
        return self.aliased().numpy()

    def tolist(self) -> Any:
        return self.read().tolist()


class LazyWeights:
    """`make_loader(device)` gives a loader of the `tensors`, which are by the engine's names.

    The engine sees those in `transposed` with their last two axes swapped.
    """

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        make_loader: Callable[[torch.device], Loader],
        transposed: Collection[str] = (),
    ) -> None:
        self._tensors, self._make_loader, self._transposed = tensors, make_loader, transposed
        self._now, self._lock = make_loader(CPU), threading.RLock()
        self._later: Loader | None = None  # while `loading`
        self._owner: threading.Thread | None = None  # the one thread whose copies may be put off
        self._pending: dict[int, _Targets] = defaultdict(_Targets)  # by the address of a storage

    @contextmanager
    def whole(self) -> Iterator[Iterator[tuple[str, torch.Tensor]]]:
        """Real tensors, one at a time. They are proved when the block ends."""
        with self.loading(CPU, guarded=False) as lazy:
            yield ((name, tensor.aliased()) for name, tensor in lazy)

    @contextmanager
    def loading(
        self, device: torch.device, guarded: bool = True
    ) -> Iterator[Iterator[tuple[str, LazyTensor]]]:
        """When the block ends, every copy has been made, and every byte that was read is proved."""
        self._later, self._owner = self._make_loader(device), threading.current_thread()
        try:
            with _Guard(self) if guarded else nullcontext(), no_full_collections():
                yield self._all()
            self._later.finish()
            self._now.finish()
        finally:
            self._later.close()
            self._later = self._owner = None
            self._pending.clear()

    def read(self, root: _Root, selection: Selection) -> torch.Tensor:
        shape = [stop - start for ((start, stop),) in selection]
        target = torch.empty(shape, dtype=TORCH_TYPES[root.tensor.dtype], device="cpu")
        with self._lock:
            self._now.submit(Wanted(root.name, root.tensor, selection, target))
            self._now.wait()
            if not self._later:  # an engine may keep a tensor, and read it after the load
                self._now.finish()
        return target

    def copy_later(self, source: LazyTensor, target: torch.Tensor) -> bool:
        """False if the engine's own copy must be made, from the real values."""
        root, shadow, stored = source.root, source.shadow, TORCH_TYPES[source.root.tensor.dtype]
        with self._lock:
            if threading.current_thread() is not self._owner:
                self._wait()
                self._owner = None  # the guard sees only one thread
                return False
            assert self._later
            is_cast = shadow.dtype == stored and _is_wide(stored) and _is_wide(target.dtype)
            is_plain = root.values is None and (target.dtype == shadow.dtype or is_cast)
            is_here = target.is_cpu or target.device == self._later.device
            found = shadow.box(root.tensor.shape)
            if not (found and is_plain and is_here and _fits(shadow.shape, target.shape)):
                return False
            (box, order), place = found, target.detach()
            shape = tuple(stop - start for ((start, stop),) in box)
            if place.shape != shape or order != sorted(order):
                try:
                    place = place.squeeze().permute(order).view(shape)
                except RuntimeError:  # no view of the target has the box's shape
                    return False
            address, around = place.untyped_storage().data_ptr(), _bytes_around(place)
            if self._pending[address].overlaps(place, around):
                self._wait()
            self._pending[address].add(place, around)
            place = place if is_cast else place.view(stored)
            self._later.submit(Wanted(root.name, root.tensor, box, place))
            return True

    def settle(self, tensors: Sequence[torch.Tensor]) -> None:
        """Before they are read or written: makes any copies into them that were put off."""
        with self._lock:
            real = (one for one in tensors if not isinstance(one, LazyTensor) and not one.is_sparse)
            if self._pending and any(t.untyped_storage().data_ptr() in self._pending for t in real):
                self._wait()

    def settle_under(self, target: torch.Tensor) -> None:
        """The same, for a call that touches only the view's own elements."""
        with self._lock:
            pending = self._pending.get(target.untyped_storage().data_ptr())
            if pending and target.numel() and pending.overlaps(target, _bytes_around(target)):
                self._wait()

    def _wait(self) -> None:
        if self._later and self._pending:
            self._later.wait()
            self._pending.clear()

    def _all(self) -> Iterator[tuple[str, LazyTensor]]:
        yield from map(self._lazy, self._tensors)
        with self._lock:  # engines go on to run kernels of their own, which the guard may not see
            self._wait()

    def _lazy(self, name: str) -> tuple[str, LazyTensor]:
        tensor = self._tensors[name]
        stored = tensor.source if isinstance(tensor, Reshaped) else tensor
        shadow = _shadow(tensor.shape, tensor.dtype, name in self._transposed)
        return name, LazyTensor(_Root(self, name, stored), shadow)


@lru_cache(maxsize=256)
def _shadow(shape: Shape, dtype: str, is_transposed: bool) -> _Shadow:
    meta = torch.empty(shape, dtype=TORCH_TYPES[dtype], device="meta")
    return _Shadow(meta.transpose(-1, -2) if is_transposed else meta)


class _Guard(TorchFunctionMode):
    """A copy may be put off only while nothing sees its target, so this sees every call first."""

    def __init__(self, weights: LazyWeights) -> None:
        super().__init__()
        self._weights = weights

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in _BLIND:  # most calls
            return function(*args, **kwargs)
        is_view = name in _VIEWS or (name == "__getitem__" and _is_basic(args[1]))
        if is_view:
            is_lazy = args and type(args[0]) is LazyTensor
            return (_viewing(function) if is_lazy else function)(*args, **kwargs)
        # This would also work through `__torch_dispatch__`, at twice the cost.
        is_plain_copy = name == "copy_" and tuple(map(type, args)) == (torch.Tensor, LazyTensor)
        if is_plain_copy and args[1].root.weights.copy_later(args[1], args[0]):
            return args[0]
        # `__torch_dispatch__` sees these, and knows which part of the target they write.
        is_copy = name in ("copy_", "__setitem__") and isinstance(args[-1], LazyTensor)
        if name == "fill_" and type(args[0]) is torch.Tensor and type(args[-1]) is int:
            self._weights.settle_under(args[0])  # the padding after a vocabulary
        elif not is_copy:
            self._weights.settle(list(_tensors_in((args, kwargs))))
        if name == "__set__":  # as in `parameter.data = weight`
            args = args[0], args[1].aliased() if isinstance(args[1], LazyTensor) else args[1]
        return function(*args, **kwargs)


class _Targets:
    """The views of one storage that are yet to be written."""

    def __init__(self) -> None:
        self._views: list[tuple[torch.Tensor, tuple[int, int]]] = []  # and the bytes around each
        self._start = self._stop = 0  # bytes around them all

    def add(self, view: torch.Tensor, around: tuple[int, int]) -> None:
        start, stop = around
        self._start = min(start, self._start) if self._views else start
        self._stop = max(stop, self._stop)
        self._views.append((view, around))

    def overlaps(self, view: torch.Tensor, around: tuple[int, int]) -> bool:
        start, stop = around
        if stop <= self._start or start >= self._stop:
            return False
        near = (other for other, ends in self._views if ends[0] < stop and ends[1] > start)
        return any(np.shares_memory(_outline(view), _outline(other)) for other in near)


_NOWHERE = np.empty(1, np.uint8)


def _outline(view: torch.Tensor) -> Any:
    """An array with the view's addresses, counted from `_NOWHERE`. It is never read."""
    width = view.itemsize
    start = as_strided(_NOWHERE, (2,), (int(view.storage_offset()) * width,))[1:]
    return as_strided(start, (*view.shape, width), (*(by * width for by in view.stride()), 1))


def _span(view: torch.Tensor) -> int:
    strides = view.stride()
    return 1 + sum(map(mul, view.shape, strides)) - sum(strides)


def _bytes_around(view: torch.Tensor) -> tuple[int, int]:
    start = int(view.storage_offset()) * view.itemsize
    return start, start + _span(view) * view.itemsize


def _fits(source: Shape, target: Shape) -> bool:
    """Whether `copy_` would take each element once."""
    return (1,) * (len(target) - len(source)) + source == target


def _is_wide(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


def _is_basic(index: object) -> bool:
    """An index that gives a view."""
    parts = index if isinstance(index, tuple) else (index,)
    return all(type(part) in (int, slice, type(None), type(...)) for part in parts)


def _with_values(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.read() if isinstance(tensor, LazyTensor) else tensor


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)


def _mapped(value: Any, change: Callable[[torch.Tensor], object]) -> Any:
    if isinstance(value, dict):
        return {key: _mapped(item, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, change) for item in value)
    return change(value) if isinstance(value, torch.Tensor) else value
