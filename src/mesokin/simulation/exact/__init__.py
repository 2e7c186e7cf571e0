"""Exact simulation: the direct method, thinning, and rejection for large networks."""
