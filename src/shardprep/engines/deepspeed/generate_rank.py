"""Forks the ranks of `shardprep generate`. Its argument is a folder that holds request.json."""

import json
import os
import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from shardprep.base.errors import ShardprepError
from shardprep.base.garbage import no_collections
from shardprep.base.messages import say
from shardprep.families import context_length

_OTHER_TOKENIZER = "Split again with --tokenizer MODEL --force, naming the model's own."
_FOR_EVERY_RANK = (
    "shardprep.engines.deepspeed.shards",
    "shardprep.engines.deepspeed.building",
    "transformers.modeling_layers",
    "transformers.modeling_utils",
    "transformers.models.auto.tokenization_auto",
)


def _end_with_the_command(folder: Path) -> None:
    """Even `kill -9` closes its end of the pipe."""
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


@contextmanager
def _explained(what: str, cure: str) -> Iterator[None]:
    """For steps that the shard folder's own files steer, and which may raise anything."""
    try:
        yield
    except ShardprepError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:500].rstrip(".") or type(error).__name__
        raise ShardprepError(f"{what}: {reason}. {cure}") from error


def _encode(tokenizer: Any, prompt: str, raw: bool) -> Any:
    if raw or not tokenizer.chat_template:
        return tokenizer(prompt, return_tensors="pt")["input_ids"]
    with _explained("The tokenizer's chat template failed", "Add --raw to skip it."):
        chat = [{"role": "user", "content": prompt}]
        options = {"add_generation_prompt": True, "return_tensors": "pt"}
        return tokenizer.apply_chat_template(chat, **options)["input_ids"]


def _room_for_answer(ids: Any, config: Any) -> int:
    """In tokens. A multimodal model keeps its limits in its text config."""
    text, length = config.get_text_config(), ids.shape[1]
    if not length:
        raise ShardprepError("The prompt has no tokens. Give --prompt some text.")
    if ids.max() >= text.vocab_size:
        raise ShardprepError(
            f"The tokenizer gave token {ids.max()}, and the model has only {text.vocab_size}. "
            f"{_OTHER_TOKENIZER}"
        )
    context = context_length(config.to_dict()) or sys.maxsize
    if length >= context:
        raise ShardprepError(
            f"The prompt's {length} tokens fill the model's context of {context}. Shorten it."
        )
    return int(context - length)


def _answer(request: dict[str, Any]) -> str:
    import torch
    import transformers

    from shardprep.engines.deepspeed.shards import Shards, engine_of

    shards = Shards(**request["loading"])
    with _explained("The stored tokenizer does not load", _OTHER_TOKENIZER):
        tokenizer = shards.tokenizer()
    ids = _encode(tokenizer, request["prompt"], request["raw"]).to(shards.device)
    with (
        _explained("transformers refuses config.json", "Restore it from the original model."),
        shards._source.model.side_files.opened() as folder,
    ):
        config = transformers.AutoConfig.from_pretrained(folder.path, trust_remote_code=False)
    room = _room_for_answer(ids, config)
    model = engine_of(shards).module
    if not model.can_generate():
        raise ShardprepError(f"{type(model).__name__} does not generate text. Use shardprep.load.")
    with _explained("Generating failed", "Check generation_config.json, and the prompt's length."):
        tokens = model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=min(room, request["max_new_tokens"]),
            tokenizer=tokenizer,  # for stop strings
            return_dict_in_generate=False,
        )
    new = tokens[0] if config.is_encoder_decoder else tokens[0, ids.shape[1] :]
    return str(tokenizer.decode(new, skip_special_tokens=True))


def _run_ranks(request: dict[str, Any]) -> str:
    with no_collections():
        from shardprep.parallel.ranks import forking

        given, gpus = request["loading"]["tp"], forking.usable_gpus()
        tp = given or request["stored_tp"] or min(max(1, gpus), request["largest_tp"])
        if given and 0 < gpus < tp:
            raise ShardprepError(
                f"--tp {tp} needs {tp} GPUs, and {gpus} are usable. Give --tp {gpus}, or run on "
                "the CPU with CUDA_VISIBLE_DEVICES set to nothing."
            )
        if gpus < tp:
            forking.use_the_cpu()
            offer = f" To use them, add --tp {gpus}." * bool(gpus)
            say(f"This needs {tp} GPU(s) and {gpus} are usable, so it runs on the CPU.{offer}")
        for module in _FOR_EVERY_RANK:
            import_module(module)
    with forking.launch(_answer, [[request] * tp]) as (world,):
        return str(world.wait()[0])


def main(folder: Path) -> None:
    threading.Thread(target=_end_with_the_command, args=(folder,), daemon=True).start()
    try:
        result = {"text": _run_ranks(json.loads((folder / "request.json").read_bytes()))}
    except ShardprepError as error:
        result = {"error": str(error)}
    (folder / "result.json").write_text(json.dumps(result))
    sys.stderr.flush()
    os._exit(0)  # taking torch apart would keep the answer waiting for a second


if __name__ == "__main__":
    main(Path(sys.argv[1]))
