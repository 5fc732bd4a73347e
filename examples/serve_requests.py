"""Rank 0 takes requests, here one prompt a line on standard input, and broadcasts each.

torchrun --nproc-per-node 4 serve_requests.py opt-13b-tp4 < prompts.txt
"""

import argparse
import sys
from datetime import timedelta

import shardprep

parser = argparse.ArgumentParser()
parser.add_argument("shards", help="a shard folder or Hub id")
parser.add_argument("--local_rank", help="set by the deepspeed launcher")
args = parser.parse_args()

shards = shardprep.Shards(args.shards)  # first, so that the disk works during the imports
tokenizer = shards.tokenizer()
model = shardprep.load(args.shards).module

import torch.distributed as dist  # noqa: E402

# Idle ranks wait on the CPU, where no GPU spins and no NCCL time-out fires.
requests = dist.new_group(backend="gloo", timeout=timedelta(days=365))

while True:
    request = [sys.stdin.readline() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(request, src=0, group=requests)
    if not request[0]:
        break
    if prompt := request[0].strip():
        inputs = tokenizer(prompt, return_tensors="pt").to(shards.device)
        tokens = model.generate(**inputs, max_new_tokens=32)
        if dist.get_rank() == 0:
            print(tokenizer.decode(tokens[0], skip_special_tokens=True), flush=True)
