"""Weighted paths, and the batches of them that make an estimate. Every sampler runs on these."""
