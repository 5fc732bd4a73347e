"""One rank of `shardprep generate`. Its argument is a folder that holds request.json."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from shardprep.errors import ShardprepError
from shardprep.messages import say


def _choose_device() -> None:
    """Before DeepSpeed is imported, which is when it looks."""
    import torch

    tp, gpus = int(os.environ["WORLD_SIZE"]), torch.cuda.device_count()
    if gpus < tp:
        os.environ["DS_ACCELERATOR"] = "cpu"
        if os.environ["RANK"] == "0":
            say(f"These shards need {tp} GPU(s) and {gpus} are usable, so this runs on the CPU.")


def _answer(request: dict[str, Any]) -> str:
    _choose_device()
    import torch

    from shardprep.runtime.shards import Shards, engine_of

    shards = Shards(request["shards"], revision=request["revision"])
    tokenizer, prompt = shards.tokenizer(), request["prompt"]
    if tokenizer.chat_template and not request["raw"]:
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    length = inputs["input_ids"].shape[1]
    if not length:
        raise ShardprepError("The prompt has no tokens. Give --prompt some text.")
    model = engine_of(shards).module
    if not model.can_generate():
        raise ShardprepError(f"{type(model).__name__} does not generate text. Use shardprep.load.")
    room = getattr(model.config, "max_position_embeddings", sys.maxsize) - length
    if room <= 0:
        raise ShardprepError(f"The prompt's {length} tokens fill the model's context. Shorten it.")
    tokens = model.generate(
        **{key: inputs[key].to(shards.device) for key in ("input_ids", "attention_mask")},
        max_new_tokens=min(room, request["max_new_tokens"]),
    )
    torch.distributed.destroy_process_group()  # or NCCL warns at exit
    new = tokens[0] if model.config.is_encoder_decoder else tokens[0, length:]
    return str(tokenizer.decode(new, skip_special_tokens=True))


def main(folder: Path) -> int:
    try:
        result = {"text": _answer(json.loads((folder / "request.json").read_bytes()))}
    except ShardprepError as error:
        result = {"error": str(error)}
    partial = folder / f"partial-{os.environ['RANK']}"
    partial.write_text(json.dumps(result))
    partial.replace(folder / f"result-{os.environ['RANK']}.json")
    return int("error" in result)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
