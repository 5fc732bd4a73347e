# The weights are cut for these settings. With others, answers may be garbage.
load-format: sharded_state
tensor-parallel-size: 2
model-loader-extra-config: '{"pattern": "model-tp2-rank-{rank}-part-{part}.safetensors"}'
moe-runner-backend: triton
