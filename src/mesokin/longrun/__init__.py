"""Stationary statistics from long runs, and the checks that the runs have seen everything."""
