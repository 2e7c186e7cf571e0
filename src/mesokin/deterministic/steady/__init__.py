"""Steady states: the one that the start leads to, and all the others."""
