"""`--load-format shardprep`: vLLM's default loader, with our tensors in place of its files."""

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import torch
from vllm import distributed
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from shardprep.base.errors import ShardprepError, explaining_os_errors
from shardprep.base.garbage import no_full_collections
from shardprep.engines.extra_config import ExtraConfig

if TYPE_CHECKING:  # imported only by those who choose this format
    from shardprep.engines.lazy import LazyWeights
    from shardprep.loader.source import StoredModel

Weights = Iterator[tuple[str, torch.Tensor]]
_CPU = torch.device("cpu")
# With any of these multimodal settings, vLLM may leave a tower or the language model out.
_LEAVING_OUT = ("language_model_only", "limit_per_prompt", "mm_encoder_only")


@register_model_loader("shardprep")
class ShardprepLoader(DefaultModelLoader):  # type: ignore[misc]
    def __init__(self, load_config: Any) -> None:
        self._extra, extra = ExtraConfig.take(load_config.model_loader_extra_config)
        config = copy.copy(load_config)
        config.load_format, config.model_loader_extra_config = "auto", extra
        super().__init__(config)
        self._lazy: Weights | None = None  # during `load_weights`
        self._opened: dict[str, StoredModel] = {}  # by `create_model`, for the load that follows
        self._until_loaded = ExitStack()

    @explaining_os_errors()
    def download_model(self, model_config: Any) -> None:
        """Only the side files. The weights are read from where they are."""
        self._open(model_config)

    @explaining_os_errors()
    @no_full_collections()
    def create_model(self, vllm_config: Any, model_config: Any, *args: Any, **kwargs: Any) -> Any:
        """vLLM has looked for the files' headers at the top of the folder, and shards have none.

        They say which layers are quantized, and whether a head is tied in name only.
        """
        from shardprep.engines.published import write_header

        config = vllm_config.model_config
        stored = self._opened[config.model] = self._open(config)
        if model_config is config and _is_only_tensor_parallel(vllm_config):
            self._read_ahead(stored)
        if stored.manifest:
            with TemporaryDirectory() as folder:
                write_header(stored, Path(folder, "model.safetensors"))
                if vllm_config.quant_config:
                    vllm_config.quant_config.maybe_update_config(folder, hf_config=config.hf_config)
                address, config.model = config.model, folder
                try:
                    config.maybe_untie_word_embeddings()
                finally:
                    config.model = address
        if model_config.model != config.model:
            stored = self._opened[model_config.model] = self._open(model_config)
        create = partial(super().create_model, vllm_config, model_config, *args, **kwargs)
        return self._packed(create, stored, vllm_config, model_config)

    def _read_ahead(self, stored: "StoredModel") -> None:
        """The disk then works while the model is built, and never waits for the GIL."""
        from shardprep.loader.read_ahead import ReadAhead

        group = distributed.get_tp_group()
        read_ahead = ReadAhead(group.world_size)
        self._until_loaded.callback(read_ahead.close)
        read_ahead.start(stored.whole_files(group.rank_in_group, group.world_size))

    def _packed(
        self, create: Callable[[], Any], stored: "StoredModel", vllm_config: Any, model_config: Any
    ) -> Any:
        """The model's layers take the codes of `--quantize`, which no config declares."""
        if not (stored.manifest and (quantize := stored.manifest.quantize) and self._extra.packed):
            return create()
        from shardprep.engines.packing import PackedLayers, say_floats
        from shardprep.engines.published import coded_weights
        from shardprep.engines.vllm.quantization import VllmCodesConfig, objection, refuse_floats

        speaks = distributed.get_tp_group().rank_in_group == 0
        if reason := objection(vllm_config, model_config):
            if speaks:
                say_floats("vLLM", f"the weights of these {quantize} shards", reason)
            return create()
        packing = PackedLayers(coded_weights(stored), quantize)
        vllm_config.quant_config = VllmCodesConfig.of(packing)
        # Graphs that were compiled for floats, or for other codes, must not come from the cache.
        codes = f"{len(stored.manifest.encodings)} in {quantize}"
        vllm_config.additional_config[f"shardprep {model_config.model}"] = codes
        try:
            model = create()
        finally:
            vllm_config.quant_config = None  # a draft is built from the same config
        if speaks:
            packing.report("vLLM")
        refuse_floats(model)
        return model

    @explaining_os_errors()
    @no_full_collections()
    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        from shardprep.engines.packing import filling

        weights = self._weights(model_config, model)
        if weights is None:
            return super().load_weights(model, model_config)  # type: ignore[no-any-return]
        devices = {parameter.device.type: parameter.device for parameter in model.parameters()}
        # To quantize as it loads, vLLM keeps a layer's tensors, and copies them into nothing first.
        given = weights.whole() if "meta" in devices else weights.loading(devices.get("cuda", _CPU))
        try:
            with self._until_loaded, filling(model), given as self._lazy:
                super().load_weights(model, model_config)
        finally:
            self._lazy = None

    def get_all_weights(self, model_config: Any, model: torch.nn.Module) -> Weights:
        """vLLM also calls this by itself, to reload the weights. It then gets real tensors."""
        from shardprep.engines.packing import packed_layers, with_shapes

        self.counter_before_loading_weights = time.perf_counter()
        if self._lazy:
            yield from with_shapes(self._lazy, as_words=False)
        elif weights := self._weights(model_config, model):
            for _, layer in packed_layers(model):
                if (bias := getattr(layer, "bias", None)) is not None:
                    bias.output_dim = 0  # 0.31 drops this as it repacks FP8, and then can't cut it
            with weights.whole() as tensors:
                yield from with_shapes(tensors, as_words=True)
        else:
            yield from super().get_all_weights(model_config, model)

    def _weights(self, model_config: Any, model: torch.nn.Module) -> "LazyWeights | None":
        """None for an ordinary checkpoint whose files only vLLM knows how to choose."""
        from shardprep.engines.packing import held_as_codes
        from shardprep.engines.published import published_weights
        from shardprep.loader.loader import Position

        stored = self._opened.pop(model_config.model, None) or self._open(model_config)
        is_native = any(name.startswith("consolidated") for name in stored.location.names())
        has_own_files = any(
            getattr(model, name, None) for name in ("secondary_weights", "allow_patterns_overrides")
        )
        is_torchao = model_config.quantization == "torchao"  # built from the files' metadata
        packed = held_as_codes(model)
        if not (stored.manifest or packed) and (is_native or has_own_files or is_torchao):
            return None
        if is_torchao:
            raise ShardprepError(
                "vLLM builds torchao's tensors only from an ordinary checkpoint. Serve the one "
                "that `shardprep merge` writes."
            )
        if has_own_files:
            raise ShardprepError(
                f"vLLM's {type(model).__name__} reads files that shards don't hold. Serve the "
                f"original model, {stored.manifest and stored.manifest.history.origin.name}."
            )
        group = distributed.get_tp_group()
        return published_weights(stored, Position(group.rank_in_group, group.world_size), packed)

    def _open(self, model_config: Any) -> "StoredModel":
        return self._extra.open(model_config.model, model_config.revision, model_config.hf_token)


def _is_only_tensor_parallel(vllm_config: Any) -> bool:
    """Otherwise nobody knows what a rank will read, until its model asks."""
    multimodal = vllm_config.model_config.multimodal_config
    return (
        distributed.get_world_group().world_size == distributed.get_tp_group().world_size
        and not vllm_config.parallel_config.enable_expert_parallel
        and not any(getattr(multimodal, name, None) for name in _LEAVING_OUT)
    )
