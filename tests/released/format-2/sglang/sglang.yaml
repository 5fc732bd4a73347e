# The weights are cut for these settings. With others, answers may be garbage.
load-format: sharded_state
tensor-parallel-size: 2
moe-runner-backend: triton
