"""DeepSpeed's two routes: `checkpoint=` and `shardprep.load`."""
