"""Rate equations, steady states and quasi-steady states."""
