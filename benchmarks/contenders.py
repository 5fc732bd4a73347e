"""A user's script, up to its first token: `torchrun ... contenders.py NAME FOLDER REPORT`."""

import gc
import json
import os
import sys
import time

PROMPT = " ".join(f"w{number}" for number in range(5, 21))
moments = {}


def passed(stage):
    moments[stage] = time.time()


def checkpoint(folder):
    """As in the README."""
    import shardprep

    passed("the script's imports")
    shards = shardprep.Shards(folder)
    tokenizer = shards.tokenizer()

    import deepspeed

    engine = deepspeed.init_inference(
        shards.empty_model(), checkpoint=shards.checkpoint, **shards.options
    )
    return engine.module, tokenizer


def deepspeed_first(folder):
    import deepspeed  # noqa: F401

    return checkpoint(folder)


def load(folder):
    import shardprep

    passed("the script's imports")
    engine = shardprep.load(folder)
    return engine.module, tokenizer_of(folder)


def autotp(folder):
    import deepspeed
    from transformers import AutoModelForCausalLM

    passed("the script's imports")
    model = AutoModelForCausalLM.from_pretrained(folder)
    parallel = {"tp_size": int(os.environ["WORLD_SIZE"])}
    engine = deepspeed.init_inference(model, tensor_parallel=parallel, dtype=model.dtype)
    return engine.module, tokenizer_of(folder)


def tp_plan(folder):
    from transformers import AutoModelForCausalLM

    passed("the script's imports")
    return AutoModelForCausalLM.from_pretrained(folder, tp_plan="auto"), tokenizer_of(folder)


def floor(folder):
    """The imports that a DeepSpeed engine over a transformers model takes, and one collective."""
    gc.disable()
    import deepspeed
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    tokenizer_of(folder)
    passed("the script's imports")
    accelerator = deepspeed.get_accelerator()
    accelerator.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    total = torch.ones(1, device=accelerator.current_device_name())
    torch.distributed.all_reduce(total)
    total.item()


def tokenizer_of(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def main(name, folder, report):
    passed("torchrun")
    if os.environ.get("RANKS_SHARE_A_GPU"):  # NCCL must take them for separate hosts
        host = f"rank-{os.environ['RANK']}"
        os.environ.update(NCCL_HOSTID=host, NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        os.environ["LOCAL_RANK"] = "0"
    loaded, result = globals()[name](folder), {"moments": moments}
    passed("loading")
    if loaded:
        model, tokenizer = loaded
        inputs = tokenizer(PROMPT, return_tensors="pt").to(model.device)
        options = {"return_dict_in_generate": True, "output_logits": True}
        made = model.generate(**inputs, max_new_tokens=1, **options)
        result["token"] = int(made.sequences[0, -1])
        passed("the first pass")
        result["logits"] = made.logits[0][0].tolist()
    if os.environ["RANK"] == "0":
        with open(f"{report}.partial", "w") as file:
            json.dump(result, file)
        os.replace(file.name, report)
    time.sleep(600)  # until the benchmark ends it


if __name__ == "__main__":
    main(*sys.argv[1:])
