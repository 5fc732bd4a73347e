"""SGLang's default loader, with our tensors in place of its files."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from sglang.srt import runtime_context
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.model_loader.loader import DefaultModelLoader, ModelOptModelLoader

from shardprep.base.errors import ShardprepError, explaining_os_errors
from shardprep.engines.extra_config import ExtraConfig
from shardprep.engines.lazy import CPU, LazyWeights
from shardprep.engines.packing import PackedLayers, filling, held_as_codes, say_floats, with_shapes
from shardprep.engines.published import coded_weights, published_weights
from shardprep.loader.loader import Position
from shardprep.loader.source import StoredModel

Weights = Iterator[tuple[str, torch.Tensor]]


class ShardsLoader(DefaultModelLoader):  # type: ignore[misc]
    """For one model. SGLang also makes loaders only to ask them things, so it opens it late."""

    def __init__(self, load_config: Any, model_config: Any) -> None:
        super().__init__(load_config)
        self._address, self._revision = model_config.model_path, model_config.revision
        # An update has no extra config, and a draft has its target's.
        has_url = "url" in (load_config.model_loader_extra_config or {})
        self._is_urls_model = has_url and not model_config.is_draft_model
        self._lazy: Weights | None = None  # during `load_weights_and_postprocess`
        self._packed: dict[str, str] = {}  # what the model that this built holds as codes
        self._quant_config: Any = None  # during `construct_model`

    @explaining_os_errors()
    def download_model(self, model_config: Any) -> None:
        """Only the side files. The weights are read from where they are."""
        self._open()

    @explaining_os_errors()
    def construct_model(self, *, model_config: Any, device_config: Any) -> Any:
        """Its layers take the codes of `--quantize`, which no config declares."""
        manifest, packing = self._stored.manifest, None
        speaks = runtime_context.get_parallel().tp_rank == 0
        if manifest and manifest.quantize and _extra_config().packed:
            from shardprep.engines.sglang.quantization import SglangCodesConfig, objection

            if not (reason := objection(model_config)):
                packing = PackedLayers(coded_weights(self._stored), manifest.quantize)
                self._quant_config = SglangCodesConfig.of(packing)
            elif speaks:
                say_floats("SGLang", f"the weights of these {manifest.quantize} shards", reason)
        try:
            model = super().construct_model(model_config=model_config, device_config=device_config)
        finally:
            self._quant_config = None
        if packing and speaks:
            packing.report("SGLang")
        self._packed = held_as_codes(model)
        return model

    def model_quant_config(self, model_config: Any) -> Any:
        return self._quant_config or super().model_quant_config(model_config)

    @explaining_os_errors()
    def load_weights_and_postprocess(
        self, model: torch.nn.Module, weights: Weights, target_device: torch.device
    ) -> None:
        """`weights` is SGLang's wrapping of `_get_weights_iterator`, and has not been started."""
        devices = {parameter.device.type: parameter.device for parameter in model.parameters()}
        device, own = devices.get("cuda", CPU), self._weights
        try:
            # To quantize as it loads, SGLang keeps a layer's tensors until it has them all.
            given = own.whole() if "meta" in devices else own.loading(device)
            with filling(model), given as self._lazy:
                self.load_weights_only(model, weights, target_device)
        finally:
            self._lazy = None
            del (
                self._weights,
                self._stored,
            )  # SGLang keeps its loader, which would keep the files open
        self.postprocess_weights(model, target_device)

    @explaining_os_errors()
    def fill(self, parameter: Any, names: Sequence[str]) -> None:
        """From the first of those tensors that the model has."""
        with self._weights.loading(parameter.device if parameter.is_cuda else CPU) as lazy:
            found = {name: tensor for name, tensor in lazy if name in names}
            if not found:
                raise ShardprepError(
                    f"{self._address} has no {names[0]} for the draft. Serve it in one stage."
                )
            parameter.weight_loader(parameter, found[min(found, key=names.index)])

    @explaining_os_errors()
    def _get_weights_iterator(self, source: Any) -> Weights:
        if source.model_or_path != self._address:
            return super()._get_weights_iterator(source)  # type: ignore[no-any-return]
        if source.prefix or source.allow_patterns_overrides:
            raise ShardprepError(
                f"SGLang's class for {self._address} reads files that shards don't hold. Serve "
                "the original model."
            )
        # Opened now, so that an update from a bad folder fails before it changes anything.
        tensors, blueprint = self._tensors(self._weights), self._stored.source.model.blueprint
        if blueprint.task == "bare":  # SGLang's class takes the names that a base model saves
            tensors = ((name.removeprefix("model."), tensor) for name, tensor in tensors)
        if (index := self.load_config.draft_model_idx) is not None:
            return self._filter_mtp_weights(tensors, "", index)  # type: ignore[no-any-return]
        return tensors

    def _tensors(self, weights: LazyWeights) -> Weights:
        """Real ones for a caller that takes them outside a load."""
        if self._lazy:
            yield from with_shapes(self._lazy, as_words=False)
        else:
            with weights.whole() as tensors:
                yield from with_shapes(tensors, as_words=True)

    @cached_property
    def _weights(self) -> LazyWeights:
        parallel = runtime_context.get_parallel()
        return published_weights(
            self._stored, Position(parallel.tp_rank, parallel.tp_size), self._packed
        )

    @cached_property
    def _stored(self) -> StoredModel:
        return self._open()

    def _open(self) -> StoredModel:
        if runtime_context.get_model().model_checksum is not None:
            raise ShardprepError(
                "Shards are checked against their own manifest as they are read. Leave out "
                "--model-checksum."
            )
        extra = _extra_config()
        where = self._address, self._revision, None, self.load_config.download_dir
        if extra.url and not self._is_urls_model:
            own = replace(extra, url=None).open(*where)
            if all(own.location.has(part.name) for parts in own.parts for part in parts):
                return own
        return extra.open(*where)


def _extra_config() -> ExtraConfig:
    given = runtime_context.get_model().model_loader_extra_config
    parsed = LoadConfig(model_loader_extra_config=given).model_loader_extra_config
    return ExtraConfig.take(parsed or {})[0]


class ModelOptShardsLoader(ShardsLoader, ModelOptModelLoader):  # type: ignore[misc]
    """SGLang chooses another loader for ModelOpt's checkpoints, which reads them the same way."""
