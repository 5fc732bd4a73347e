"""Towers, media in the input, and the stored processor."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import shardprep
from support.comparing import assert_right
from support.models import (
    assert_same_tensors,
    plain_model,
    prompts,
    read_tensors,
    relative_error,
    save_model,
    save_tokenizer,
)
from support.ranks import load_engine
from support.tiny.multimodal import MULTIMODAL, VISION
from support.tiny.sizes import IMAGE_TOKEN


@pytest.mark.parametrize("name", MULTIMODAL)
@torch.no_grad()
def test_the_prompts_media_change_the_logits(name, tiny):
    """Or the comparisons of ranks with transformers would say nothing of the towers."""
    model = plain_model(tiny(name))
    inputs = prompts(model.config)
    is_text = inputs["attention_mask"].bool() & (inputs["input_ids"] < IMAGE_TOKEN)
    logits = model(**inputs).logits[is_text]
    for key in {"pixel_values", *{"input_features"} & inputs.keys()}:
        other = model(**inputs | {key: inputs[key].flip(0)}).logits[is_text]
        assert relative_error(other, logits) > 1e-3, key


@pytest.mark.parametrize(
    ("vision", "changes"),
    [
        ({"model_type": "siglip_vision_model"}, {"vision_feature_select_strategy": "full"}),
        ({"model_type": "pixtral", "head_dim": 16}, {"vision_feature_select_strategy": "full"}),
        ({"model_type": "dinov2"}, {"vision_feature_layer": [0, 1]}),
    ],
    ids=lambda settings: settings.get("model_type", ""),
)
def test_llava_with_other_towers(vision, changes, tmp_path):
    vision = VISION | vision | {"patch_size": 8}
    source = save_model(tmp_path / "source", "llava", vision_config=vision, **changes)
    merged = shardprep.merge(shardprep.split(source, 2, tmp_path / "shards"), tmp_path / "merged")
    assert_same_tensors(plain_model(merged).state_dict(), plain_model(source).state_dict())


@pytest.mark.parametrize("absent", [("audio_config",), ("audio_config", "vision_config")])
def test_gemma4_with_fewer_towers(absent, ranks, tmp_path):
    source = save_model(tmp_path / "source", "gemma4", **dict.fromkeys(absent))
    assert_right(ranks(2), source, shards := shardprep.split(source, 2, tmp_path / "shards"))
    merged = shardprep.merge(shards, tmp_path / "merged")
    assert_same_tensors(read_tensors(merged), read_tensors(source))


@torch.no_grad()
def logits_from_embeddings(shards):
    """Without per_layer_inputs, transformers looks for each vector among this rank's tokens."""
    model = load_engine("load", shards).module
    ids = torch.arange(3, 20, device=model.device)[None]
    vectors = model.get_input_embeddings()(ids)
    with pytest.raises((RuntimeError, shardprep.ShardprepError)):
        model(inputs_embeds=vectors)
    per_layer = model.model.get_per_layer_inputs(ids, None)
    return model(inputs_embeds=vectors, per_layer_inputs=per_layer).logits.cpu()


@torch.no_grad()
def test_gemma4_from_embeddings(tiny, tiny_shards, ranks):
    expected = plain_model(tiny("gemma4_text"))(torch.arange(3, 20)[None]).logits
    for logits in ranks(2).run(logits_from_embeddings, tiny_shards("gemma4_text", 2)):
        assert relative_error(logits, expected) < 1e-5


def answer(model, processor):
    pixels = np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8)
    inputs = processor(images=[Image.fromarray(pixels)], text=["w5 w500 w6"], return_tensors="pt")
    assert inputs["input_ids"].tolist() == [[5, *[500] * 4, 6]]
    return model.generate(**inputs.to(model.device), max_new_tokens=4).tolist()


def rank_answer(shards):
    processor = shardprep.Shards(shards).processor(trust_remote_code=True)
    return answer(load_engine("load", shards).module, processor)


@pytest.fixture(scope="module")
def with_processor(tiny, tmp_path_factory):
    source = shutil.copytree(tiny("llava"), tmp_path_factory.mktemp("processor") / "source")
    save_tokenizer(source)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.add_special_tokens({"extra_special_tokens": ["w500"]})
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    processor = transformers.LlavaProcessor(
        images, tokenizer, 8, "default", image_token="w500", num_additional_image_tokens=1
    )
    processor.save_pretrained(source)
    return source, shardprep.split(source, 2, source.with_name("shards"))


def test_the_stored_processor(with_processor, ranks):
    source, shards = with_processor
    expected = answer(plain_model(source), transformers.AutoProcessor.from_pretrained(source))
    assert ranks(2).run(rank_answer, shards) == [expected] * 2


@pytest.mark.parametrize("code", [{"auto_map": {"AutoProcessor": "own.Processor"}}, {}])
def test_a_processors_own_code_is_never_run(code, with_processor, ranks, tmp_path):
    source = shutil.copytree(with_processor[0], tmp_path / "source")
    (source / "processor_config.json").write_text(json.dumps(code | {"processor_class": "Own"}))
    shards = shardprep.split(source, 2, tmp_path / "shards")
    (shards / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "never runs a checkpoint's code" in ranks(2).refusal(rank_answer, shards)
    assert not (tmp_path / "ran").exists()


def test_shards_with_no_processor(with_processor, ranks, tmp_path):
    source = shutil.copytree(with_processor[0], tmp_path / "source")
    (settings := source / "processor_config.json").rename(tmp_path / "aside")
    shards = shardprep.split(source, 2, tmp_path / "shards")
    assert "has no processor" in ranks(2).refusal(rank_answer, shards)
    (tmp_path / "aside").rename(settings)
    first, second = ranks(2).run(rank_answer, shardprep.split(source, 2, shards, force=True))
    assert first == second
