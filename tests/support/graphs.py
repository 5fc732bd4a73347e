"""Graphs for tests. On a CPU, a stand-in records a step's operations and replays just those.

So there too, whatever Python decided during the capture stays as it was.
"""

import io
from contextlib import ExitStack, contextmanager, redirect_stderr
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import shardprep

aten = torch.ops.aten
_WAITING = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten.is_nonzero)


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        from shardprep.decode.support import Unsupported

        by_mask = operation is aten.index.Tensor and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        if by_mask or operation.overloadpacket in _WAITING:
            raise Unsupported(f"{operation} waits for the GPU in the middle of a step")
        writes_the_cache = operation is aten.index_copy_.default  # which a capture leaves alone
        result = args[0] if writes_the_cache else operation(*args, **kwargs or {})
        self.operations.append((operation, args, kwargs or {}, result))
        return result

    def deferred(self, name):
        """A captured collective waits for no other rank."""
        collective = getattr(torch.distributed, name)

        def note(*args, **kwargs):
            self.operations.append((collective, args, kwargs, None))

        return mock.patch.object(torch.distributed, name, note)

    def replay(self):
        for operation, args, kwargs, result in self.operations:
            fresh = operation(*args, **kwargs)
            if result is not None and not (operation.is_view or operation._schema.is_mutable):
                for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                    if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)

    def pool(self):
        return None


def _record(step, device, pool):
    # As in a real capture, where transformers leaves out the checks that would wait.
    capturing = mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=True)
    recording = Recording()
    with capturing, recording.deferred("all_reduce"), recording.deferred("all_gather"), recording:
        return recording, step()


def _routed(inputs, weight, bias, routing):
    """On a CPU the plain product looks at the choices."""
    from shardprep.ops.plain import dequantize

    rows = inputs.repeat_interleave(len(routing.chosen) // len(inputs), 0)
    outputs = (dequantize(weight, inputs.dtype)[routing.chosen] @ rows[..., None])[..., 0]
    return outputs if bias is None else outputs + bias[routing.chosen]


@contextmanager
def graphs():
    """Yields the counts of captures and replays, and what is printed."""
    from shardprep.decode import graphs
    from shardprep.engines.deepspeed import building
    from shardprep.ops import plain

    seen = SimpleNamespace(capture=0, replay=0, notes=io.StringIO())

    def counted(name):
        method = getattr(graphs.GraphRunner, name)

        def call(*arguments):
            setattr(seen, name, getattr(seen, name) + 1)
            return method(*arguments)

        return mock.patch.object(graphs.GraphRunner, name, call)

    with ExitStack() as stack:
        patches = [counted("capture"), counted("replay"), redirect_stderr(seen.notes)]
        if not torch.cuda.is_available():
            patches += [
                mock.patch.object(building, "has_graphs", return_value=True),
                mock.patch.object(graphs, "_record", _record),
                mock.patch.object(plain, "routed", _routed),
            ]
        for patch in patches:
            stack.enter_context(patch)
        yield seen


def with_and_without(folder, **options):
    """Two models. Call it within `graphs()`."""
    return [shardprep.load(folder, cuda_graph=flag, **options).module for flag in (True, False)]


def steps_of(model, seed=0, steps=12, **options):
    """The tokens, and each step's logits."""
    from support.models import on_device, prompts

    options = {"max_new_tokens": steps, "min_new_tokens": steps, "pad_token_id": 0} | options
    inputs = on_device(prompts(model.config, seed), model)
    made = model.generate(**inputs, **options, return_dict_in_generate=True, output_logits=True)

    return made.sequences.tolist(), torch.stack(made.logits).cpu()
