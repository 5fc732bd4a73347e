"""References for shards of `--quantize`. Runs in an engine's environment."""

import json
import shutil
from pathlib import Path

import torch
from compressed_tensors.compressors import FloatQuantizationCompressor, PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme
from safetensors.torch import load_file, save_file


def write_references(cases):
    for case in cases:
        if "compress" in case and not Path(case["original"]).exists():
            write_compressed(folder=case["original"], **case["compress"])


def write_compressed(source, whole, folder, floats=()):
    """`source` as compressed-tensors writes it, with the codes and scales of shards for tp=1.

    Weights with one of `floats` in their names are dequantized.
    """
    stored, tensors = {}, load_file(Path(source, "model.safetensors"))
    for path in Path(whole).glob("rank-*/*.safetensors"):
        stored |= {name.removeprefix("shard."): t for name, t in load_file(path).items()}
    coded = [name for name in tensors if f"{name}_scale" in stored]
    is_int = stored[coded[0]].dtype == torch.int8
    weights = {"num_bits": 8, "type": "int" if is_int else "float", "strategy": "channel"}
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    compressor = PackedQuantizationCompressor if is_int else FloatQuantizationCompressor
    for name in coded:
        scale = stored[f"{name}_scale"][:, None]
        values = stored[name].float() * scale
        if any(part in name for part in floats):
            tensors[name] = values.to(tensors[name].dtype)
            continue
        del tensors[name]
        members = compressor.compress({"weight": values, "weight_scale": scale}, scheme)
        tensors |= {name.removesuffix("weight") + key: t.contiguous() for key, t in members.items()}
    groups = {"linears": scheme}
    if not is_int and any(".experts." in name and name.endswith("_scale") for name in tensors):
        inputs = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
        groups["experts"] = QuantizationScheme(
            targets=[r"re:.*\.experts\."], weights=weights, input_activations=inputs
        )
    plain = [n for n, t in tensors.items() if t.ndim == 2 and f"{n}_scale" not in tensors]
    settings = QuantizationConfig(
        config_groups=groups,
        format="pack-quantized" if is_int else "float-quantized",
        quantization_status="compressed",
        ignore=[name.removesuffix(".weight") for name in plain if name.endswith(".weight")],
    )
    shutil.copytree(source, folder)
    save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})
    config = json.loads(Path(source, "config.json").read_text())
    config["quantization_config"] = settings.model_dump(mode="json")
    Path(folder, "config.json").write_text(json.dumps(config))


def value_differences(floats, packed):
    """The tensors of two models. Scales may be rounded to 16 bits, and so may the products."""
    count = 0
    for name, expected in floats.items():
        if (scale := packed.get(f"{name}_scale")) is None or f"{name}_scale" in floats:
            found = packed.get(name)
            if found is None or not _same(expected, found):
                yield f"{name} differs"
            continue
        if (words := packed.get(f"{name}_packed")) is None:
            assert packed[name].dtype == torch.float8_e4m3fn
            codes = packed[name].float()
        else:
            assert words.dtype == torch.int32
            if words.ndim == 3 and scale.shape[1] == 1:  # SGLang's experts
                words, scale = words.mT.contiguous(), scale.mT
            codes = words.view(torch.uint8).float() - 128
        count += 1
        if not torch.allclose(codes * scale.float(), expected.float(), rtol=2**-6, atol=0):
            yield f"{name} has other values"
    if not count:
        yield "nothing is packed"


def _same(one, other):
    alike = (one.dtype, one.shape) == (other.dtype, other.shape)
    return alike and torch.allclose(one.double(), other.double(), 0, 0, equal_nan=True)
