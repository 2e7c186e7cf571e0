"""The linear noise approximation, its reductions, and sensitivities."""
