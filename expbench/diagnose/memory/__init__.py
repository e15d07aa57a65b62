"""Explaining memory from snapshots in the format of torch.cuda.memory._dump_snapshot."""
