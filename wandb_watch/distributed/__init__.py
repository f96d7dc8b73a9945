"""Merging a step over the ranks of a `torch.distributed` job."""
