"""Answer a prompt from shards. Copy this to start a script of your own.

deepspeed --num_gpus 4 serve.py opt-13b-tp4 "The capital of France is"
"""

import argparse

import shardprep

parser = argparse.ArgumentParser()
parser.add_argument("shards", help="a shard folder or Hub id")
parser.add_argument("prompt")
parser.add_argument("--local_rank", help="set by the deepspeed launcher")
args = parser.parse_args()

shards = shardprep.Shards(args.shards)  # first, so that the disk works during the imports
tokenizer = shards.tokenizer()

import deepspeed  # noqa: E402

engine = deepspeed.init_inference(
    shards.empty_model(), checkpoint=shards.checkpoint, **shards.options
)
inputs = tokenizer(args.prompt, return_tensors="pt").to(shards.device)
tokens = engine.module.generate(**inputs, max_new_tokens=32)
if shards.rank == 0:
    print(tokenizer.decode(tokens[0], skip_special_tokens=True))
