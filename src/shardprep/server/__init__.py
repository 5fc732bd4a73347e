"""`shardprep serve`: one process speaks HTTP, and each replica is a world of forked ranks."""
