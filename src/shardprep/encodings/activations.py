"""Tells users when a checkpoint's own library would round what we leave in floating point."""

from shardprep.encodings.settings import Settings

_WITH_ACTIVATIONS = (
    "fbgemm_fp8",
    "mxfp8",
    "FP8",
    "FP8_PER_CHANNEL_PER_TOKEN",
    "MXFP8",
    "MXFP4",
    "NVFP4",
)


def activations_note(settings: Settings, round_activations: bool = False) -> str | None:
    cache = map(settings.values.get, ("kv_cache_scheme", "kv_cache_quant_algo"))
    parts = {"activations": _has_activations(settings), "KV cache": any(cache)}
    if not (what := " and ".join(part for part, is_quantized in parts.items() if is_quantized)):
        return None
    ours = f"shardprep does not round the {what}"
    if round_activations:
        ours = (
            "round_activations=True rounds only the inputs of dense FP8 layers, for long inputs "
            "on recent GPUs. shardprep does not round the rest"
        )
    return (
        f"This checkpoint also quantizes its {what}. {ours}, so its answers will differ somewhat "
        "from those of an engine that does."
    )


def _has_activations(settings: Settings) -> bool:
    values = settings.values
    layers, bits = values.get("quantized_layers"), values.get("act_bits")
    listed = layers.values() if isinstance(layers, dict) else ()
    methods = [settings.method, *(own.get("quant_algo") for own in listed if isinstance(own, dict))]
    is_fp8 = values.get("quant_method") == "fp8" and not settings.has_inverse_scales
    return bool(
        any(method in _WITH_ACTIVATIONS for method in methods)
        or (is_fp8 and values.get("activation_scheme") != "none")
        or any(g.get("input_activations") or g.get("output_activations") for g in settings.groups)
        or values.get("activation")
        or (isinstance(bits, int) and bits < 16)
    )
