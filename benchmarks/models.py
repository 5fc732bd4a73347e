"""Random checkpoints with real models' shapes, written a file at a time."""

import json
import math
from functools import cache

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel

import shardprep
from shardprep import families
from shardprep.geometry.axes import shape_of

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
_FILE_BYTES, _FILE_TENSORS = 2 * 10**9, 2400


def opt_13b(layers, **changes):
    return transformers.OPTConfig(
        hidden_size=5120,
        ffn_dim=20480,
        num_attention_heads=40,
        num_hidden_layers=layers,
        architectures=["OPTForCausalLM"],
        dtype="float16",
        **changes,
    )


def llama_13b(layers, **changes):
    sizes = {"hidden_size": 5120, "intermediate_size": 13824, "num_attention_heads": 40}
    return transformers.LlamaConfig(**sizes, num_hidden_layers=layers, dtype="float16", **changes)


def llama_3_8b(layers, **changes):
    return transformers.LlamaConfig(
        intermediate_size=14336,
        num_key_value_heads=8,
        num_hidden_layers=layers,
        vocab_size=128256,
        max_position_embeddings=8192,
        **changes,
    )


def llama_70b(layers, dtype="float16"):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
    return transformers.LlamaConfig(
        **sizes, num_key_value_heads=8, num_hidden_layers=layers, dtype=dtype
    )


def qwen3_30b_a3b(layers):
    """384 expert tensors of 3 MB in each layer."""
    return transformers.Qwen3MoeConfig(num_hidden_layers=layers, head_dim=128, dtype="float16")


def gpt_oss_20b(layers):
    return transformers.GptOssConfig(
        num_hidden_layers=layers,
        num_local_experts=32,
        quantization_config={"quant_method": "mxfp4"},
    )


def narrow_kimi_k2():
    """Its 61 layers of 384 experts in NVFP4, so its 280,000 tensors, but tiny ones."""
    sizes = {"hidden_size": 64, "moe_intermediate_size": 128, "intermediate_size": 128}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8, "v_head_dim": 16}
    latents = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "vocab_size": 1024}
    experts = {"n_routed_experts": 384, "first_k_dense_replace": 1, "quantization_config": NVFP4}
    return transformers.DeepseekV3Config(**sizes, **heads, **latents, **experts, dtype="float16")


@cache
def _noise():
    return (0.02 * torch.randn(2**24 + 43, generator=torch.Generator().manual_seed(0))).half()


def random_tensor(name, shape, index, pool=None):
    """A rotation of one pool of values: drawing billions of numbers would take minutes."""
    count, pool = math.prod(shape), _noise() if pool is None else pool
    start = index * 104729 % (len(pool) // 2)
    run = pool[start : start + count]
    values = run.repeat(-(-count // max(1, len(run))))[:count].view(shape).clone()
    return values + 1 if "norm.weight" in name else values


def as_fp8(name, tensor):
    if tensor.ndim < 2 or ".layers." not in name or name.endswith(".gate.weight"):
        return {name: tensor}
    scales = torch.full([-(-size // 128) for size in tensor.shape], 2.0**-12)
    return {name: (tensor * 2**11).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}


def as_mxfp4(name, tensor):
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: tensor.bfloat16()}
    shape = (len(tensor), tensor.shape[2], tensor.shape[1] // 32)
    blocks = _noise_bytes(tensor, *shape, 16)
    return {f"{name}_blocks": blocks, f"{name}_scales": torch.full(shape, 120, dtype=torch.uint8)}


def _noise_bytes(tensor, *shape):
    return tensor.view(torch.uint8).flatten()[: math.prod(shape)].view(shape).clone()


def as_awq(name, tensor):
    if tensor.ndim < 2 or ".layers." not in name:
        return {name: tensor}
    (outputs, inputs), stem = tensor.shape, name.removesuffix("weight")
    return {
        f"{stem}qweight": _noise_bytes(tensor, inputs, outputs // 2).view(torch.int32),
        f"{stem}qzeros": torch.full((inputs // 128, outputs // 8), 0x77777777, dtype=torch.int32),
        f"{stem}scales": torch.full((inputs // 128, outputs), 2.0**-8, dtype=torch.float16),
    }


def as_gptq(name, tensor):
    """With act-order."""
    if len(stored := as_awq(name, tensor)) == 1:
        return stored
    (outputs, inputs), stem = tensor.shape, name.removesuffix("weight")
    codes = stored[f"{stem}qweight"].view(inputs // 8, outputs)
    order = torch.randperm(inputs, generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    return stored | {f"{stem}qweight": codes, f"{stem}g_idx": order // 128}


def as_nvfp4(name, tensor):
    if tensor.ndim < 2 or not name.endswith(("_proj.weight", "fc1.weight", "fc2.weight")):
        return {name: tensor}
    outputs, inputs = tensor.shape
    return {
        name: _noise_bytes(tensor, outputs, inputs // 2),
        f"{name}_scale": torch.ones(outputs, inputs // 16).to(torch.float8_e4m3fn),
        f"{name}_scale_2": torch.tensor(2.0**-7),
        name.replace(".weight", ".input_scale"): torch.tensor(1.0),
    }


def generate(folder, config, form="safetensors", encode=None, pool=None):
    """`bin` is facebook/opt-13b's form: zip files, keys without `model.`, and no lm_head."""
    if (folder / "config.json").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    blueprint = families.describe(config.to_dict())
    stem = "model" if form == "safetensors" else "pytorch_model"
    weight_map, pending, size = {}, {}, 0

    def flush():
        name = f"{stem}-{len(set(weight_map.values())):05}.{form}"
        if form == "safetensors":
            save_file(pending, folder / name, {"format": "pt"})
        else:
            torch.save(pending, folder / name)
        weight_map.update(dict.fromkeys(pending, name))
        pending.clear()

    for index, (name, weight) in enumerate(blueprint.weights.items()):
        if name not in blueprint.tied:
            # DeepSpeed's own loader fails when a layer's weight and bias are in different files.
            is_full = size > _FILE_BYTES or len(pending) > _FILE_TENSORS
            if is_full and not name.endswith(".bias"):
                flush()
                size = 0
            tensor = random_tensor(name, shape_of(weight.axes), index, pool)
            name = name if form == "safetensors" else name.removeprefix("model.")
            pending.update(stored := encode(name, tensor) if encode else {name: tensor})
            size += sum(tensor.nbytes for tensor in stored.values())
    flush()
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / f"{stem}.{form}.index.json").write_text(json.dumps(index))
    config.save_pretrained(folder)
    return folder


def trained_llama(options):
    """Llama-70B's layers in bfloat16, filled with a small trained model's matrices, repeated."""
    config = llama_70b(options.layers or 5, "bfloat16")
    folder = options.work / f"trained-llama-{config.num_hidden_layers}" / "source"
    tensors = load_file(transformers.utils.cached_file(options.trained, "model.safetensors"))
    pool = torch.cat([tensor.flatten() for tensor in tensors.values() if tensor.ndim == 2])
    return servable(folder, config, pool / 16)  # for the wider layers; it only shifts the exponents


def servable(folder, config, pool=None):
    if not (folder / "tokenizer.json").exists():
        config.architectures = [type(config).__name__.replace("Config", "ForCausalLM")]
        add_tokenizer(generate(folder, config, pool=pool), config)
    return folder


def shards_of(source, tp, **options):
    """Beside it. They stay for the next run."""
    words = [source.name, f"tp{tp}", *(f"{key}-{value}" for key, value in options.items())]
    if not ((folder := source.with_name("-".join(words))) / "shardprep.json").exists():
        shardprep.split(source, tp, folder, **options)
    return folder


def add_tokenizer(folder, config):
    words = Tokenizer(WordLevel({f"w{i}": i for i in range(config.vocab_size)}, unk_token="w3"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def generate_lora(folder, config, rank=16):
    folder.mkdir(exist_ok=True)
    factors = {}
    for index, (name, weight) in enumerate(families.describe(config.to_dict()).weights.items()):
        if weight.output_axis is not None:
            (outputs, inputs), stem = shape_of(weight.axes), name.removesuffix(".weight")
            for kind, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                factors[f"base_model.model.{stem}.lora_{kind}.weight"] = random_tensor(
                    "", shape, index
                )
    save_file(factors, folder / "adapter_model.safetensors")
    targets = sorted({name.split(".")[-3] for name in factors})
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder
