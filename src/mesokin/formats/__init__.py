"""Readers that turn model files into networks."""
