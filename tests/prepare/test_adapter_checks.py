"""An adapter's config against its tensors, its base, and the adapters that are merged already."""

import dataclasses
import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import shardprep
from support.models import logits_of, plain_model, relative_error

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
WEIGHTS = "adapter_model.safetensors"


def train(base, folder, seed=0, **options):
    """Returns the trained model's logits."""
    torch.manual_seed(seed)
    options = {"r": 2, "lora_alpha": 12, "target_modules": ["q_proj", "v_proj"]} | options
    model = peft.get_peft_model(plain_model(base), peft.LoraConfig(**options)).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.add_(torch.randn_like(parameter), alpha=0.05)
    model.save_pretrained(folder)
    return logits_of(model)


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, change):
    tensors = {key: change(key, t.clone()) for key, t in load_file(folder / WEIGHTS).items()}
    save_file({k: t.contiguous() for k, t in tensors.items() if t is not None}, folder / WEIGHTS)


def merged_logits(base, adapter, tmp_path):
    shards = shardprep.split(base, 2, tmp_path / "shards", adapter=adapter)
    return logits_of(plain_model(shardprep.merge(shards, tmp_path / "merged")))


def refusal(base, adapter, tmp_path):
    with pytest.raises(shardprep.ShardprepError) as refused:
        shardprep.split(base, 2, tmp_path / "refused", adapter=adapter)
    assert not (tmp_path / "refused").exists()
    return str(refused.value)


@pytest.mark.parametrize(
    ("options", "changes"),
    [
        ({}, {"target_modules": ["q_proj"]}),
        ({}, {"target_modules": r".*\.1\..*v_proj"}),
        ({}, {"layers_to_transform": [0]}),
        ({}, {"layers_to_transform": 1, "layers_pattern": "layers"}),
        ({}, {"exclude_modules": ["0.self_attn.q_proj"]}),
        ({}, {"exclude_modules": ".*v_proj"}),
        ({"lora_bias": True}, {"lora_bias": False}),
        ({"bias": "lora_only"}, {"target_modules": ["q_proj"]}),
        ({"target_modules": ["q_proj", "lm_head"]}, {"target_modules": ["q_proj"]}),
    ],
)
def test_tensors_that_the_config_does_not_target(options, changes, tiny, tmp_path, capsys):
    base, adapter = tiny("qwen2"), tmp_path / "lora"
    trained = train(base, adapter, **options)
    edit_config(adapter, **changes)
    expected = logits_of(peft.PeftModel.from_pretrained(plain_model(base), adapter))
    assert relative_error(trained, expected) > 0.005
    assert relative_error(merged_logits(base, adapter, tmp_path), expected) < 1e-5
    assert "does not target" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {}),
        ("llama", {"target_modules": r"model\.layers\.\d+\.mlp\.up_proj"}),
        ("llama", {"layers_to_transform": [0], "modules_to_save": ["input_layernorm"]}),
        ("mixtral", {"target_modules": [], "target_parameters": EXPERTS}),
    ],
)
def test_the_adapter_of_a_shallower_base(name, options, tiny, tmp_path):
    train(tiny(name, num_hidden_layers=2), tmp_path / "lora", **options)
    message = refusal(tiny(name, num_hidden_layers=4), tmp_path / "lora", tmp_path)
    assert "layers.2." in message and "the base it was trained on" in message


@pytest.mark.parametrize(
    ("options", "lost", "words"),
    [
        ({}, "v_proj", "v_proj"),
        ({}, "lora_", "no LoRA factors"),
        ({"lora_bias": True}, "lora_B.bias", "lora_bias"),
        ({"modules_to_save": ["lm_head"]}, "lm_head", "lm_head"),
        ({"trainable_token_indices": [3]}, "trainable_tokens", "trainable_token_indices"),
    ],
)
def test_tensors_that_the_config_calls_for(options, lost, words, tiny, tmp_path):
    train(tiny("qwen2"), adapter := tmp_path / "lora", bias="all", **options)
    edit_tensors(adapter, lambda key, tensor: None if lost in key else tensor)
    assert words in refusal(tiny("qwen2"), adapter, tmp_path)


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_values_that_are_not_finite(value, tiny, tmp_path):
    options = {"use_dora": True, "bias": "all", "modules_to_save": ["lm_head"]}
    train(tiny("qwen2"), tmp_path / "lora", trainable_token_indices=[3], **options)
    for part in ("lora_A", "lora_B", "magnitude", "k_proj.bias", "lm_head", "embed_tokens"):
        adapter = shutil.copytree(tmp_path / "lora", tmp_path / part)

        def spoil(key, tensor, part=part):
            tensor.view(-1)[-1] = value if part in key else 1
            return tensor.bfloat16()

        edit_tensors(adapter, spoil)
        assert part in refusal(tiny("qwen2"), adapter, tmp_path).partition("an infinity in")[2]


def test_a_flipped_bit_in_an_adapters_bin_file(tiny, tmp_path):
    train(tiny("llama"), adapter := tmp_path / "lora")
    tensors = {key: tensor.clone() for key, tensor in load_file(adapter / WEIGHTS).items()}
    (adapter / WEIGHTS).unlink()
    torch.save(tensors, path := adapter / "adapter_model.bin")
    data = bytearray(path.read_bytes())
    data[data.index(tensors[min(tensors)].numpy().tobytes())] ^= 1
    path.write_bytes(data)
    assert "CRC" in refusal(tiny("llama"), adapter, tmp_path)


def unsloths(down, gate_up, **more):
    orders = {"down_proj": {"lora_B_layout": down}, "gate_up_proj": {"lora_B_layout": gate_up}}
    detail = {"lora_A_layout": "grouped_by_expert", "parameters": orders}
    return {"unsloth_fused_expert_lora": detail, **more}


OURS, PEFTS, SIGNED = "grouped_by_expert", "rank_major", {"unsloth_fixed": True}


@pytest.mark.parametrize(
    ("name", "keys", "regrouped"),
    [
        ("qwen3_moe", {"auto_mapping": SIGNED}, "experts."),
        ("gpt_oss", {"auto_mapping": SIGNED}, "experts."),
        ("olmoe", {"auto_mapping": SIGNED}, None),
        ("qwen3_moe", unsloths(PEFTS, PEFTS, lora_B_layout=PEFTS, auto_mapping=SIGNED), None),
        ("qwen3_moe", {"auto_mapping": unsloths(PEFTS, PEFTS) | SIGNED}, None),
        ("qwen3_moe", unsloths(OURS, PEFTS, unsloth_training_method="lora"), "experts.lora_B"),
        ("qwen3_moe", {"lora_B_layout": OURS}, "experts."),
    ],
)
def test_unsloths_stacked_experts(name, keys, regrouped, tiny, tmp_path):
    expected = train(tiny(name), adapter := tmp_path / "lora", target_parameters=EXPERTS)
    edit_config(adapter, **keys)

    def regroup(key, tensor):
        if not (regrouped and regrouped in key and "lora_B" in key):
            return tensor
        tensor = tensor.unflatten(1, (2, -1)).transpose(1, 2)
        return tensor if "lora_B_layout" in keys else tensor.flatten(1)  # the latest keep 3 axes

    edit_tensors(adapter, regroup)
    assert relative_error(merged_logits(tiny(name), adapter, tmp_path), expected) < 1e-5


def test_an_order_of_unsloths_that_is_not_known(tiny, tmp_path):
    train(tiny("qwen3_moe"), adapter := tmp_path / "lora", target_parameters=EXPERTS)
    edit_config(adapter, **unsloths("mixed", PEFTS))
    assert "lora_B_layout" in refusal(tiny("qwen3_moe"), adapter, tmp_path)


def test_an_unused_adapter_beside_the_weights(tiny, tmp_path, capsys):
    run = shutil.copytree(tiny("llama"), tmp_path / "run")
    train(run, adapter := run / "lora_adapter")
    shardprep.split(run, 2, tmp_path / "base")
    assert f"--adapter {adapter}" in capsys.readouterr().err
    shardprep.split(run, 2, tmp_path / "trained", adapter=adapter)
    assert "Note" not in capsys.readouterr().err
    edit_config(adapter, lora_alpha=0)
    assert "lora_alpha 0" in refusal(run, adapter, tmp_path)


def test_an_adapter_that_is_merged_already(tiny, tmp_path):
    train(tiny("llama"), first := tmp_path / "one/lora")
    train(tiny("llama"), namesake := tmp_path / "two/lora", seed=1)
    shards = shardprep.split(tiny("llama"), 2, tmp_path / "shards", adapter=first)
    shards = shardprep.split(shards, 3, tmp_path / "both", adapter=namesake)
    copy = shutil.copytree(first, tmp_path / "copy")
    torch.save(load_file(copy / WEIGHTS), copy / "adapter_model.bin")
    (copy / WEIGHTS).unlink()
    edit_config(copy, lora_dropout=0.1)
    assert "merged already, as lora" in refusal(shards, copy, tmp_path)
    assert "merged already" in refusal(tiny("llama"), [first, copy], tmp_path)


@pytest.mark.parametrize(
    ("named", "is_other"),
    [
        ("org/Model-Instruct", True),
        ("org/Model", False),
        ("/data/model/", False),
        ("/cache/hub/models--org--Model/snapshots/abc", False),
        (None, False),
    ],
)
def test_a_config_that_names_another_base(named, is_other, tiny, tmp_path, capsys):
    base = shutil.copytree(tiny("llama"), tmp_path / "Model")
    train(base, tmp_path / "lora")
    edit_config(tmp_path / "lora", base_model_name_or_path=named)
    shardprep.split(base, 2, tmp_path / "shards", adapter=tmp_path / "lora")
    said = capsys.readouterr().err
    assert (f"trained on {named}, and is merged into Model" in said) == is_other == ("Note" in said)


REFUSED = {
    **dict.fromkeys(("arrow_config", "kasa_config", "monteclora_config", "velora_config"), "{}"),
    **{"use_bdlora": "{}", "megatron_config": '{"a": 1}', "layer_replication": "[[0, 1]]"},
    **{"use_qalora": "true", "alora_invocation_tokens": "[3]"},
}


def test_each_of_pefts_keys_is_understood_or_refused(tiny, tmp_path):
    from shardprep.prepare.adapter import settings

    keys = {field.name for field in dataclasses.fields(peft.LoraConfig)}
    assert keys - settings._UNDERSTOOD - settings._HARMLESS_VALUES.keys() == REFUSED.keys()
    train(tiny("llama"), tmp_path / "lora")
    for key, value in [*REFUSED.items(), ("a_future_scale", "0")]:
        adapter = shutil.copytree(tmp_path / "lora", tmp_path / key)
        edit_config(adapter, **{key: json.loads(value)})
        assert f"sets {key}=" in refusal(tiny("llama"), adapter, tmp_path)


@pytest.mark.parametrize("start", ["gaussian", "orthogonal", "mica", "nora"])
def test_initialisations_that_leave_the_base_alone(start, tiny, tmp_path):
    expected = train(tiny("llama"), tmp_path / "lora", init_lora_weights=start)
    assert (
        relative_error(merged_logits(tiny("llama"), tmp_path / "lora", tmp_path), expected) < 1e-5
    )
