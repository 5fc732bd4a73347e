"""Every private or undocumented part of a library that the source uses, and a check of each."""

import ast
import inspect
import sys
import threading
from collections.abc import Callable
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
import transformers

import shardprep

pytestmark = pytest.mark.oldest

SOURCE = Path(shardprep.__file__).parent
OF_PYTHON = {"_replace", "_asdict", "_exit"}


def llama():
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=8, hidden_size=16, intermediate_size=8, num_hidden_layers=1, **heads
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def one_call_fills_many_tensors():
    targets = [torch.zeros(2, 2), torch.zeros(())]
    torch._foreach_copy_(targets, torch._utils._unflatten_dense_tensors(torch.arange(5.0), targets))
    assert [target.tolist() for target in targets] == [[[0, 1], [2, 3]], 4]


def has_text(package, file, *texts):
    """For code that only a launch or a download would reach."""

    def check():
        code = Path(find_spec(package).origin).parent.joinpath(file).read_text()
        assert not [text for text in texts if text not in code]

    return check


def sglang_has(*functions):
    def check():
        found = list(Path(sys.prefix, "engines/sglang").glob("lib/*/site-packages/sglang/srt"))
        if not found:
            pytest.skip("`tests/check_engines.py sglang` installs SGLang")
        for file, name in map(str.split, functions):
            assert f"def {name}(" in (found[0] / file).read_text()

    return check


def a_tensor_can_hold_no_data():
    class Empty(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

        @classmethod
        def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
            raise LookupError([bool(one.alias_info) for one in operation._schema.arguments[:2]])

    with pytest.raises(LookupError, match="True, False"):
        torch.zeros(2).copy_(torch.Tensor._make_wrapper_subclass(Empty, (2,)))


def with_a_group(check):
    def run():
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GLOO_SOCKET_IFNAME", "lo")
            options = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
            dist.init_process_group("gloo", timeout=timedelta(seconds=77), **options)
        try:
            check(dist.group.WORLD)
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()

    return run


@with_a_group
def timeout_can_be_read(group):
    timeout = group._get_backend(group._device_types[0]).options._timeout
    assert 76 < timeout.total_seconds() <= 77


def nccl_has_a_default_timeout():
    usual = dist.constants.default_pg_nccl_timeout
    assert isinstance(usual, timedelta) if dist.is_nccl_available() else usual is None


@with_a_group
def named_groups_are_shut_down(group):
    keeper = Mock()
    dist.distributed_c10d._world.pg_names[keeper] = "~last"
    dist.destroy_process_group()
    keeper.shutdown.assert_called_once_with()


def wrapper_has_no_values():
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
            return operation(torch.ones(2, 3), *args[1:])

    wrapper = torch.Tensor._make_wrapper_subclass(Wrapper, (2, 3), dtype=torch.float32)
    assert wrapper.shape == (2, 3) and wrapper.sum() == 6


def tensors_lie_in_dicts():
    module, tensor = torch.nn.Linear(1, 1), torch.ones(1)
    module._buffers["table"], module._parameters["weight"] = tensor, tensor
    assert module.get_buffer("table") is module.weight is tensor
    module._non_persistent_buffers_set.add("table")
    assert "table" not in module.state_dict()


def casts_and_moves_reach_apply():
    class Inner(torch.nn.Module):
        def _apply(self, change, recurse=True):
            seen.append(change(torch.ones(1)))

    seen = []
    torch.nn.Sequential(Inner()).half().to("meta")
    assert (seen[0].dtype, seen[1].device.type) == (torch.float16, "meta")


def hooks_are_listed():
    module = torch.nn.Identity()
    module.register_forward_hook(min)
    module.register_forward_pre_hook(max)
    assert [*module._forward_hooks.values(), *module._forward_pre_hooks.values()] == [min, max]


def attention_goes_by_the_config():
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.masking_utils import sdpa_mask

    model, attend = llama(), Mock(wraps=sdpa_attention_forward)
    assert model.config._attn_implementation == "sdpa"
    transformers.AttentionInterface.register("private_names", attend)
    transformers.AttentionMaskInterface.register("private_names", sdpa_mask)
    model.config._attn_implementation_internal = "private_names"
    model(torch.tensor([[1, 2]]))
    assert attend.call_count == 1
    functions = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    assert functions.get_interface(model.config._attn_implementation, None) is attend


def models_keep_their_functions_beside_them():
    code = vars(inspect.getmodule(transformers.MistralModel))
    assert {"eager_attention_forward", "create_sliding_window_causal_mask"} <= code.keys()


def generate_asks_the_model_for_criteria():
    model = llama()
    model._get_stopping_criteria = criteria = Mock(wraps=model._get_stopping_criteria)
    model.generate(torch.tensor([[1]]), max_new_tokens=1)
    criteria.assert_called_once()
    assert not criteria.call_args.args and "generation_config" in criteria.call_args.kwargs


def static_cache_is_shaped_by_the_model():
    assert llama()._get_static_cache_init_shape() == (2, 4)
    has_text("transformers", "generation/utils.py", "self._get_static_cache_init_shape()")()


def marked_weights_are_not_initialised():
    with torch.device("meta"):
        model = llama()
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
    model.to_empty(device="cpu")
    layer = model.model.layers[0].mlp
    for projection in (layer.up_proj, layer.down_proj):
        projection.weight.data.fill_(7)
    layer.up_proj.weight._is_hf_initialized = True
    model.initialize_weights()
    assert (layer.up_proj.weight == 7).all() and (layer.down_proj.weight != 7).all()


def settings_are_sifted_from_a_config():
    read, values = transformers.GenerationConfig.from_dict, {"max_length": 9, "hidden_size": 4}
    settings = read(values | {"_from_model_config": True})
    assert settings.max_length == 9 and not hasattr(settings, "hidden_size")


def float32_modules_are_listed():
    assert "wo" in transformers.T5PreTrainedModel._keep_in_fp32_modules
    strict = transformers.DeepseekV3PreTrainedModel._keep_in_fp32_modules_strict
    assert "e_score_correction_bias" in strict


def experts_have_their_gating():
    from transformers.models.mixtral.modeling_mixtral import MixtralExperts

    experts = MixtralExperts(transformers.MixtralConfig(hidden_size=4, intermediate_size=1))
    gate, up = torch.tensor([1.0]), torch.tensor([3.0])
    assert experts._apply_gate(torch.cat([gate, up])) == torch.nn.functional.silu(gate) * up
    code = inspect.getsource(transformers.integrations.moe)  # the oldest versions have no norm
    assert ("has_post_expert_norm" in code) == ("self._apply_post_expert_norm(" in code)


def xxh3_is_exported():
    import ctypes

    import xxhash

    function = ctypes.CDLL(xxhash._xxhash.__file__).XXH3_64bits
    function.restype = ctypes.c_uint64
    assert function(b"abc", ctypes.c_size_t(3)) == xxhash.xxh3_64_intdigest(b"abc")


def store_errors_quote_the_reply():
    obstore = pytest.importorskip("obstore")

    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(403)
            self.end_headers()
            self.wfile.write(b"<Code>AccessDenied</Code>")

    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        store = obstore.store.S3Store(
            "bucket",
            endpoint=f"http://127.0.0.1:{server.server_port}",
            skip_signature=True,
            client_options={"allow_http": True, "timeout": "2s"},
            retry_config={"max_retries": 0},
        )
        with pytest.raises(obstore.exceptions.BaseError, match=r"status code: 403.*<Code>Access"):
            obstore.get(store, "key")
        # It is not answered any more.
        with pytest.raises(obstore.exceptions.BaseError, match=r"(?s)HttpError.*TimedOut"):
            obstore.get(store, "key")


def hub_shares_its_session():
    from huggingface_hub.utils import get_session, httpx, parse_ratelimit_headers

    assert isinstance(get_session(), httpx.Client) and get_session() is get_session()
    limit = parse_ratelimit_headers({"ratelimit": '"api";r=0;t=55'})
    assert (limit.remaining, limit.reset_in_seconds) == (0, 55)


class Use(NamedTuple):
    names: str
    files: str
    why: str  # no public way does
    check: Callable[[], None]


USES = [
    # torch
    Use(
        "_get_backend _device_types _timeout",
        "parallel/ranks/world.py",
        "Our groups take the script's time-out, which has no getter.",
        timeout_can_be_read,
    ),
    Use(
        "_foreach_copy_ _utils _unflatten_dense_tensors",
        "loader/transfer.py",
        "No public call copies into many tensors with one release of the GIL.",
        one_call_fills_many_tensors,
    ),
    Use(
        "default_pg_nccl_timeout",
        "parallel/ranks/world.py",
        "Nothing else tells whether the script chose a time-out.",
        nccl_has_a_default_timeout,
    ),
    Use(
        "_world pg_names",
        "decode/graphs.py",
        "Graphs must go before NCCL's communicators, and destroy_process_group has no hook.",
        named_groups_are_shut_down,
    ),
    Use(
        "_make_wrapper_subclass",
        "parallel/model/linear.py",
        "No public constructor makes a tensor that has a device and no memory.",
        wrapper_has_no_values,
    ),
    Use(
        "_buffers _parameters _non_persistent_buffers_set",
        "engines/deepspeed/slots.py engines/deepspeed/receiver.py",
        "DeepSpeed fills what is in these dicts, and register_buffer takes only tensors.",
        tensors_lie_in_dicts,
    ),
    Use(
        "_apply",
        "ops/linear.py engines/deepspeed/receiver.py",
        "A module has no hook for a cast or a move of its parent.",
        casts_and_moves_reach_apply,
    ),
    Use(
        "_forward_hooks _forward_pre_hooks",
        "decode/support.py",
        "A graph would skip the script's hooks, and no method lists them.",
        hooks_are_listed,
    ),
    # transformers
    Use(
        "_attn_implementation _attn_implementation_internal sdpa_attention_forward sdpa_mask "
        "ALL_ATTENTION_FUNCTIONS",
        "decode/attention.py decode/fusion.py decode/generate.py decode/support.py",
        "The choice has no getter, and its setter is too slow for every step.",
        attention_goes_by_the_config,
    ),
    Use(
        "eager_attention_forward create_sliding_window_causal_mask",
        "decode/fusion.py decode/support.py",
        "Only a model's own module has its eager attention, and shows which masks it makes.",
        models_keep_their_functions_beside_them,
    ),
    Use(
        "_get_stopping_criteria",
        "parallel/lockstep/generating.py",
        "Ranks must agree on all criteria, and the public argument only adds one beside them.",
        generate_asks_the_model_for_criteria,
    ),
    Use(
        "_get_static_cache_init_shape",
        "parallel/lockstep/replica.py",
        "It reads the whole model's heads from a config that the script also sees.",
        static_cache_is_shaped_by_the_model,
    ),
    Use(
        "_is_hf_initialized",
        "parallel/model/skeleton.py",
        "No method initialises the computed buffers alone.",
        marked_weights_are_not_initialised,
    ),
    Use(
        "_from_model_config",
        "parallel/model/skeleton.py",
        "A config object has already dropped the generation settings that its file gives.",
        settings_are_sifted_from_a_config,
    ),
    Use(
        "_keep_in_fp32_modules _keep_in_fp32_modules_strict",
        "engines/deepspeed/slots.py",
        "Only from_pretrained applies these lists.",
        float32_modules_are_listed,
    ),
    Use(
        "_apply_gate _apply_post_expert_norm",
        "ops/experts.py",
        "They are what transformers' own implementations of experts call.",
        experts_have_their_gating,
    ),
    Use(
        "_make_wrapper_subclass _C _disabled_torch_function_impl _schema _DisableTorchDispatch",
        "engines/lazy.py",
        "They are how torch's own tensors without data are made.",
        a_tensor_can_hold_no_data,
    ),
    # DeepSpeed
    Use(
        "_buffers copy_",
        "engines/deepspeed/receiver.py",
        "Its loader has no hook for a file's tensors.",
        has_text("deepspeed", "module_inject/auto_tp.py", "module._buffers[name].data.copy_("),
    ),
    Use(
        "build_alibi_tensor build_mpt_alibi_tensor",
        "engines/deepspeed/receiver.py",
        "It replaces these in any model, and has no option against that.",
        has_text("deepspeed", "inference/engine.py", "build_alibi_t", "build_mpt_alibi_tensor"),
    ),
    Use(
        "__compatible_ops__ deepspeed_shm_comm",
        "parallel/ranks/world.py",
        "No option turns its shared-memory all-reduce off.",
        has_text("deepspeed", "comm/torch.py", "deepspeed.ops.__compatible_ops__"),
    ),
    # SGLang
    Use(
        "_get_weights_iterator _filter_mtp_weights _has_vision_weights _name_or_path "
        "_probe_wo_a_weight_dtype",
        "engines/sglang/model_loader.py engines/sglang/hooks.py",
        "Its weight updates call the first, and the last three lead to files that shards lack.",
        sglang_has(
            "model_loader/loader.py _get_weights_iterator",
            "model_loader/loader.py _filter_mtp_weights",
            "models/mllama4.py _has_vision_weights",
            "arg_groups/model_hook.py _probe_wo_a_weight_dtype",
        ),
    ),
    Use(
        "_derived_weight_cache_error",
        "engines/sglang/quantization.py",
        "It is how a layer has SGLang refuse an update before that changes anything.",
        sglang_has(
            "model_executor/model_runner_components/weight_updater.py "
            "_unsupported_derived_weight_cache_error"
        ),
    ),
    # The others. Of Triton, only documented names are used.
    Use(
        "_xxhash XXH3_64bits",
        "loader/copying.py",
        "The C loop that copies also hashes, and the package has no C interface.",
        xxh3_is_exported,
    ),
    Use(
        "h11_impl app_state",
        "server/api/connections.py",
        "uvicorn has no deadline for headers or for a client that does not read.",
        has_text("uvicorn", "protocols/http/h11_impl.py", "self.app_state.copy()", "pause_writing"),
    ),
    Use(
        "TimedOut HttpError",
        "storage/cloud/failures.py",
        "obstore's errors have the status and the reply only in their text.",
        store_errors_quote_the_reply,
    ),
    Use(
        "parse_ratelimit_headers event_hooks",
        "storage/hub/retries.py",
        "The Hub client reads no ranges, and its calls that write take no time-out.",
        hub_shares_its_session,
    ),
    Use(
        "Consistency",
        "storage/hub/failures.py",
        "A download of the wrong size raises a plain OSError.",
        has_text("huggingface_hub", "file_download.py", "Consistency check"),
    ),
    Use(
        "validate-yaml",
        "publish/upload.py",
        "The client checks a card only after the upload.",
        has_text("huggingface_hub", "hf_api.py", "/api/validate-yaml"),
    ),
]


@pytest.mark.parametrize("use", USES, ids=lambda use: use.names.split()[0])
def test_it_is_still_used_and_has_not_changed(use):
    code = "".join((SOURCE / file).read_text() for file in use.files.split())
    assert not [name for name in use.names.split() if name not in code]
    use.check()


def test_the_table_has_every_underscore_name_that_is_not_ours():
    """It goes by name alone, so it misses one that the source also gives to something."""
    ours, used = set(), set()
    for path in SOURCE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            match node:
                case ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                    ours.add(name)
                case ast.ClassDef(name) | ast.Name(name, ast.Store()):
                    ours.add(name)
                case ast.Attribute(ast.Name("self" | "cls"), name, ast.Store()):
                    ours.add(name)
                case ast.Call(ast.Attribute(ast.Call(ast.Name("vars")), "update")):
                    ours.update(keyword.arg for keyword in node.keywords)
                case ast.Attribute(_, name) | ast.keyword(str(name)):
                    used.add(name)
                case ast.Call(ast.Name("getattr" | "wrap_method"), [_, ast.Constant(name), *_]):
                    used.add(name)
                case ast.ImportFrom(module, names) if not module.startswith("shardprep"):
                    used.update([*module.split("."), *(alias.name for alias in names)])
                case ast.Import(names):
                    used.update(part for alias in names for part in alias.name.split("."))
    private = {name for name in used - ours if name.startswith("_") and not name.endswith("__")}
    assert private - OF_PYTHON <= {name for use in USES for name in use.names.split()}
