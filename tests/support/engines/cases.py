"""Tiny checkpoints and their shards, for every row of an engine's table."""

import shutil
import tempfile
from contextlib import redirect_stderr, suppress
from io import StringIO
from itertools import count

import torch

import shardprep
from shardprep.layouts import SHARD_LAYOUTS
from support.engine_kinds import ENGINE_KINDS, SIZES, quantize_for_engines
from support.models import make_config, random_model, read_tensors, write_checkpoint
from support.tiny_configs import TINY_CONFIGS

_SWITCHES = "tie_word_embeddings attention_bias mlp_bias qkv_bias use_bias use_qk_norm"
_YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 64}
_TOWER = TINY_CONFIGS["gemma3"]["vision_config"] | {"vision_use_head": False}
# As the published models have it. The engines can't load them otherwise.
_AS_PUBLISHED = {"deepseek_v3": {"rope_parameters": _YARN}, "gemma3": {"vision_config": _TOWER}}
_IN_BLOCKS = {
    "moe_intermediate_size": 256,
    "q_lora_rank": 128,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 64,
    "v_head_dim": 64,
}


class Cases:
    def __init__(self, engine, work):
        self._layout, self.cases = SHARD_LAYOUTS[engine.layout], []
        self._is_newest = not engine.version
        self._folders = (work / str(number) for number in count())

    def add_all(self, only):
        for family in only or self._layout.models:
            self.add(family, self.model(family))
            if changes := self._other_options(family):
                self.add(f"{family}, other {', '.join(changes)}", self.model(family, **changes))
            if self._layout.models[family].quantized:
                self._add_quantized(family)
        if not only:
            self._add_edges()
        self._add_controls()
        return self.cases

    def _add_edges(self):
        self.add("deepseek_v3, no query latent", self.model("deepseek_v3", q_lora_rank=None))
        for family in ("qwen2_moe", "qwen3_moe") if self._layout.name == "vllm" else ():
            self.add(f"{family}, one dense layer", self.model(family, mlp_only_layers=[0]))
        self.add("llama, cast", self.model("llama", torch.float32), dtype="bfloat16")
        self.add("llama, tied in name only", tied := self.model("llama_tied", edit=give_own_head))
        write_checkpoint(tied, tied, None, tie_word_embeddings=False)  # as transformers reads it
        self.add("gpt_oss", self.model("gpt_oss"), tp=1)
        tokens = {"sglang": 509, "vllm": 570}[self._layout.name]  # only SGLang pads to fit the tp
        self.add("llama", self.model("llama_odd", vocab_size=tokens), tp=3)
        self.add("llama, 2 key/value heads", self.model("llama", num_key_value_heads=2), tp=4)
        self.add("qwen2, a rank with only padding", self.model("qwen2", vocab_size=70), tp=4)
        for family in ("mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss"):
            self.add(family, self.model(family), tp=4)

    def model(self, tiny, stored=torch.bfloat16, edit=None, **changes):
        folder, family = next(self._folders), TINY_CONFIGS[tiny]["model_type"]
        row = self._layout.models.get(family)
        changes = {**(row.config if row else {}), **_AS_PUBLISHED.get(family, {}), **changes}
        random_model(tiny, **changes).to(stored).save_pretrained(folder)
        tensors = (edit or _name_tower_as_published)(read_tensors(folder))
        # The newest release has another class for such an original, which cuts it otherwise.
        stand_in = (
            {"architectures": [row.built_as]} if row and row.built_as and self._is_newest else {}
        )
        return write_checkpoint(folder, folder, tensors, **stand_in)

    def add(self, name, original, tp=2, dtype=None):
        folder, layout = next(self._folders), self._layout.name
        with redirect_stderr(StringIO()):  # the warning that there is no tokenizer
            shardprep.split(original, tp, folder, layout=layout, dtype=dtype, max_part_size="400kB")
        config = ["--config", f"{folder}/{layout}.yaml"]  # which must be enough
        default = ["--load-format", "auto", "--model-loader-extra-config", "{}"]
        default += ["--dtype", dtype] if dtype else []
        arguments = {"sharded": [folder, *config], "original": [original, *config, *default]}
        self.cases.append({"name": name, "tp": tp, "folder": folder, **arguments})
        return folder

    def _add_quantized(self, family):
        sizes = {key: size for key, size in _IN_BLOCKS.items() if key in TINY_CONFIGS[family]}
        like = self.model(family, **SIZES, **sizes, num_key_value_heads=4)
        kinds = list(ENGINE_KINDS)
        if any(".experts." in name for name in read_tensors(like)):
            kinds = ["FP8 by block", "compressed FP8 by channel", "compressed FP8 by block"]
        for kind in kinds[:1] if family == "deepseek_v3" else kinds:
            self.add(f"{family}, {kind}", quantize_for_engines(like, next(self._folders), kind))
        if family == "qwen2":  # with biases
            like = self.model(family, **SIZES, num_key_value_heads=2)
            for kind in ("AWQ", "GPTQ", "FP8 by tensor, static", "compressed FP8 by channel"):
                source = quantize_for_engines(like, next(self._folders), kind)
                self.add(f"{family}, {kind}, 2 key/value heads", source, tp=4)

    def _other_options(self, family):
        """Every switch that the layout accepts the other way, and more ranks than key heads."""
        config, accepted = make_config(family), {}
        flips = {key: not getattr(config, key) for key in _SWITCHES.split() if hasattr(config, key)}
        if hasattr(config, "num_key_value_heads"):
            flips["num_key_value_heads"] = 1
        for key, value in flips.items():
            with tempfile.TemporaryDirectory() as folder, suppress(shardprep.ShardprepError):
                make_config(family, **{key: value}).save_pretrained(folder)
                shardprep.plan(folder, 2, gpus=2, gpu_memory="8GB", layout=self._layout.name)
                accepted[key] = value
        return accepted

    def _add_controls(self):
        folder = self.add("llama, with the first rank's files on both", self.model("llama"))
        for path in folder.glob("model-tp2-rank-0-*"):
            shutil.copy(path, folder / path.name.replace("rank-0", "rank-1"))
        self.cases[-1]["must_say"] = "differs"
        folder = self.add("llama, cut for tp=2 and started with no YAML file", self.model("llama"))
        alone = [folder, "--load-format", "sharded_state"]
        self.cases[-1] |= {"tp": 1, "sharded": alone, "original": alone}
        self.cases[-1]["must_say"] = "Could not find checkpoint files"


def _name_tower_as_published(tensors):
    return {k.replace("vision_tower.", "vision_tower.vision_model."): v for k, v in tensors.items()}


def give_own_head(tensors):
    return tensors | {"lm_head.weight": torch.randn_like(tensors["model.embed_tokens.weight"])}
