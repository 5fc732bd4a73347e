"""Renames, fuses and transposes a model's layers into what DeepSpeed's fused kernels read."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from shardprep.base.dtypes import Array, as_bits
from shardprep.base.errors import ShardprepError
from shardprep.geometry.axes import Axes, Even, Packed, Query
from shardprep.geometry.plan import Item
from shardprep.layouts.layout import Contents
from shardprep.tensors.cast import cast
from shardprep.tensors.rows import Joined
from shardprep.tensors.tensor import Tensor
from shardprep.tensors.transposed import Transposed


@dataclass(frozen=True)
class _KernelLayer:
    """The modules of one layer, in the order of `_KERNEL_NAMES`; QKV may be three."""

    modules: tuple[tuple[str, ...], ...]
    settings: dict[str, tuple[object, ...]]  # the config values that the kernels are right for
    sorts_qkv: bool = False  # stored head by head, but wanted as queries, keys, values


_KERNEL_NAMES = (
    ("norm_w", "norm_b"),
    ("attention.attn_qkvw", "attention.attn_qkvb"),
    ("attention.attn_ow", "attention.attn_ob"),
    ("mlp.attn_nw", "mlp.attn_nb"),
    ("mlp.inter_w", "mlp.inter_b"),
    ("mlp.output_w", "mlp.output_b"),
)


def _modules(
    attention: str, qkv: str, output: str, norms: str, mlp: str
) -> tuple[tuple[str, ...], ...]:
    (first_norm, *second_norm), (up, down) = norms.split(), mlp.split()
    inputs = tuple(f"{attention}.{name}" for name in qkv.split())
    return (first_norm,), inputs, (f"{attention}.{output}",), tuple(second_norm), (up,), (down,)


_QKV = "q_proj k_proj v_proj"
_NORMS = "input_layernorm post_attention_layernorm"
_MLP = "mlp.dense_h_to_4h mlp.dense_4h_to_h"
_LAYERS = {
    "opt": _KernelLayer(
        _modules("self_attn", _QKV, "out_proj", "self_attn_layer_norm final_layer_norm", "fc1 fc2"),
        {
            "do_layer_norm_before": (True,),
            "enable_bias": (True,),
            "layer_norm_elementwise_affine": (True,),
            "activation_function": ("relu", "gelu", "gelu_new"),
        },
    ),
    "bloom": _KernelLayer(
        _modules("self_attention", "query_key_value", "dense", _NORMS, _MLP),
        {"apply_residual_connection_post_layernorm": (False,)},
    ),
    "gpt_neox": _KernelLayer(
        _modules("attention", "query_key_value", "dense", _NORMS, _MLP),
        {
            "use_parallel_residual": (True,),
            "attention_bias": (True,),
            "rotary_emb_base": (10000,),
            "rope_theta": (10000,),
            "rope_scaling": (None,),
            "rope_parameters": (None,),
            "hidden_act": ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"),
        },
        sorts_qkv=True,
    ),
    "gptj": _KernelLayer(
        _modules("attn", _QKV, "out_proj", "ln_1", "mlp.fc_in mlp.fc_out"),
        {"activation_function": ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")},
    ),
}


class _SortedQkv(Tensor):
    """The last axis from `[head][q, k, v][size]` to `[q, k, v][head][size]`."""

    def __init__(self, source: Tensor, heads: int) -> None:
        super().__init__(source.dtype, source.shape, source.extent)
        self._source, self._heads = source, heads

    def blocks(self, first: int = 0) -> Iterator[Array]:
        size = self.shape[-1] // (3 * self._heads)
        for block, (_, out) in zip(self._source.blocks(first), self.buffers(first), strict=True):
            by_head = as_bits(block).reshape(-1, self._heads, 3, size)  # a bias is one block
            as_bits(out).reshape(-1, 3, self._heads, size)[...] = by_head.swapaxes(1, 2)
            yield out


def for_kernels(contents: Contents, tp: int) -> Contents:
    contents = replace(contents, config=_for_transformers_4(contents.config))
    layer = _checked_layer(contents, tp)
    values = {
        item.name: (item.axes, cast(tensor, contents.dtype, item.name))
        for item, tensor in contents.tensors.items()
    }
    values |= {name: values[source] for name, source in contents.tied.items()}
    fused: dict[str, tuple[Axes, Tensor]] = {}
    for module, attention in contents.blueprint.attentions.items():
        prefix = module.rpartition(".")[0]
        for modules, kernel_names in zip(layer.modules, _KERNEL_NAMES, strict=True):
            for kind, kernel_name in zip(("weight", "bias"), kernel_names, strict=True):
                names = [f"{prefix}.{name}.{kind}" for name in modules]
                if not names or names[0] not in values:
                    continue
                sources = [values.pop(name) for name in names]
                axes, tensor = sources[0]
                if len(sources) == 3:
                    tensor = Joined([source for _, source in sources])
                if len(axes) == 2:
                    tensor = Transposed(tensor)
                if "qkv" in kernel_name and (len(sources) == 3 or layer.sorts_qkv):
                    axes = (Packed((Query(attention.heads, attention.head_size),) * 3), *axes[1:])
                    if layer.sorts_qkv:
                        tensor = _SortedQkv(tensor, attention.heads.query)
                # The kernels need equal shares, so the MLP is dealt out in step with the heads.
                inner = Query(attention.heads, 4 * attention.head_size)
                axes = tuple(inner if isinstance(axis, Even) else axis for axis in axes[::-1])
                fused[f"{prefix}.{kernel_name}"] = axes, tensor
    # Outside the layers the kernels cut nothing.
    fused |= {name: (tensor.shape, tensor) for name, (_, tensor) in values.items()}
    tensors = {Item(name, contents.dtype, axes): tensor for name, (axes, tensor) in fused.items()}
    return replace(contents, tensors=tensors, tied={})


def _for_transformers_4(config: dict[str, Any]) -> dict[str, Any]:
    """It would ignore `rope_parameters`, so plain rotary settings go under their old names."""
    match config.get("rope_parameters"):
        case {"rope_type": "default", "rope_theta": base, "partial_rotary_factor": share}:
            return config | {"rope_parameters": None, "rotary_emb_base": base, "rotary_pct": share}
    return config


def _checked_layer(contents: Contents, tp: int) -> _KernelLayer:
    model_type = contents.config["model_type"]
    if (layer := _LAYERS.get(model_type)) is None:
        raise _refusal(
            f"are right only for {', '.join(_LAYERS)}; on {model_type} they fail or give wrong "
            "logits with no error"
        )
    for key, allowed in layer.settings.items():
        if key in contents.config and contents.config[key] not in allowed:
            raise _refusal(
                f"ignore {key}={contents.config[key]!r:.80}, and would give wrong logits"
            )
    if not contents.config.get("rotary_dim", True):
        raise _refusal("need a rotary_dim, without which they change the order of the layers")
    attention = next(iter(contents.blueprint.attentions.values()))
    hidden = attention.heads.query * attention.head_size
    shapes = {item.name: item.shape for item in contents.tensors}
    if any(".project_in." in name for name in shapes):
        raise _refusal("give wrong logits when word_embed_proj_dim is not the hidden size")
    if any(
        n.endswith(f"{layer.modules[4][0]}.bias") and s != (4 * hidden,) for n, s in shapes.items()
    ):
        raise _refusal("assume an MLP four times as wide as the hidden size")
    if attention.heads.query % tp:
        raise _refusal(f"need a tp that divides the {attention.heads.query} attention heads")
    if contents.blueprint.task != "generation" or contents.quantize:
        raise _refusal("take only unquantized models with a language-modelling head")
    if contents.dtype == "F32":
        raise _refusal("need half precision: add --dtype float16")
    return layer


def _refusal(cause: str) -> ShardprepError:
    return ShardprepError(
        f"DeepSpeed's fused kernels {cause}. The default layout has no such limit: "
        "leave out --layout kernel."
    )
