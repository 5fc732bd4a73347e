"""Whether Triton works on a device. Once it has, any exception from a kernel is a bug."""

from functools import cache
from importlib.util import find_spec

import torch

from shardprep.base.messages import say


@cache
def has_triton(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and not torch.version.hip
    if not (
        is_nvidia and torch.cuda.get_device_capability(device) >= (8, 0) and find_spec("triton")
    ):
        return False
    ones = torch.ones(16, device=device)
    try:
        from shardprep.ops.triton.norms import rms_norm

        rms_norm(ones, ones, 0.0, 0.0)
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except Exception as error:  # Triton's errors, its C compiler's, or its linker's
        cause = (str(error).strip() or repr(error)).splitlines()[-1]
        say(
            "Decoding and quantized layers will be slower, since Triton could not build a kernel. "
            f"It needs a C compiler and Python's headers. It said: {cause}"
        )
        return False
    return True
