"""The products in plain torch, on any device: dequantize a piece, multiply, and go on."""

import torch
from torch import Tensor
from torch.nn import functional

from shardprep.ops.weight import ExpertBlocks, PackedWeight, Routing, unpack_nibbles

# Elements dequantized at once: about a CPU's cache, and enough to hide a GPU's launches.
PIECE_ON_CPU, PIECE_ON_GPU = 2**20, 2**25

_BYTE_TYPES = {
    "int8": torch.int8,
    "uint8": torch.uint8,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
}
_ALL = slice(None)


def dequantize(
    weight: PackedWeight, dtype: torch.dtype, experts: Tensor | slice = _ALL, rows: slice = _ALL
) -> Tensor:
    """[experts, rows, K], computed in float32 and rounded once."""
    if weight.scales is None:
        return weight.codes[experts, rows].to(dtype)
    values = _decode(weight, weight.codes.view(torch.uint8)[experts, rows])
    if not values.numel():
        return values.to(dtype)
    outputs = torch.arange(*rows.indices(weight.outputs), device=values.device)
    columns, (height, width) = None, weight.tile
    if weight.groups is not None:
        columns = weight.groups[experts].long()[:, None]
    elif width < weight.inputs and weight.inputs % width:
        columns = torch.arange(weight.inputs, device=values.device) // width

    def for_each_code(table: Tensor) -> Tensor:
        table = table[experts].index_select(1, outputs // height)
        if columns is not None:
            table = table.gather(2, columns.expand_as(values))
        return table[..., None]

    runs = values.unflatten(2, (weight.scales.shape[2] if columns is None else weight.inputs, -1))
    if weight.zeros is not None:
        runs -= for_each_code(weight.zeros) if isinstance(weight.zeros, Tensor) else weight.zeros
    if weight.scales.element_size() == 1:  # torch can't index its 8-bit floats everywhere
        is_exponent = weight.scales.dtype == torch.uint8
        scales = for_each_code(weight.scales.view(torch.uint8))
        runs *= scales.view(torch.float8_e8m0fnu if is_exponent else weight.scales.dtype).float()
    else:
        runs *= for_each_code(weight.scales)
    if weight.factors is not None:
        run = weight.outputs // weight.factors.shape[1]
        values *= weight.factors[experts].index_select(1, outputs // run)[..., None]
    return values.to(dtype)


def _decode(weight: PackedWeight, codes: Tensor) -> Tensor:
    if weight.kind in _BYTE_TYPES:
        return codes.view(_BYTE_TYPES[weight.kind]).float()
    codes = unpack_nibbles(codes, weight.inputs)
    if weight.kind == "uint4":
        return codes.float()
    # Moved to a float16's sign, lowest exponent bits and top fraction bit, e2m1 is 2**14 too small.
    top_byte = (codes & 8) << 4 | (codes & 7) << 1
    return (top_byte.to(torch.int16) << 8).view(torch.float16).float().mul_(2**14)


def _piece(weight: PackedWeight) -> int:
    return PIECE_ON_CPU if weight.codes.is_cpu else PIECE_ON_GPU


def _row_runs(weight: PackedWeight) -> list[slice]:
    step = max(1, _piece(weight) // max(1, weight.inputs))
    return [slice(start, start + step) for start in range(0, weight.outputs, step)]


def dense(inputs: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    """[tokens, K] to [tokens, N]."""
    outputs = inputs.new_empty(len(inputs), weight.outputs)
    for rows in _row_runs(weight):
        values = dequantize(weight, inputs.dtype, rows=rows)[0]
        outputs[:, rows] = functional.linear(inputs, values, None if bias is None else bias[rows])
    return outputs


def routed(inputs: Tensor, weight: PackedWeight, bias: Tensor | None, routing: Routing) -> Tensor:
    """[tokens or pairs, K] to [pairs, N]. No shape depends on the choices, except on a CPU."""
    count = len(routing.chosen)
    experts, pairs = sort_into_blocks(routing, min(len(inputs), 2 * count // weight.experts + 1))
    if experts.is_cpu:
        experts, pairs = experts[experts >= 0], pairs[experts >= 0]
    experts = torch.where(experts < 0, experts[:1], experts)
    sources = pairs.clamp(min=0) // (count // len(inputs))
    outputs = inputs.new_empty(count + 1, weight.outputs)  # the last row takes the padding
    step = max(1, _piece(weight) // max(1, weight.outputs * weight.inputs))
    for start in range(0, len(experts), step):
        some = slice(start, start + step)
        blocks = inputs[sources[some]]
        for rows in _row_runs(weight):
            values = dequantize(weight, inputs.dtype, experts[some], rows)
            outputs[pairs[some], rows] = (blocks @ values.mT).to(outputs.dtype)
    return outputs[:count] if bias is None else outputs[:count] + bias[routing.chosen]


def sort_into_blocks(routing: Routing, size: int) -> ExpertBlocks:
    device, count = routing.chosen.device, routing.most_blocks(size)
    experts, pairs = routing.chosen.long().sort(stable=True)
    within_expert = torch.arange(len(pairs), device=device) - torch.searchsorted(experts, experts)
    place = within_expert % size
    block = (place == 0).cumsum(0) - 1
    return ExpertBlocks(
        experts.new_full((count,), -1).scatter_(0, block, experts),
        pairs.new_full((count * size,), -1).scatter_(0, block * size + place, pairs).view(-1, size),
    )
