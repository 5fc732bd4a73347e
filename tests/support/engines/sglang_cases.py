"""The plugins' cases with SGLang's arguments, and those that only SGLang has."""

import json

import shardprep
from support.engine_kinds import SIZES, quantize_for_engines
from support.engines import plugin_cases
from support.engines.plugin_cases import DP, EP, PP, TP, PluginCases
from support.models import read_tensors, write_checkpoint
from support.processes import TESTS

ARRANGEMENTS = {
    TP: ["--tp-size", "2"],
    PP: ["--pp-size", "2"],
    EP: ["--tp-size", "2", "--ep-size", "2"],
    DP: ["--tp-size", "2", "--attn-dp-size", "2"],
}

# SGLang's default loader can't load these from the original: it has no BLOOM, its OPT and
# Falcon-H1 have no stages, and its gpt-oss has whole experts only in MXFP4.
_NOT_IN_SGLANG = {("bloom", TP), ("bloom", PP), ("opt", PP), ("falcon_h1", PP), ("gpt_oss", EP)}


class SglangCases(PluginCases):
    packed_types = "llama mistral qwen2 qwen3 gemma2 gemma3_text glm4 granite phi3 qwen3_moe"
    packed_sizes = SIZES | {"num_key_value_heads": 4}  # its kernels take whole tiles

    def add(self, name, original, arrangements=(TP,), ours=None, **more):
        ours = ours or self.split(original)
        for ranks in arrangements:
            if (name, ranks) in _NOT_IN_SGLANG:
                continue
            case = {"name": name, "original": original, "ours": ours, "ranks": ranks}
            arguments = [*ARRANGEMENTS[ranks], *more.get("arguments", ())]
            arguments += ["--disable-radix-cache"]  # for hybrid models, it needs a GPU
            arguments += ["--dtype", "float16"] if "AWQ" in name else []
            self.cases.append(case | more | {"arguments": arguments})
        return ours

    def _add_own_codes(self):
        dense, mixture = (self.model(name, **self.packed_sizes) for name in ("qwen2", "qwen3_moe"))
        self.add_packed("qwen2", dense, "int8", [TP, PP])
        shards = self.add_packed("qwen2", dense, "fp8")
        self.add_packed("qwen3_moe", mixture, "int8", [TP, EP])
        self.add_packed("qwen3_moe", mixture, "fp8", floats=[".experts."])
        self.add("fp8 shards, with no GPU", floats := self._merged(shards), ours=shards)
        says = {"on_a_gpu": True, "must_say": "can't update weights that it has repacked"}
        self.add("fp8 shards, updated", floats, ours=shards, to=floats, **says)

    def _add_draft(self):
        layer = {"edit": plugin_cases._with_prediction_layer, "num_nextn_predict_layers": 1}
        source = self.model("glm4_moe", **layer)
        shards = self.add("glm4_moe's prediction layer", source, [TP, EP, DP], how="draft")
        self.add("a draft with its own embedding", source, ours=shards, how="last stage's draft")

    def _add_other_sources(self):
        llama, deepseek = self.model("llama"), self.model("deepseek_v3")
        shards = self.add("llama, as float32", llama, arguments=["--dtype", "float32"])
        self.add("deepseek_v3, on its threads", deepseek, how="threads")
        mistral = self.model("mistral")
        bare = {n[6:]: t for n, t in read_tensors(mistral).items() if n.startswith("model.")}
        headless = write_checkpoint(
            next(self._folders), mistral, bare, architectures=["MistralModel"]
        )
        self.add("mistral, with no head", headless)
        self.add("llama, never split", llama, ours=llama, how="untouched")
        own = shardprep.split(llama, 2, next(self._folders), layout="sglang")
        settings = ["--config", own / "sglang.yaml"]
        self.add("llama, in SGLang's layout", llama, ours=own, more=settings, how="untouched")
        side_files = shardprep.pull(shards, next(self._folders), weights=False)
        extra = ["--model-loader-extra-config", json.dumps({"url": str(shards)})]
        self.add("llama, with its weights elsewhere", llama, ours=side_files, more=extra)
        other = self._flipped(llama)
        for name, update in ("shards", self.split(other)), ("a checkpoint", other):
            self.add(f"llama, updated from {name}", other, ours=side_files, more=extra, to=update)
        self.add("llama, updated from its URL", llama, ours=side_files, more=extra, to=side_files)
        for sample in ("format-1", "format-2/falcon_h1"):
            old = TESTS / "released" / sample
            self.add(sample, shardprep.merge(old, next(self._folders)), ours=old)
        self._add_headers()

    def _add_headers(self):
        """What SGLang would read at the top of the folder."""
        llama4 = self.model("llama4", edit=dict)  # with no index, it would be built without a tower
        index = {"weight_map": dict.fromkeys(read_tensors(llama4), "model.safetensors")}
        (llama4 / "model.safetensors.index.json").write_text(json.dumps(index))
        self.add("llama4, with its tower", llama4, arguments=["--enable-multimodal"], how="padded")
        mixture = self.model("qwen3_moe", **SIZES, moe_intermediate_size=256, num_key_value_heads=4)
        fp8 = quantize_for_engines(mixture, next(self._folders), "FP8 by block")
        self.add("the headers of FP8 experts", fp8, how="headers")
        side_files = shardprep.pull(self.split(fp8), next(self._folders), weights=False)
        self.add("the same, with no weights there", fp8, ours=side_files, how="headers")

    def _add_reading_ahead(self):
        """Only vLLM's plugin does it."""

    def _add_controls(self):
        """SGLang's default loader doesn't look for missing tensors in a Llama."""
        super()._add_controls()
        self.cases = [c for c in self.cases if c.get("must_say") != "were not initialized"]
        llama, deepseek = self.model("llama"), self.model("deepseek_v3")
        says = {"must_say": "is damaged"}
        damaged = self._damaged(deepseek)
        self.add(
            "deepseek_v3, a flipped bit, on threads", deepseek, ours=damaged, how="threads", **says
        )
        says = {"must_say": "Rolled back to original weights"}
        self.add("llama, updated from a flipped bit", llama, to=self._damaged(llama), **says)

    def _flipped(self, original):
        tensors = {name: tensor.flip(0) for name, tensor in read_tensors(original).items()}
        return write_checkpoint(next(self._folders), original, tensors)

    def _damaged(self, original):
        for path in (shards := self.split(original)).glob("rank-*/part-*.safetensors"):
            data = bytearray(path.read_bytes())
            data[len(data) // 2] ^= 1
            path.write_bytes(data)
        return shards
