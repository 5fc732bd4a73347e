"""A reader of some layers or some experts must find them in one run of the plan."""

import json
import re
from itertools import groupby

import pytest
import torch

import shardprep
from shardprep import families
from shardprep.geometry.axes import shape_of
from shardprep.prepare.matching import Described, match
from support.models import read_tensors
from support.quantized import quantize
from support.tiny_configs import TINY_CONFIGS

DEPTHS = ("depth", "num_hidden_layers")


def assert_in_order(names):
    """Under each list of modules, every number comes once and after the smaller ones."""
    numbers = {}
    for position, name in enumerate(names):
        for found in re.finditer(r"(?:^|\.)(?:layers?|blocks?|h|experts|resblocks)\.(\d+)\.", name):
            numbers.setdefault(name[: found.start(1)], []).append((int(found[1]), position))
    assert numbers
    for modules, places in numbers.items():
        assert places == sorted(places), modules
        for _, run in groupby(places, lambda place: place[0]):
            positions = [position for _, position in run]
            assert positions[-1] - positions[0] + 1 == len(positions), modules


def test_every_type():
    for values in TINY_CONFIGS.values():
        if vision := values.get("vision_config"):
            values = values | {"vision_config": vision | {k: 11 for k in DEPTHS if k in vision}}
        families.vet(blueprint := families.describe(values), values)
        stored = {
            name: Described("F32", shape, None) for name, shape in blueprint.copy_shapes.items()
        }
        for name, weight in blueprint.weights.items():
            stored[name] = Described(
                "I64" if weight.holds_indices else "F32", shape_of(weight.axes), None
            )
        assert_in_order(match(blueprint, dict(sorted(stored.items())), ""))


@pytest.mark.parametrize("kind", ["fp8 tensor", "modelopt nvfp4"])
def test_with_scales_of_the_cache_and_a_prediction_layer(kind, tiny, tmp_path):
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "moe_intermediate_size": 16,
        "head_dim": 16,
    }
    like = tiny("glm4_moe", n_routed_experts=12, n_group=1, topk_group=1, **sizes)
    tensors = read_tensors(like)
    tensors |= {n.replace("s.1.", "s.2.", 1): t for n, t in tensors.items() if "layers.1." in n}
    tensors |= {f"model.layers.{i}.self_attn.k_scale": torch.ones(()) for i in range(3)}
    shards = shardprep.split(
        quantize(like, tmp_path, kind, tensors=tensors)[0], 2, tmp_path / "out"
    )
    names = json.loads((shards / "shardprep.json").read_text())["tensors"]
    assert sum(name.endswith("k_scale") for name in names) == 3
    assert_in_order(names)
