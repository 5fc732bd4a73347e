"""The injection policy that DeepSpeed is given."""

from torch import nn

from shardprep.layouts.deepspeed import RECEIVER


class _Absent(nn.Module):
    """In no model. A policy for it keeps DeepSpeed from cutting anything a second time."""


INJECTION_POLICY = {_Absent: (RECEIVER,)}
