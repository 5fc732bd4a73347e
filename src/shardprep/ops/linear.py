"""A dense layer with a packed weight."""

from torch import Tensor, nn

from shardprep.ops.stack import Stack
from shardprep.ops.weight import PackedWeight


class PackedLinear(nn.Module):
    """[..., K] to [..., N], computed in the inputs' type."""

    bias: Tensor | None

    def __init__(
        self, weight: PackedWeight, bias: Tensor | None = None, *, round_activations: bool = False
    ) -> None:
        super().__init__()
        if weight.experts != 1 or (bias is not None and bias.shape != (weight.outputs,)):
            raise ValueError("A dense layer takes one matrix, and a bias for each of its rows.")
        self.out_features, self.in_features = weight.outputs, weight.inputs
        self.stack = Stack(weight, round_activations)
        if bias is not None and not isinstance(bias, nn.Parameter):
            bias = nn.Parameter(bias, requires_grad=False)
        self.register_parameter("bias", bias)

    def forward(self, inputs: Tensor) -> Tensor:
        leading = inputs.shape[:-1]
        rows = inputs.reshape(leading.numel(), inputs.shape[-1])
        return self.stack.multiply(rows, self.bias, None).view(*leading, self.out_features)
