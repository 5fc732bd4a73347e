"""Tiny checkpoints and their default shards, for the engines' own `load_weights` to cut again."""

import json
import shutil
from contextlib import redirect_stderr, suppress
from io import StringIO
from types import MappingProxyType

import torch

import shardprep
from shardprep.launch.eight_bits import VLLM
from support.engine_kinds import ENGINE_KINDS, SIZES, quantize_for_engines
from support.engines.cases import Cases, give_own_head
from support.engines.shrinking import TooLarge, write_shrunk
from support.models import read_tensors, write_checkpoint
from support.processes import TESTS
from support.quantized import quantize
from support.tiny_configs import TINY_CONFIGS

ARRANGEMENTS = {
    "tp=2": ["-tp", "2"],
    "pp=2": ["-pp", "2"],
    "tp=2 with whole experts": ["-tp", "2", "--enable-expert-parallel"],
    "dp=2": ["-dp", "2", "--distributed-executor-backend", "external_launcher"],
}
TP, PP, EP, DP = ARRANGEMENTS
# The last three are reshaped or joined before they are cut, or transformed after they are copied.
_DENSE = "llama llama_tied qwen2 qwen3 gemma2 gemma3 phi3 opt bloom gpt_neox falcon_h1"
_MIXTURES = "mixtral qwen3_moe glm4_moe deepseek_v3 gpt_oss"
_CHANGES = {"glm4_moe": {"first_k_dense_replace": 0}}  # vLLM wants experts in every stage
_PACKED = """llama mistral ministral3 qwen2 qwen3 gemma gemma2 gemma3_text gemma3 phi3 olmo2 olmo3
granite starcoder2 cohere cohere2 glm4 exaone4 nemotron opt falcon40 mixtral qwen2_moe qwen3_moe
glm4_moe gpt_oss deepseek_v3 llama4_text"""
_UNPACKED = ["--model-loader-extra-config", '{"packed": false}']
_MTP = json.dumps({"method": "mtp", "num_speculative_tokens": 1})
_DRAFTING = {"arguments": ["--speculative-config", _MTP], "how": "draft"}


class PluginCases(Cases):
    packed_types, packed_sizes = _PACKED, MappingProxyType({})

    def add_all(self, only):
        for name in only or f"{_DENSE} {_MIXTURES}".split():
            arrangements = [TP, PP, EP, DP] if name in _MIXTURES.split() else [TP, PP]
            self.add(name, self.model(name, **_CHANGES.get(name, {})), arrangements)
        if not only:
            self._add_encodings()
            self._add_compressed()
            self._add_own_codes()
            self._add_draft()
            self._add_other_sources()
            self._add_reading_ahead()
        self._add_controls()
        return self.cases

    def add_published(self, configs):
        """Each folder in `configs` has a published config.json, and any hf_quant_config.json."""
        for config in sorted(configs.glob("*/config.json")):
            name, original = config.parent.name, next(self._folders)
            try:
                predicts = write_shrunk(config.parent, original)
            except TooLarge as error:
                print(f"  {name}: left. {error}")
                continue
            is_mixture = any(".experts." in key for key in read_tensors(original))
            arrangements = [TP, PP, EP, DP] if is_mixture else [TP, PP]
            more = ["--max-model-len", "1024"]
            ours = self.add(name, original, arrangements, may_be_left=True, arguments=more)
            if predicts:
                draft = _DRAFTING | {"arguments": [*more, *_DRAFTING["arguments"]]}
                self.add(f"{name}'s draft", original, ours=ours, may_be_left=True, **draft)
        return self.cases

    def add(self, name, original, arrangements=(TP,), ours=None, **more):
        ours = ours or self.split(original)
        for ranks in arrangements:
            case = {"name": name, "original": original, "ours": ours, "ranks": ranks}
            arguments = [*ARRANGEMENTS[ranks], *more.get("arguments", ())]
            self.cases.append(case | more | {"arguments": arguments})
        return ours

    def split(self, original, quantize=None, most=4, **options):
        tp = min(most, shardprep.plan(original, gpus=1, gpu_memory="8GB")["largest_tp"])
        with redirect_stderr(StringIO()):  # the warning that there is no tokenizer
            options |= {"quantize": quantize, "max_part_size": "400kB"}
            return shardprep.split(original, tp, next(self._folders), **options)

    def add_packed_classes(self, only, configs=None):
        """The codes of `--quantize` in each class, against what that class makes of floats."""
        for name in () if configs else only or self.packed_types.split():
            self._add_values(name, self.model(name, **self.packed_sizes, **_CHANGES.get(name, {})))
        published = sorted(configs.glob("*/config.json")) if configs else ()
        by_class = {json.loads(path.read_text())["architectures"][0]: path for path in published}
        for name, path in by_class.items():
            with suppress(TooLarge):
                if (not only or name in only) and name in VLLM.classes:
                    write_shrunk(path.parent, source := next(self._folders))
                    self._add_values(name, source, arguments=["--max-model-len", "1024"])
        return self.cases

    def _add_values(self, name, source, **more):
        more |= {"how": "values", "on_a_gpu": True, "may_be_left": True, "own": _UNPACKED}
        for kind in ("int8", "fp8"):
            shards = self.split(source, kind)
            self.add(f"{name}, --quantize {kind}", shards, ours=shards, **more)

    def _merged(self, shards):
        with redirect_stderr(StringIO()):  # the note that it dequantizes
            return shardprep.merge(shards, next(self._folders))

    def add_packed(self, name, source, kind, arrangements=(TP,), floats=(), **more):
        """Against an ordinary compressed-tensors checkpoint with the same codes and scales."""
        options = more.pop("options", {})
        compress = {"source": source, "whole": self.split(source, kind, 1), "floats": floats}
        name, shards = f"{name}, --quantize {kind}", self.split(source, kind, **options)
        more |= {"compress": compress, "on_a_gpu": True}
        return self.add(name, next(self._folders), arrangements, shards, **more)

    def _add_own_codes(self):
        dense, mixture = (
            self.model("qwen2", **SIZES, num_key_value_heads=4),
            self.model("qwen3_moe"),
        )
        for kind in ("int8", "fp8"):
            shards = self.add_packed("qwen2", dense, kind, [TP, PP])
            self.add_packed("qwen2, repacked and reloaded", dense, kind, how="repacked")
            self.add_packed("qwen3_moe", mixture, kind, [TP, EP])
        for how in ("floats for linears", "floats for experts"):
            says = {"how": how, "must_say": "can't take other weights"}
            self.add_packed(f"qwen3_moe, given {how}", mixture, "fp8", **says)
        self.add_packed("qwen3_moe, reloaded", mixture, "int8", how="reload")
        self.add_packed("qwen3_moe, compressed", mixture, "int8", options={"compress": True})
        padded = {"floats": [".q_proj.", ".k_proj.", ".v_proj."], "how": "repacked"}
        self.add_packed(
            "qwen2, whose biases would be padded", self.model("qwen2"), "int8", **padded
        )
        odd = self.model("qwen3_moe", hidden_size=192)
        self.add_packed("qwen3_moe, whose experts fit no kernel", odd, "int8", floats=[".experts."])
        floats = self._merged(shards)
        self.add("fp8 shards, with no GPU", floats, ours=shards)
        self.add("fp8 shards, unpacked", floats, ours=shards, more=_UNPACKED, on_a_gpu=True)
        wide = {"arguments": ["--dtype", "float32"], "on_a_gpu": True}
        self.add("fp8 shards, as float32", floats, ours=shards, **wide)
        source = self.model("glm4_moe", edit=_with_prediction_layer, num_nextn_predict_layers=1)
        drafts = self.split(source, "int8")
        self.add("an int8 draft", self._merged(drafts), ours=drafts, on_a_gpu=True, **_DRAFTING)
        says = {"how": "values", "on_a_gpu": True, "must_say": "has other values"}
        self.add("fp8 shards, against unrounded floats", dense, ours=shards, **says)

    def _add_encodings(self):
        dense = self.model("llama", **SIZES, num_key_value_heads=4)
        for kind in ENGINE_KINDS:
            self.add(f"llama, {kind}", quantize_for_engines(dense, next(self._folders), kind))
        self.add("llama, compressed 4 bits", quantize(dense, next(self._folders), "ct w4a16")[0])
        for kind in ("AWQ", "GPTQ"):  # their settings don't say which layers were left out
            source = quantize_for_engines(dense, next(self._folders), kind, pattern=r"attn.*weight")
            self.add(f"llama, {kind} in attention only", source)
        mixture = self.model("qwen3_moe", **SIZES, moe_intermediate_size=256, num_key_value_heads=4)
        for kind in ("FP8 by block", "compressed FP8 by channel"):
            source = quantize_for_engines(mixture, next(self._folders), kind)
            self.add(f"qwen3_moe, {kind}", source, [TP, PP, EP])

    def _add_compressed(self):
        source = self.model("qwen3_moe")
        self.add("qwen3_moe, --compress", source, [TP, PP, EP], self.split(source, compress=True))

    def _add_draft(self):
        source = self.model("glm4_moe", edit=_with_prediction_layer, num_nextn_predict_layers=1)
        self.add("glm4_moe's prediction layer", source, [TP, EP], **_DRAFTING)

    def _add_other_sources(self):
        llama = self.model("llama")
        self.add("llama, never split", llama, [TP, PP], ours=llama)
        self.add("llama, tied in name only", self.model("llama_tied", edit=give_own_head))
        half = self.model("llama", torch.float16)
        self.add("llama, whose config has no dtype", write_checkpoint(half, half, None, dtype=None))
        shards = self.add("llama, as float32", llama, arguments=["--dtype", "float32"])
        self.add("llama, reloaded", llama, ours=shards, how="reload")
        side_files = shardprep.pull(shards, next(self._folders), weights=False)
        extra = ["--model-loader-extra-config", json.dumps({"url": str(shards)})]
        self.add("llama, with its weights elsewhere", llama, ours=side_files, more=extra)
        for sample in ("format-1", "format-2/falcon_h1"):
            old = TESTS / "released" / sample
            self.add(sample, shardprep.merge(old, next(self._folders)), ours=old)

    def _add_reading_ahead(self):
        """Only files that a rank is sure to need whole are read before its model asks."""
        source = self.model("glm4_moe", edit=_with_prediction_layer, num_nextn_predict_layers=1)
        shards = self.add("glm4_moe, read ahead", source, reads_ahead=True)
        self.add("glm4_moe, not read ahead", source, [EP, DP], shards, reads_ahead=False)
        self.add("its draft, not read ahead", source, ours=shards, reads_ahead=False, **_DRAFTING)
        llama = self.model("llama")
        self.add("llama, not read ahead", llama, [PP], reads_ahead=False)
        self.add("llama for tp=3", llama, ours=self.split(llama, most=3), reads_ahead=False)
        text_only = {"arguments": ["--language-model-only"], "reads_ahead": False}
        self.add("gemma3 without its tower", self.model("gemma3"), **text_only)

    def _add_controls(self):
        llama = self.model("llama")
        other = {name: tensor.flip(0) for name, tensor in read_tensors(llama).items()}
        ours = self.split(write_checkpoint(next(self._folders), llama, other))
        self.add("llama, with other weights", llama, ours=ours, must_say="differs")
        damaged = shutil.copytree(self.split(llama), next(self._folders))
        for path in damaged.glob("rank-*/part-00000.safetensors"):
            data = bytearray(path.read_bytes())
            data[len(data) // 2] ^= 1
            path.write_bytes(data)
        self.add("llama, with a flipped bit", llama, ours=damaged, must_say="is damaged")
        short = {name: tensor for name, tensor in other.items() if name != "model.norm.weight"}
        ours = write_checkpoint(next(self._folders), llama, short)
        self.add("llama, without a norm", llama, ours=ours, must_say="were not initialized")


def _with_prediction_layer(tensors):
    depth = TINY_CONFIGS["glm4_moe"]["num_hidden_layers"]
    last, new = f"model.layers.{depth - 1}.", f"model.layers.{depth}."
    tokens, hidden = tensors["lm_head.weight"].shape
    shapes = dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), (hidden,))
    shapes |= dict.fromkeys(("embed_tokens", "shared_head.head"), (tokens, hidden))
    shapes |= {"eh_proj": (hidden, 2 * hidden)}
    own = {f"{new}{name}.weight": torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    twins = {n.replace(last, new): t.flip(0) for n, t in tensors.items() if n.startswith(last)}
    return tensors | own | twins
