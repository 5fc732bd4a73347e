"""Finds what can be fused in a loaded model. It is for inference, and copies no weight."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from shardprep.decode.fusing.attention import fused_attention
from shardprep.decode.fusing.experts import fused_experts
from shardprep.decode.fusing.norms import find_norms, fused_norm
from shardprep.decode.fusing.siblings import join

_ATTENTION, _MLP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")


class Fusion:
    def __init__(self, model: Any) -> None:
        self._forwards: dict[nn.Module, Callable[..., Any]] = {}
        # A parameter can't take the data of a tensor that was made in inference mode.
        with torch.inference_mode(False), torch.no_grad():
            norms = find_norms(decoder := model.get_decoder())
            self._forwards |= {module: fused_norm(module, norm) for module, norm in norms.items()}
            for module in decoder.modules():
                attention = fused_attention(module, norms)
                if forward := attention or fused_experts(module):
                    self._forwards[module] = forward
                self._join(module, _ATTENTION, contiguous=not attention)
                self._join(module, _MLP, contiguous=False)

    def _join(self, parent: nn.Module, names: tuple[str, ...], contiguous: bool) -> None:
        layers: list[Any] = [parent._modules.get(name) for name in names]
        if None not in layers and (siblings := join(layers)):
            for index, layer in enumerate(layers):
                self._forwards[layer] = partial(siblings.outputs_of, index, contiguous)

    def apply(self) -> None:
        for module, forward in self._forwards.items():
            module.forward = forward

    @contextmanager
    def applied(self) -> Iterator[None]:
        before = {module: vars(module).get("forward") for module in self._forwards}
        try:
            self.apply()
            yield
        finally:
            for module, forward in before.items():
                vars(module).pop("forward", None)
                if forward:
                    module.forward = forward


def fuse(model: Any) -> None:
    """For good. Above tp=1, run the model `unchecked` from then on."""
    Fusion(model).apply()
