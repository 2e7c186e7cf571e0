"""Likelihoods of cells that differ, by values with a `~` or by a measured property."""
