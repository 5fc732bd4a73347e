"""Runs of real DeepSpeed. `run` holds steps 1 and 2, and `latest`."""

from unittest import mock

import deepspeed
import peft
import torch
import torch.distributed as dist
import transformers
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

from support.models import logits_of, plain_model, random_model
from support.training import parts

BF16, FP16 = {"bf16": {"enabled": True}}, {"fp16": {"enabled": True, "initial_scale_power": 4}}
_OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
_LORA = {"r": 4, "lora_alpha": 12, "init_lora_weights": False}


def train_all(root):
    accelerator = type(deepspeed.get_accelerator())
    with mock.patch.object(accelerator, "is_fp16_supported", return_value=True):
        train(root / "zero1", "llama", 1)
        train(root / "zero2_bf16", "llama_tied", 2, BF16, {"round_robin_gradients": True}, True)
        train(root / "zero3", "llama_tied", 3, {}, {"sub_group_size": 30_000}, frozen=True)
        train(root / "zero3_bf16_mixture", "deepseek_v3", 3, BF16)
        train(root / "zero2_fp16_offload", "qwen3_moe", 2, FP16, _OFFLOAD, True, wrapped=True)
        train(root / "zero3_fp16_offload", "llama", 3, FP16, _OFFLOAD, frozen=True)
        wide_gradients = BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}
        train(root / "bf16_optimizer", "llama_tied", 1, wide_gradients, frozen=True, live=True)
    if dist.get_world_size() == 2:
        train(root / "zero2_sgd", "llama", 2, BF16, optimizer=torch.optim.SGD)
        train(root / "no_zero", "llama", 0, live=True)
        train_peft(root / "zero2_peft")
        train_with_trainer(root / "trainer")
        train_with_trainer(root / "trainer_peft", peft.LoraConfig(**_LORA))
        save_model_parallel(root)


def _config(stage, precision=None, zero=None):
    return {
        "train_micro_batch_size_per_gpu": 2,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10**6, **(zero or {})},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        **(precision or {}),
    }


def _two_steps(folder, model, config, optimizer=torch.optim.AdamW):
    optimizer = optimizer(parts.in_two_groups(model), lr=0.01)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for step in (1, 2):
        engine.backward(engine(**parts.batch(step)).loss)
        engine.step()
        objects = {"arguments": transformers.GenerationConfig(), "seen": {1, 2}, "blob": b"\xff"}
        engine.save_checkpoint(folder / "run", client_state=objects)
    return engine


def train(
    folder, name, stage, precision=None, zero=None, frozen=False, wrapped=False, live=False, **how
):
    """`live` takes the expected weights from the engine, where zero_to_fp32 can't give them."""
    model = parts.begin(folder, name)
    if frozen:
        parts.freeze(model)
    if wrapped:
        parts.wrap_layers(model)
        model = parts.compiled(model)
    engine = _two_steps(folder, model, _config(stage, precision, zero), **how)
    if live:
        expected = {}
        for key, parameter in model.named_parameters(remove_duplicate=False):
            master = deepspeed.utils.safe_get_full_fp32_param(parameter)
            expected[key] = (parameter if master is None else master).detach()
    else:
        expected = get_fp32_state_dict_from_zero_checkpoint(folder / "run")
    if dist.get_rank() == 0:
        torch.save(expected, folder / "expected.pt")
    engine.destroy()


def train_peft(folder):
    """With every kind of tensor whose name differs between training and the saved adapter."""
    options = {"use_dora": True, "modules_to_save": ["norm"], "target_modules": ["q_proj"]}
    config = peft.LoraConfig(**_LORA, **options)
    model = peft.get_peft_model(parts.begin(folder, "llama_tied"), config)
    _two_steps(folder, model, _config(2)).destroy()
    if dist.get_rank() == 0:
        model.peft_config["default"].save_pretrained(folder / "config")
        _save_peft_logits(folder, "llama_tied", config, folder / "run")


def _save_peft_logits(folder, name, config, checkpoint):
    model = peft.get_peft_model(random_model(name), config).eval()
    state = get_fp32_state_dict_from_zero_checkpoint(checkpoint)
    assert not model.load_state_dict(state, strict=False).unexpected_keys
    torch.save(logits_of(model), folder / "expected.pt")


def train_with_trainer(folder, lora=None):
    """ZeRO-3 without gathering the weights, so that its checkpoint-2 has only the ranks' files."""
    parts.begin(folder, "llama_tied")
    config = _config(3, BF16) | {"gradient_accumulation_steps": "auto"}
    arguments = transformers.TrainingArguments(
        folder / "run",
        deepspeed=config,
        bf16=True,
        per_device_train_batch_size=2,
        learning_rate=0.01,
        max_steps=2,
        save_steps=2,
        optim="adamw_torch",
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    model = plain_model(folder / "base", torch.bfloat16)
    rows = [{key: value[0] for key, value in parts.batch(step).items()} for step in range(8)]
    trainer = transformers.Trainer(
        peft.get_peft_model(model, lora) if lora else model,
        arguments,
        train_dataset=rows,
        processing_class=transformers.AutoTokenizer.from_pretrained(folder / "base"),
    )
    trainer.train()
    trainer.deepspeed.destroy()
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    dist.barrier()
    if dist.get_rank() == 0 and lora:
        _save_peft_logits(folder, "llama_tied", lora, folder / "run/checkpoint-2")
    elif dist.get_rank() == 0:
        expected = get_fp32_state_dict_from_zero_checkpoint(folder / "run/checkpoint-2")
        torch.save(expected, folder / "expected.pt")


def save_model_parallel(root):
    """Last, since each leaves its process groups behind in DeepSpeed's globals."""

    def save(kind, model, groups=None, **config):
        optimizer = torch.optim.AdamW(groups or model.parameters())
        engine, *_ = deepspeed.initialize(
            model=model, optimizer=optimizer, config=_config(1, config)
        )
        engine.save_checkpoint(root / kind / "run")

    mixture = torch.nn.Sequential(MoE(4, torch.nn.Linear(4, 4), num_experts=2, ep_size=2))
    everything = {"params": list(mixture.parameters()), "name": "all"}
    save("expert", mixture, split_params_into_different_moe_groups_for_optimizer(everything))
    layers = [torch.nn.Linear(4, 4) for _ in range(4)]
    save("pipeline", deepspeed.PipelineModule(layers, 2, loss_fn=torch.nn.MSELoss()))
    deepspeed.utils.groups.mpu = None
    model = deepspeed.tp_model_init(random_model("llama"), 2, torch.float32)
    save("tensor", model, tensor_parallel={"autotp_size": 2})
