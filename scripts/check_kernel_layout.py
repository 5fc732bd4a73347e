"""Check `--layout kernel` against DeepSpeed itself, at tp=2. The ranks never import shardprep.

    python scripts/check_kernel_layout.py WORK [--format pt] [FAMILY ...]

It compares the tensors with those that `save_mp_checkpoint_path` writes. On a GPU it also runs the
snippet that `split` printed, and compares logits and tokens with plain transformers. BLOOM,
GPT-NeoX and the snippet need transformers 4.43.4.
"""

import argparse
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch
import transformers

COMMON = {"vocab_size": 512, "hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
CONFIGS = {
    "opt": {"ffn_dim": 1024, "word_embed_proj_dim": 256},
    "bloom": {},
    "gpt_neox": {"intermediate_size": 1024},
    "gptj": {"rotary_dim": 16},
}


def save_source(family, folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **COMMON, **CONFIGS[family], eos_token_id=2)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for tensor in model.parameters():
        noise = torch.randn_like(tensor)
        tensor.data = tensor.data + 0.1 * noise if tensor.ndim == 1 else 0.05 * noise
    model.half().save_pretrained(folder)


def load_plain(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).half().eval()


def start_deepspeed():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    gpus = torch.cuda.device_count()
    if not gpus:  # saving needs no kernel, but DeepSpeed asks for one
        from deepspeed.ops.transformer.inference.op_binding.base import BaseOp

        BaseOp.inference_module = object()
        type(deepspeed.get_accelerator()).is_fp16_supported = lambda self: True
    elif gpus == 1:  # NCCL and DeepSpeed's peer-to-peer path both need a GPU per rank
        from deepspeed.comm import custom_collective

        os.environ["LOCAL_RANK"] = "0"
        custom_collective._state["failed"] = True
    deepspeed.init_distributed("nccl" if gpus > 1 else "gloo")
    return deepspeed


def read_all(paths):
    from safetensors.torch import load_file

    loaders = {".pt": torch.load, ".safetensors": load_file}
    files = [loaders[path.suffix](path) for path in paths]
    return {k: v.cpu() for file in files for k, v in file.items() if not k.startswith("digest.")}


def compare_tensors(deepspeed, work):
    rank, saved = torch.distributed.get_rank(), work / "saved"
    deepspeed.module_inject.replace_module.container_g = None  # the last family's
    deepspeed.init_inference(
        load_plain(work / "source"),
        tensor_parallel={"tp_size": 2},
        dtype=torch.float16,
        replace_with_kernel_inject=True,
        save_mp_checkpoint_path=str(saved),
    )
    torch.distributed.barrier()
    theirs = read_all([saved / "non-tp.pt", *saved.glob(f"tp_{rank:02}_*.pt")])
    ours = read_all((work / "shards" / f"rank-{rank:02}").iterdir())
    assert ours.keys() == theirs.keys(), ours.keys() ^ theirs.keys()
    for name, tensor in theirs.items():
        assert torch.equal(ours[name].view(torch.int16), tensor.contiguous().view(torch.int16)), (
            name
        )
    return f"{len(theirs)} tensors equal"


@torch.no_grad()
def compare_outputs(work):
    script = {}
    exec((work / "snippet.py").read_text(), script)
    engine, plain = script["engine"], load_plain(work / "source").float().cuda()
    ids = torch.randint(4, 512, (1, 16), generator=torch.Generator().manual_seed(0)).cuda()
    expected = plain(ids).logits
    error = float((engine(ids).logits - expected).norm() / expected.norm())
    tokens = [m.generate(ids, max_new_tokens=8, do_sample=False).tolist() for m in (engine, plain)]
    assert error < 0.01 and tokens[0] == tokens[1], (error, tokens)
    return f"logits within {error:.4f}, same tokens"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--format", default="safetensors")
    parser.add_argument("families", nargs="*", default=list(CONFIGS))
    options = parser.parse_intermixed_args()
    if "RANK" in os.environ:
        deepspeed = start_deepspeed()
        for family in options.families:
            results = [compare_tensors(deepspeed, options.work / family)]
            if torch.cuda.is_available():
                results.append(compare_outputs(options.work / family))
            print(f"{family}, rank {os.environ['RANK']}: {', '.join(results)}", flush=True)
        assert "shardprep" not in sys.modules
        torch.distributed.destroy_process_group()
        return
    for family in options.families:
        work = options.work / family
        save_source(family, work / "source")
        split = ["split", "--model", work / "source", "--tp", "2", "--output", work / "shards"]
        split += ["--layout", "kernel", "--format", options.format, "--max-part-size", "1MB"]
        summary = subprocess.check_output(
            [sys.executable, "-m", "shardprep", *split, "--force"], text=True
        )
        snippet = "\n".join(line for line in summary.splitlines() if line.startswith("    "))
        (work / "snippet.py").write_text(textwrap.dedent(snippet))
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
    ]
    sys.exit(subprocess.call([*launcher, "--nproc-per-node", "2", *sys.argv]))


if __name__ == "__main__":
    main()
